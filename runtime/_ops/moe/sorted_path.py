"""The sorted path of an expert layer, for many tokens: sort, first GEMM, second GEMM and, as a rule, combine."""

from dataclasses import replace
from typing import Any

import torch

from ..._core.layer import Kept, Layer, Projection
from ..._core.plan import Builder
from ..._core.product import Gather, Product, ResultScales, Scatter
from ..._core.query import Query
from ..._core.view import ALIGNMENT, View, ceil_div, round_up
from ..._core.vocabulary import BLOCK
from ..._families import codes, combine, rows, sort
from ..._families.params import counts
from ..._select import decision
from ..._select.choose import decide
from ..._select.legal import has_kind
from ..gemm.launch import add_product

Rows = tuple[View, View | None]  # values, and their scales if they are quantized

QUANTIZING_ROWS = 96  # of a mean expert, from which on the first GEMM that quantizes is the faster one


def _product(projection: Projection, x: Rows, sizes: View, out: View, early_weights: bool) -> Product:
    return Product(
        "stacked",
        projection.w.shape[0],
        x[0].with_leading(),
        projection.w,
        out.with_leading(),
        x[1] and x[1].with_leading(),
        projection.scale,
        projection.bias,
        sizes,
        follows=True,
        early_weights=early_weights,
        packing=projection.packing,
    )


