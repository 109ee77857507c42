"""A linear layer with quantized weights and 16-bit activations."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, aligned_copy, on_cpu
from ..._core.product import Product
from ..._core.public import public
from ..._core.view import View
from ..._core.vocabulary import TYPE_NAMES
from ..._dispatch.operator import Operator
from ..._families import rows
from ..._families.gemm import GemmInstance
from ..._formats import operands
from ..._formats.availability import require_kernels
from ..._formats.packed_weight import PackedWeight
from ..._select.paths import fusing_pays
from ..quantize.reference import quantize_input
from ..results import deliver
from . import reference
from .functions import gemm
from .launch import add_product, float32_scales


@public("gemmsmith")
def linear(
    x: Tensor,
    w: Tensor | PackedWeight,
    w_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    scale_ub: Tensor | float | None = None,
    input_scale: Tensor | None = None,
    out: Tensor | None = None,
    fast_accum: bool = True,
) -> Tensor:
    """Returns `x @ (w * w_scale[:, None]).T + bias` in x's type, at least as accurately as quantizing `x` per row.

    Where that is faster, one kernel multiplies `x` unquantized; otherwise this is `quantize_rowwise`, then `gemm`.

    Args:
        x: `[..., K]` in bfloat16 or float16.
        w: `[N, K]` in e4m3 or int8. Or a `PackedWeight`, which holds its own scales and never quantizes `x`.
        w_scale: one for each row of `w`, one in all, or one for each block as for `gemm`.
        scale_ub: as for `quantize_rowwise`; with it `x` is always quantized.
        input_scale: one positive scale that every row is quantized with, as static checkpoints hold it.
    """
    if isinstance(w, PackedWeight):
        operands.refuse(scale_ub=scale_ub, input_scale=input_scale)
        return gemm(x, w, None, w_scale, bias=bias, out=out, fast_accum=fast_accum)
    limit, scale_ub_number = checks.split_limit(scale_ub)
    y: Tensor = LINEAR.run((x, w, w_scale, bias, limit, input_scale, out), (scale_ub_number, fast_accum))
    return y


def plan(
    request: Request,
    x: View,
    w: View,
    w_scale: View | None,
    bias: View | None,
    scale_ub: View | None,
    input_scale: View | None,
    out: View | None,
    scale_ub_number: float | None,
    fast_accum: bool,
    instance: str | None = None,
) -> Plan:
    checks.required("x", x, checks.HALVES, "[..., K]")
    checks.summable("w", checks.required("w", w, checks.QUANTIZED, "[N, K]"))
    if x.shape[-1] != w.shape[1]:
        raise ValueError(f"x {list(x.shape)} and w {list(w.shape)} must have the same K; w is [N, K]")
    (n, k), m = w.shape, math.prod(x.shape[:-1])
    checks.within_limit("x or w", m, n, 2 * k)
    checks.input_scale("input_scale", input_scale, w, w_scale)
    blockwise, w_scale = checks.is_blockwise(w_scale, w), checks.weight_scale("w_scale", w_scale, w)
    checks.floats("bias", bias, (n,))
    limit = checks.amax_limit(scale_ub, scale_ub_number)
    bounded = scale_ub is not None or scale_ub_number is not None
    if input_scale:
        if bounded:
            raise ValueError("input_scale fixes the scale, so scale_ub cannot also bound it")
        limit = rows.scaling(input_scale)
    checks.flag("fast_accum", fast_accum)
    shape = (*x.shape[:-1], n)
    dtype = checks.result_dtype(out, None, shape, x.dtype)

    if x.device.type == "cpu":

        def compute(
            x: Tensor,
            w: Tensor,
            w_scale: Tensor,
            bias: Tensor,
            limit: Tensor | None,
            static: Tensor | None,
            out: Tensor,
        ) -> Tensor:
            q, scale = quantize_input(x, w.dtype, blockwise, static, scale_ub_number if limit is None else limit)
            return deliver(reference.gemm(q, w, scale, w_scale, bias), None, out, dtype)

        return on_cpu(compute)

    builder = Builder(request)
    device, w_dtype = builder.device, TYPE_NAMES[w.dtype]
    require_kernels(device, "w", w_dtype, blockwise)
    out = out or builder.allocate(shape, dtype)
    flat_x, flat_out = x.flattened(len(shape) - 1), out.flattened(len(shape) - 1)
    if not out.numel:
        return builder.finish(out)
    if flat_out is None:
        return request.through_temporary(out.index)
    if flat_x is None or not w.runs_along(1):
        return request.after_copying({w.index if flat_x else x.index: aligned_copy})

    if blockwise and (copies := float32_scales(w_scale)):
        return request.after_copying(copies)

    factors = (w_scale and w_scale.with_leading(), bias and bias.with_leading())
    fused = Product("dense", 1, flat_x.with_leading(), w.with_leading(), flat_out.with_leading(), None, *factors)
    fused_query = fused.query(fast_accum)
    quantized_query = fused_query._replace(
        dtype=w_dtype, layout="nt", follows=True, tma_store=dtype.itemsize == 2 and fused.aligned_output
    )
    if instance is not None:
        named = device.manifest.instances[instance.partition("/")[0]]
        fuse = isinstance(named, GemmInstance) and named.dtype != w_dtype
    else:
        fuse = not (bounded or input_scale) and fusing_pays(fused_query, quantized_query, device)
    if fuse:
        add_product(builder, fused, fused_query, instance)
    else:
        q = builder.scratch((m, k), w.dtype)
        scale = builder.scratch(checks.block_shape(q.shape, 1) if blockwise else (m,), torch.float32)
        builder.launches.append(replace(rows.quantize(device, flat_x, q, scale, limit), waits_first=True))
        quantized = replace(fused, x=q.with_leading(), x_scale=scale.with_leading(), follows=True, early_weights=True)
        add_product(builder, quantized, quantized_query, instance)
    return builder.finish(out)


LINEAR = Operator(
    "linear",
    plan,
    inputs="Tensor x, Tensor w, Tensor? w_scale=None, Tensor? bias=None, Tensor? scale_ub=None, "
    "Tensor? input_scale=None",
    options="float? scale_ub_number=None, bool fast_accum=True",
    results=lambda a: [((*a.x.shape[:-1], a.w.shape[0]), a.x.dtype)],
    operands=("x",),
)
