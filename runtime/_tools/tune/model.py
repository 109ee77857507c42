"""The layers that one GPU holds of a model, read from the model itself."""

import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..._models import choice, transformers_experts, tree
from ..._models.checkpoints.schemes import stated_format
from ..._models.layers import is_linear, linear_shape
from ..._models.stored_names import stored_names
from ..names import HALVES, WEIGHTS
from . import skeleton
from .ranks import Ranks, Size

Layer = dict[str, Any]  # the columns of a Shape, without m
Types = Callable[[str], dict[str, str] | None]  # the weights and dtype of a named layer; None if it stays with torch

TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk")


def read(path: Path, ranks: int, weights: str | None = None, dtype: str | None = None) -> list[Layer]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    try:
        if not isinstance(settings, dict):
            raise ValueError("it must hold a JSON object")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about initializing weights, which it has none of
            model = skeleton.build(settings)
        return list(_layers(model, settings, ranks, weights, dtype))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _layers(
    model: Any, settings: dict[str, Any], count: int, weights: str | None, dtype: str | None
) -> Iterator[Layer]:
    """Those of the language model."""
    config = model.config.get_text_config()
    inside = set((model if model.config.is_encoder_decoder else model.get_decoder()).modules())
    chosen, left = choice.choose(model)
    # A server, or a checkpoint, also quantizes the weights that transformers' code multiplies by itself.
    wanted = {names[0] for names in chosen} | {name for name, why in left.items() if why == choice.READ_DIRECTLY}
    layers = {name: layer for name, layer in model.named_modules() if name in wanted and layer in inside}
    if not layers:
        raise ValueError(f"its {type(model).__name__} has no linear layers or experts that gemmsmith runs")
    types = _types(model, layers, settings, weights, dtype)
    ranks = Ranks(count, getattr(config, "num_attention_heads", None), model._tp_plan or {})

    blocks: dict[str, dict[str, Size]] = defaultdict(dict)
    for name, layer in layers.items():
        if is_linear(layer) and all(size := linear_shape(layer)):
            blocks[name.removesuffix(".linear").rpartition(".")[0]][name] = size
    for block, sizes in blocks.items():
        for name, (n, k) in ranks.sizes(model.get_submodule(block), sizes):
            if own := types(name):
                yield {"operator": "gemm" if own["weights"] in HALVES else "linear", "n": n, "k": k, **own}
    for name, layer in layers.items():
        if transformers_experts.is_experts(layer) and (own := types(name)):
            yield from _experts(layer, _top_k(tree.parent_of(model, name), config), own, ranks)

    for reason in (choice.OWN_GATE, choice.OWN_EXPERTS):
        _note(f"are not listed, as they are {reason}", (name for name, why in left.items() if why == reason))
    _note("are listed whole, as transformers has no plan for cutting them", filter(types, ranks.uncut))


def _types(model: Any, layers: dict[str, Any], settings: Any, weights: str | None, dtype: str | None) -> Types:
    text = skeleton.text_settings(settings)
    half = "f16" if (text.get("dtype") or text.get("torch_dtype")) == "float16" else "bf16"
    formats: dict[str, str | None] = dict.fromkeys(layers, weights)
    if weights is None:
        stored = stored_names(model, layers)
        try:
            formats = {name: stated_format(settings, stored.get(name, name)) for name in layers}
        except ValueError as error:
            raise ValueError(f"{error}; give --weights") from None
        if not any(formats.values()):
            formats = dict.fromkeys(layers, "fp8_rowwise")  # which `convert` gives an unquantized model

    def types(name: str) -> dict[str, str] | None:
        format = formats[name] or (None if is_linear(layers[name]) else half)
        return (format and {"weights": format, "dtype": dtype or (format if format in HALVES else half)}) or None

    return types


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
