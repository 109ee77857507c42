"""Builds a transformers model around the FP8 tensors of a checkpoint, which transformers' own loader would widen."""

import json
import re
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers.utils.hub import cached_file

from ..._core import checks
from ..._core.public import public
from .. import tree
from ..plugin import switch_experts
from . import schemes
from .files import Stored, read_json, read_shards, read_tensors
from .fill import fill

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SPLIT_EXPERT = re.compile(r"\.\d+\.(gate_proj|up_proj|down_proj|w[123])\.\w+$")
OLD_BUFFERS = r"rotary_emb\.inv_freq$"  # once saved, and now computed


class Source:
    """A folder, or a repository of the Hugging Face Hub."""

    def __init__(self, path: str | PathLike[str], revision: str | None) -> None:
        self.path, self.revision = str(path), revision
        if Path(path).is_file():
            raise NotADirectoryError(f"{path} is a file: give the checkpoint's folder")
        if not Path(path).exists() and (not isinstance(path, str) or path.startswith(("/", ".", "~"))):
            raise FileNotFoundError(f"there is no folder {path}")
        if revision is not None and Path(path).is_dir():
            raise ValueError(f"revision applies to a repository of the Hub, and {path} is a folder")

    def find(self, name: str) -> str | None:
        found: str | None = cached_file(
            self.path, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return found

    def need(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise FileNotFoundError(f"{self.path} has no {name}")
        return found

    def tensors(self) -> dict[str, Tensor]:
        if not self.find(WEIGHTS) and (index := self.find(INDEX)):
            return read_shards(index, self.need)
        return read_tensors(self.need(WEIGHTS))[0]


def _through_file(kind: Any, name: str, settings: dict[str, Any], **keywords: Any) -> Any:
    """transformers decodes some values only when it reads a file."""
    with TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(settings))
        return kind.from_pretrained(folder, **keywords)


def _take_scheme(settings: dict[str, Any]) -> schemes.Scheme:
    holders = [settings, *([text] if isinstance(text := settings.get("text_config"), dict) else [])]
    found = [holder.pop(key, None) for holder in holders for key in schemes.CONFIG_KEYS]
    return schemes.parse(next((each for each in found if each is not None), None))


def _skeleton(settings: dict[str, Any], source: str, dtype: torch.dtype | None, attention: str | None) -> Any:
    """The model with its stored tensors on the meta device, and its computed buffers ready."""
    names = settings.get("architectures")
    kind = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        raise ValueError(f"the architectures in {source} must name a model class of transformers, not {names!r}")
    try:
        config = _through_file(kind.config_class, "config.json", settings)
        dtype = dtype or (config.dtype if config.dtype in checks.HALVES else torch.bfloat16)
        with torch.device("meta"):
            model = kind._from_config(config, dtype=dtype, attn_implementation=attention)
    except (KeyError, StrictDataclassError) as error:  # neither says which file is wrong
        reason = f"it knows no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"transformers cannot build a {kind.__name__} from {source}: {reason}") from error

    in_float32 = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        in_float32 += model._keep_in_fp32_modules or ()
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if tensor.is_floating_point() and any(re.search(pattern.replace("*", ".*"), name) for pattern in in_float32):
            tensor.data = tensor.data.float()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in state:
            setattr(tree.parent_of(model, name), name.rpartition(".")[2], torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def _under_model_names(model: Any, tensors: dict[str, Tensor]) -> Stored:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    transforms = get_model_conversion_mapping(model)

    def rename(stored: str) -> str:
        name = stored
        for each in transforms:
            if isinstance(each, WeightRenaming):
                name, _ = each.rename_source_key(name)
        if not SPLIT_EXPERT.search(name):
            for each in transforms:
                if not isinstance(each, WeightRenaming) and each.rename_source_key(name)[1] is not None:
                    raise ValueError(f"transformers rearranges {stored} as it loads this model, and gemmsmith does not")
        return name

    return Stored(tensors, rename)


@public("gemmsmith.transformers")
def from_pretrained(
    path: str | PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """Loads an FP8 checkpoint into the transformers class that it names, with no requantizing.

    It reads compressed-tensors, FBGEMM FP8, block or tensor `fp8`, and what `save_pretrained` writes after `convert`.
    Any other scheme, and any tensor that is missing or left over, is named in a ValueError.

    Args:
        path: a folder, or a repository of the Hugging Face Hub.
        device: where the model goes.
        dtype: bfloat16 or float16, for activations and unquantized weights. By default the checkpoint's if it is one
            of these, else bfloat16.
        revision, attn_implementation: as in transformers.
    """
    if dtype is not None:
        checks.dtype_in("dtype", dtype, checks.HALVES)
    source = Source(path, revision)
    settings = read_json(config := source.need("config.json"))
    scheme = _take_scheme(settings)
    model = _skeleton(settings, config, dtype, attn_implementation)
    if model.can_generate() and (generation := source.find("generation_config.json")):
        defaults = read_json(generation)
        model.generation_config = _through_file(transformers.GenerationConfig, "generation_config.json", defaults)
    spare = [*(model._keys_to_ignore_on_load_unexpected or ()), OLD_BUFFERS]
    fill(model, _under_model_names(model, source.tensors()), scheme, device, cast=True, spare=spare)
    switch_experts(model)
    model.name_or_path = model.config.name_or_path = source.path
    return model.eval()
