"""The layers that one GPU holds of a model, read from the model itself."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..._core.files import read_bounded
from ..._models import choice, transformers_experts, tree
from ..._models.checkpoints import configs
from ..._models.checkpoints.schemes import Scheme, covers
from ..._models.layers import is_linear, linear_shape
from ..._models.stored_names import in_model_spelling, stored_names
from ..names import HALVES, WEIGHTS
from . import skeleton
from .ranks import Ranks, Size

Layer = dict[str, Any]  # the columns of a Shape, without m

TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk")


class Types(NamedTuple):
    stated: Scheme | str  # the checkpoint's, or one format for all layers
    half: str  # the model's 16-bit type
    dtype: str | None  # of x, if the user gave it

    def of(self, format: str | None, linear: bool) -> dict[str, str] | None:
        """None for a linear layer in 16 bits, which stays with torch. Such experts run on our kernels."""
        weights = format or (None if linear else self.half)
        if weights is None:
            return None
        return {"weights": weights, "dtype": self.dtype or (weights if weights in HALVES else self.half)}


def read(path: Path, ranks: int, weights: str | None = None, dtype: str | None = None) -> list[Layer]:
    settings, beside = _json(path), path.with_name("hf_quant_config.json")
    modelopt = _json(beside) if weights is None and beside.exists() else None
    try:
        text = skeleton.text_settings(settings)
        stated = weights or _stated_formats(text, modelopt)
        half = "f16" if (text.get("dtype") or text.get("torch_dtype")) == "float16" else "bf16"
        return list(_layers(skeleton.build(settings), ranks, Types(stated, half, dtype)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _json(path: Path) -> dict[str, Any]:
    text = read_bounded(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: it must hold a JSON object")
    return content


def _stated_formats(settings: dict[str, Any], modelopt: dict[str, Any] | None) -> Scheme | str:
    if configs.stated_in(settings) is None and modelopt is None:
        return "fp8_rowwise"  # which `convert` gives an unquantized model
    try:
        scheme = configs.of_model(settings, modelopt)
    except ValueError as error:
        raise ValueError(f"{error}; give --weights") from None
    if scheme.own:
        raise ValueError("gemmsmith's own quantization_config does not tell the format of the weights; give --weights")
    return scheme


def _formats(model: Any, layers: Iterable[str], stated: Scheme | str) -> dict[str, str | None]:
    """None for a layer that the checkpoint leaves in 16 bits."""
    if isinstance(stated, str):
        return dict.fromkeys(layers, stated)
    stored, ignore = stored_names(model, layers), in_model_spelling(model, stated.ignore)
    return {
        name: None if any(covers(each, name) for each in ignore) else stated.format_of(stored.get(name, name))
        for name in layers
    }


def _layers(model: Any, count: int, types: Types) -> Iterator[Layer]:
    """Those of the language model."""
    config = model.config.get_text_config()
    inside = set((model if model.config.is_encoder_decoder else model.get_decoder()).modules())
    chosen, left = choice.choose(model)
    # A server, or a checkpoint, also quantizes the weights that transformers' code multiplies by itself.
    wanted = {names[0] for names in chosen} | {name for name, why in left.items() if why == choice.READ_DIRECTLY}
    layers = {name: layer for name, layer in model.named_modules() if name in wanted and layer in inside}
    if not layers:
        raise ValueError(f"its {type(model).__name__} has no linear layers or experts that gemmsmith runs")
    formats = _formats(model, layers, types.stated)
    columns = {name: types.of(formats[name], is_linear(layer)) for name, layer in layers.items()}
    ranks = Ranks(count, getattr(config, "num_attention_heads", None), model._tp_plan or {})

    blocks: dict[str, dict[str, Size]] = defaultdict(dict)
    for name, layer in layers.items():
        if is_linear(layer) and all(size := linear_shape(layer)):
            blocks[name.removesuffix(".linear").rpartition(".")[0]][name] = size
    for block, sizes in blocks.items():
        for name, (n, k) in ranks.sizes(model.get_submodule(block), sizes):
            if own := columns[name]:
                yield {"operator": "gemm" if own["weights"] in HALVES else "linear", "n": n, "k": k, **own}
    for name, layer in layers.items():
        if transformers_experts.is_experts(layer) and (own := columns[name]):
            yield from _experts(layer, _top_k(tree.parent_of(model, name), config), own, ranks)

    for reason in (choice.OWN_GATE, choice.OWN_EXPERTS):
        _note(f"are not listed, as they are {reason}", (name for name, why in left.items() if why == reason))
    _note("are listed whole, as transformers has no plan for cutting them", filter(columns.get, ranks.uncut))


def _top_k(block: Any, config: Any) -> int:
    values = (*(getattr(config, name, None) for name in TOP_K), *(getattr(m, "top_k", None) for m in block.modules()))
    found = next((each for each in values if isinstance(each, int)), None)
    if found is None:
        raise ValueError(f"it has no num_experts_per_tok; add that, or {skeleton.RECORD}")
    return found


def _experts(module: Any, top_k: int, types: dict[str, str], ranks: Ranks) -> Iterator[Layer]:
    tensors, options = transformers_experts.tensors(module), transformers_experts.options(module)
    assert options is not None
    count, hidden, inner = tensors["down"].shape
    columns = {
        "operator": "experts",
        "groups": count,
        "top_k": top_k,
        "activation": options["activation"],
        "gated": tensors["gate_up"].shape[1] == 2 * inner,
        "interleaved": options["interleaved"],
        "layout": "nn" if types["weights"] in HALVES and transformers_experts.is_transposed(module) else None,
    }
    for own in ranks.expert_sizes(inner, WEIGHTS[types["weights"]].blockwise):
        yield {**columns, "n": own, "k": hidden, **types}


def _note(what: str, names: Iterable[str]) -> None:
    if kinds := dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names):
        print(f"note: {', '.join(kinds)} {what}", file=sys.stderr)