def _padded(view: View) -> View:
    """Scratch rows with their padding, which lets TMA store any width."""
    return view.reshaped((view.shape[0], round_up(view.shape[1], ALIGNMENT // view.dtype.itemsize)), view.strides)


def _add(builder: Builder, layer: Layer, product: Product, instance: str | None = None) -> None:
    add_product(builder, product, product.query(layer.fast_accum), instance)


def _rows(builder: Builder, count: int, reader: Projection) -> Rows:
    """Scratch for the input of a projection."""
    dtype, k = reader.input_dtype, reader.k
    scale_shape = (count, ceil_div(k, BLOCK)) if reader.blockwise else (count,)
    values = builder.scratch((count, k), dtype)
    return values, builder.scratch(scale_shape, torch.float32) if dtype.itemsize == 1 else None


def _scaling(layer: Layer, reader: Projection) -> dict[str, Any]:
    return {**rows.scaling(reader.input_scale), "min_amax": layer.min_amax}


def _quantize(builder: Builder, x: View, to: Rows, scaling: dict[str, Any], valid: View | None, overlap: str) -> None:
    assert to[1]
    params = {
        **scaling,
        "valid": counts(valid),
        "overlap": builder.device.manifest.enumerator("Overlap", overlap),
    }
    builder.launches.append(rows.quantize(builder.device, x, to[0], to[1], params, follows=True))


def _first_query(layer: Layer, epilogue: str) -> Query:
    """That of `first_gemm`, before its operands exist."""
    gate, x = layer.gate, View.contiguous(0, (1, 1, layer.hidden), layer.gate_up.input_dtype, layer.x.device)
    product = Product("stacked", layer.experts, x, gate.w, x, w_scale=gate.scale, packing=gate.packing, follows=True)
    return product.query(layer.fast_accum)._replace(
        m=layer.ids.numel,
        layout="n" + product.layout[1],
        tma_store=True,
        activation=layer.activation.name,
        gated=layer.gated,
        gather=True,
        epilogue=epilogue,
    )


def _has_first_gemm(builder: Builder, layer: Layer, epilogue: str) -> bool:
    dtype, gate, up, query = layer.gate_up.input_dtype, layer.gate, layer.gating.up, _first_query(layer, epilogue)
    return (
        layer.hidden * dtype.itemsize % ALIGNMENT == 0
        and (not up or up.runs_along(2 if query.layout == "nt" else 1))
        # A static scale is meant for the weighted rows, and this kernel weighs them after they are quantized.
        and not (layer.weight_input and gate.input_scale and not layer.x_scale)
        # Each atom of 64 up rows must lie in one block.
        and not (gate.blockwise and up and not layer.interleaved and layer.inner % 64)
        and has_kind(query, builder.device)
    )


def _quantizes_too(builder: Builder, layer: Layer) -> bool:
    """Whether the first GEMM also quantizes the hidden rows. Its tiles do not narrow, so they need many rows. A tuned
    entry for the other first GEMM comes before it."""
    fits = layer.down.blockwise and not layer.down.input_scale and not layer.interleaved and layer.inner % BLOCK == 0
    if not (fits and _has_first_gemm(builder, layer, "quantize")):
        return False
    if layer.kept:
        return True
    other = _first_query(layer, "store")
    is_tuned = decision.tuned(decision.describe(other), other.m, builder.device) is not None
    return other.m >= QUANTIZING_ROWS * layer.experts and not is_tuned


def first_epilogue(builder: Builder, layer: Layer) -> str | None:
    """That of the kernel that gathers, multiplies and activates, if the layer has one. Of the FP8 ones only that which
    quantizes can also keep."""
    if _quantizes_too(builder, layer):
        return "quantize"
    can_keep = layer.kept is None or layer.gate_up.input_dtype.itemsize == 2
    return "store" if can_keep and _has_first_gemm(builder, layer, "store") else None


def first_gemm(
    builder: Builder,
    layer: Layer,
    x: Rows,
    sizes: View,
    tokens: View,
    row_weights: View | None,
    out: View,
    instance: str | None = None,
    out_scales: View | None = None,
) -> None:
    # It may start while the sort still writes the counts.
    product = replace(
        _product(layer.gate, x, sizes, _padded(out), early_weights=False),
        activation=layer.activation,
        gating=layer.gating,
        kept=layer.kept and layer.kept.preactivation.with_leading(),
        gather=Gather(tokens, row_weights),
        quantized=ResultScales(out_scales, layer.min_amax) if out_scales else None,
        prefetch=layer.gate_up.w,
    )
    _add(builder, layer, product, instance)


def _fused(
    builder: Builder,
    layer: Layer,
    sizes: View,
    tokens: View,
    weights: View | None,
    total: View,
    out: Rows,
    epilogue: str,
) -> None:
    if out[1] is None:
        return first_gemm(builder, layer, (layer.x, None), sizes, tokens, weights, out[0])
    x = (layer.x, layer.x_scale) if layer.x_scale else _rows(builder, layer.x.shape[0], layer.gate_up)
    if not layer.x_scale:
        _quantize(builder, layer.x, x, _scaling(layer, layer.gate_up), layer.valid_tokens, "beside")
    if epilogue == "quantize":
        return first_gemm(builder, layer, x, sizes, tokens, weights, out[0], out_scales=out[1])
    hidden = builder.scratch(out[0].shape, layer.intermediate_dtype)
    first_gemm(builder, layer, x, sizes, tokens, weights, hidden)
    return _quantize(builder, hidden, out, _scaling(layer, layer.down), total, "bridging")


def _preactivation(
    builder: Builder, layer: Layer, sizes: View, tokens: View, weights: View | None, total: View
) -> View:
    device, pairs, w = builder.device, tokens.numel, layer.gate_up.w
    x = _rows(builder, pairs, layer.gate_up)
    both = layer.kept.preactivation if layer.kept else builder.scratch((pairs, w.shape[1]), layer.intermediate_dtype)
    if layer.x_scale and x[1]:
        gather = codes.gather(device, layer.x, layer.x_scale, tokens, weights, total, x[0], x[1])
    else:
        limit = _scaling(layer, layer.gate_up)
        gather = rows.gather(device, layer.x, tokens, *x, factor=weights, limit=limit, valid_rows=total, follows=True)
    builder.launches.append(gather)
    _add(builder, layer, _product(layer.gate_up, x, sizes, _padded(both), early_weights=True))
    return both


def _unfused(
    builder: Builder, layer: Layer, sizes: View, tokens: View, weights: View | None, total: View, out: Rows
) -> None:
    device, both = builder.device, _preactivation(builder, layer, sizes, tokens, weights, total)
    gate, up = both.sliced(1, *layer.half(up=False)), both.sliced(1, *layer.half(up=True)) if layer.gated else None
    limit = _scaling(layer, layer.down)
    builder.launches.append(
        rows.activate(device, gate, up, *out, activation=layer.activation, limit=limit, valid_rows=total, follows=True)
    )


def _scatters(builder: Builder, layer: Layer, second: Product) -> bool:
    """Whether the second GEMM can store the layer's result, so that there is nothing to combine."""
    by_tma_epilogue = second.tma_store and builder.device.clips
    if layer.ids.shape[1] != 1 or layer.out.dtype != layer.intermediate_dtype or not by_tma_epilogue:
        return False
    choice, _ = decide(second.query(layer.fast_accum), builder.device)
    return choice.instance.scatters


def _sort(builder: Builder, layer: Layer, row_weights: View | None, **results: Any) -> None:
    sort.sort(
        builder,
        layer.ids,
        layer.experts,
        valid_tokens=layer.valid_tokens,
        expert_map=layer.expert_map,
        first_expert=layer.first_expert,
        weights=layer.weights if row_weights else None,
        row_weights=row_weights,
        row_experts=layer.kept and layer.kept.experts,
        zero_rest=layer.kept is not None,
        **results,
    )


def add_kept_alone(builder: Builder, layer: Layer, kept: Kept) -> None:
    """Writes what a backward pass needs, for a layer whose result has taken another path."""
    _sort(
        builder,
        layer,
        kept.row_weights,
        sizes=kept.sizes,
        tokens=kept.tokens,
        positions=kept.positions,
        total=kept.total,
    )
    if layer.ids.numel:
        weights = kept.row_weights if layer.weight_input else None
        _preactivation(builder, layer, kept.sizes, kept.tokens, weights, kept.total)


def add_launches(builder: Builder, layer: Layer) -> None:
    pairs, kept = layer.ids.numel, layer.kept
    if kept:
        sizes, total, positions = kept.sizes, kept.total, kept.positions
    else:
        sizes, total = builder.scratch((layer.experts,), torch.int32), builder.scratch((1,), torch.int32)
        positions = builder.scratch((pairs,), torch.int32).reshaped(layer.ids.shape, (layer.ids.shape[1], 1))
    hidden = _rows(builder, pairs, layer.down)
    inputs = hidden if layer.inner else (hidden[0], None)
    second = _product(layer.down, inputs, sizes, layer.out, early_weights=layer.inner > 0)
    scatters = _scatters(builder, layer, second)
    # An expert's row may overflow float16 until it has its routing weight, so the GEMM applies that before it rounds.
    gemm_weighs = layer.intermediate_dtype == torch.float16 and not layer.weight_input
    row_weights = kept.row_weights if kept else None
    if not kept and (layer.weight_input or scatters or gemm_weighs):
        row_weights = builder.scratch((pairs,), torch.float32)

    # Unless it scatters, what follows is dead before the second GEMM, whose result takes its place.
    reusable = builder.scratch_end
    tokens = kept.tokens if kept else builder.scratch((pairs,), torch.int32)
    _sort(builder, layer, row_weights, sizes=sizes, tokens=tokens, positions=positions, total=total)
    before, after = (row_weights, None) if layer.weight_input else (None, row_weights)
    if gemm_weighs and after:
        second, after = replace(second, x_scale=after.with_leading(), weighted=second.bias is not None), None
    if layer.inner and (epilogue := first_epilogue(builder, layer)):
        _fused(builder, layer, sizes, tokens, before, total, hidden, epilogue)
    elif layer.inner:
        _unfused(builder, layer, sizes, tokens, before, total, hidden)
    if scatters:
        scatter = Scatter(tokens, after, positions, layer.valid_tokens)
        _add(builder, layer, replace(second, scatter=scatter, zero_rest=layer.zero_rest))
        return

    y = builder.scratch((pairs, layer.hidden), layer.intermediate_dtype, at=reusable)
    _add(builder, layer, replace(second, out=_padded(y).with_leading()))
    weights = None if layer.weight_input or gemm_weighs else layer.weights
    builder.launches.append(
        combine.combine(
            builder.device,
            y,
            positions,
            weights,
            layer.out,
            valid_tokens=layer.valid_tokens,
            zero_rest=layer.zero_rest,
            follows=True,
        )
    )
