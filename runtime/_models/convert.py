"""Quantizes a model in place."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.utils.model_zoo import tqdm  # type: ignore[attr-defined]  # a plain counter where tqdm is absent

from .._core import checks
from .._core.public import public
from .._ops.gemm.fp8_products import check_precision
from . import choice, fp8_training, metadata, parameter_count, transformers_experts, tree
from .expert_modules import options_of
from .recipe import Recipe, format_of_layer
from .summary import summary


@public("gemmsmith")
def convert(
    model: Module,
    *,
    scheme: str | None = "fp8",
    group_size: int | None = None,
    ignore: str | Iterable[str] = (),
    device: torch.device | str | None = None,
    fast_accum: bool = True,
    progress: bool = True,
    precision: str | None = None,
) -> Any:
    """Quantizes the linear layers and experts of `model` in place, one at a time, and frees the originals.

    The output head, routers, adapters, tied weights and subclasses of `torch.nn.Linear` stay as they are.

    Args:
        scheme: "fp8_rowwise" (or "fp8") and "int8" quantize weights and activations with a scale for each row, and
            "fp8_block" with one for each block. "fp8_weights", "int8_weights", "int4_weights", "mxfp4_weights" and
            "nvfp4_weights" leave the activations in 16 bits. None quantizes nothing, and only moves the experts of a
            transformers model, Llama 4's too, to gemmsmith's kernels.
        group_size: 32, 64 or 128 weights share a scale. By default that is 128 for "int4_weights", which also has zero
            points, and a whole row for "fp8_weights" and "int8_weights". The FP4 formats fix their own.
        ignore: layers to leave, with all below them. Each is a name or its last parts, with shell wildcards.
        device: where to quantize and leave the model, which then never has to fit there unquantized.
        fast_accum: as for `gemm`.
        progress: show a progress bar, and then print what was converted, what was left, and why.
        precision: "fp8" prepares the model for training instead. The same layers keep their parameters, and run the
            products of both passes in FP8. Leave `scheme` out then.

    Returns:
        `model`, or the new layer if `model` is itself one layer.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if transformers_experts.is_llama4(model):
        raise ValueError("Llama 4's experts change together with their block, so convert that or the whole model")
    checks.flag("fast_accum", fast_accum)
    checks.flag("progress", progress)
    target = None if device is None else torch.empty(0, device=device).device  # "cuda" gets its index
    patterns = choice.checked_patterns(model, ignore)
    if precision is not None:
        check_precision(precision)
        if scheme not in ("fp8", None) or group_size is not None:
            raise ValueError("scheme and group_size say how weights are stored, which precision leaves as it is")
        report = fp8_training.switch(model, precision, patterns)
        if progress:
            print(report, file=sys.stderr)
    elif scheme is not None:
        model = _quantize(model, Recipe.checked(scheme, group_size, fast_accum), patterns, target, progress)
    elif patterns or group_size is not None or not fast_accum:
        raise ValueError("ignore, group_size and fast_accum apply to quantized layers, and scheme=None makes none")
    elif not any(map(transformers_experts.is_experts, model.modules())):
        raise ValueError("scheme=None acts on the unquantized experts of a transformers model, and model has none")
    else:
        from .plugin import switch_experts

        switch_experts(model)
    return model if target is None else model.to(target)


def _quantize(model: Module, recipe: Recipe, ignore: list[str], device: torch.device | None, progress: bool) -> Module:
    chosen, left = choice.choose(model, ignore)
    for names in chosen:
        recipe.check(model.get_submodule(names[0]), names[0], on_meta=False)
    warn_of_gaps(model, recipe, ignore, bool(chosen), left)
    parameter_count.install()
    try:
        with tqdm(total=len(chosen), desc="Quantizing", unit="layer", disable=not progress) as bar:
            for names in chosen:
                model = tree.replace(model, names, recipe.layer(model.get_submodule(names[0]), device))
                bar.update(1)
    finally:
        metadata.mark_config(model)  # an interrupted conversion leaves a model that runs, saves and resumes
    if progress:
        print(summary(model, left), file=sys.stderr)
    return model


def warn_of_gaps(model: Module, recipe: Recipe, ignore: list[str], any_chosen: bool, left: dict[str, str]) -> None:
    """Says where the result falls short of what was asked, also to a caller who has switched off the summary."""
    experts = [name for name, reason in left.items() if reason in (choice.OWN_GATE, choice.OWN_EXPERTS)]
    if not any_chosen and not any(each.dtype in (*checks.QUANTIZED, torch.uint8) for each in model.buffers()):
        for name in experts:
            if left[name] == choice.OWN_GATE:
                options_of(model.get_submodule(name), name)  # raises, and names them
        warnings.warn("nothing was quantized: model has no torch.nn.Linear or experts to convert", stacklevel=4)
    elif experts:
        warnings.warn(
            f"{len(experts)} modules such as {experts[0]} stay unquantized, as they are {left[experts[0]]}; "
            "name them in ignore to silence this",
            stacklevel=4,
        )
    others = {
        format.name
        for name, layer in model.named_modules()
        if (format := format_of_layer(layer)) and not any(choice.matches(name, pattern) for pattern in ignore)
    }
    if others := others - {recipe.format.name}:
        warnings.warn(
            f"layers in {', '.join(sorted(others))} stay so, and do not become {recipe.format.name}", stacklevel=4
        )
