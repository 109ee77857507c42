"""Opens checkpoints of other libraries' formats, by handing transformers' loader our quantizer in place of theirs."""

import weakref
from os import PathLike
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils.hub import cached_file

from ..._core import checks
from ..._core.public import public
from .. import architectures, metadata
from ..checkpoints import configs
from ..checkpoints.files import listed, read_json
from ..plugin import switch_experts
from . import folder
from .config import GemmsmithConfig, Request

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@public("gemmsmith.transformers")
def from_pretrained(
    path: str | PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    **keywords: Any,
) -> Any:
    """Loads a checkpoint into the transformers class that it names, with no requantizing.

    docs/checkpoints.md lists the formats. Any other, and any tensor that is missing, left over or of the wrong shape,
    is named in a ValueError.

    Args:
        path: a folder, or a repository of the Hugging Face Hub.
        device: where the whole model goes, unless there is a `device_map`.
        dtype: bfloat16 or float16, for activations and unquantized weights. By default, or with "auto", the
            checkpoint's if it is one of these, else bfloat16.
        revision, attn_implementation, keywords: as for transformers' `from_pretrained`.
    """
    older_spelling = keywords.pop("torch_dtype", None)
    half = _half(older_spelling if dtype is None else dtype)
    target = torch.empty(0, device=device).device
    if keywords.get("device_map") is not None and target.type != "cpu":
        raise ValueError("device and device_map both place the model, so give only one")
    given = keywords.pop("quantization_config", None) or GemmsmithConfig(None)
    if not isinstance(given, GemmsmithConfig):
        raise TypeError(f"quantization_config must be a GemmsmithConfig, not {type(given).__name__}")
    keywords |= {"attn_implementation": attn_implementation} | ({} if revision is None else {"revision": revision})
    folder.check(path, revision, keywords.get("subfolder") or "")
    mended = folder.mended(path)
    model, info = _load(mended.name if mended else str(path), str(path), given, target, half, keywords)
    if mended:  # layers that are offloaded to the disk go on reading through its links
        weakref.finalize(model, mended.cleanup)
    model.name_or_path = model.config.name_or_path = str(path)
    if keywords.get("experts_implementation") is None:
        switch_experts(model)
    if keywords.get("device_map") is None:
        model.to(target)
    return (model, info) if keywords.get("output_loading_info") else model


def _half(dtype: Any) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    found: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    checks.dtype_in("dtype", found, checks.HALVES)
    return found  # type: ignore[no-any-return]


def _model_class(source: str, settings: dict[str, Any], trusted: bool, hub: dict[str, Any]) -> Any:
    name = architectures.first_named(settings)
    remote = [each for each in (settings.get("auto_map") or {}).values() if str(each).endswith(f".{name}")]
    if trusted and remote:
        return get_class_from_dynamic_module(remote[0], source, **hub)
    if (kind := architectures.model_class(settings)) is None:
        names = settings.get("architectures")
        raise ValueError(
            f"the architectures in {source}/config.json must name a model class of transformers, not {names!r}"
        )
    return kind


def _load(
    source: str, label: str, given: GemmsmithConfig, device: torch.device, dtype: Any, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    keywords = dict(keywords)
    hub = {key: keywords.pop(key) for key in HUB_KEYWORDS if key in keywords}
    trusted = keywords.pop("trust_remote_code", False)
    config_file, modelopt_file = (
        cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
        for name in ("config.json", "hf_quant_config.json")
    )
    if config_file is None:
        raise FileNotFoundError(f"{label} has no config.json")
    settings = read_json(config_file)
    request = Request(given, configs.of_model(settings, read_json(modelopt_file) if modelopt_file else None), device)
    kind = _model_class(source, settings, trusted, hub)
    lenient = keywords.get("ignore_mismatched_sizes", False)
    try:
        if not isinstance(config := keywords.pop("config", None), transformers.PreTrainedConfig):
            config, keywords = kind.config_class.from_pretrained(
                config or source, return_unused_kwargs=True, **hub, **keywords
            )
        config = metadata.unmarked(config)
        if config.model_type not in transformers.CONFIG_MAPPING:  # a release's names are found by the class's own
            vars(config).pop("model_type", None)
        dtype = dtype or (config.dtype if config.dtype in checks.HALVES else torch.bfloat16)
        keywords |= {"quantization_config": request, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, info = kind.from_pretrained(source, config=config, dtype=dtype, **hub | keywords)
    except (KeyError, StrictDataclassError) as error:  # neither says which file is wrong
        if hasattr(request, "stored"):
            raise
        reason = f"it knows no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"transformers cannot build a {kind.__name__} from {label}/config.json: {reason}") from error

    spelled = request.stored.spelled
    for name, found, needed in () if lenient else sorted(info["mismatched_keys"]):
        raise ValueError(f"{spelled(name)} must be shaped {list(needed)}, not {list(found)}")
    if info["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {listed([*map(spelled, info['missing_keys'])])}")
    if info["unexpected_keys"]:
        raise ValueError(
            f"the model has no place for the checkpoint's {listed([*map(spelled, info['unexpected_keys'])])}"
        )
    return model, info
