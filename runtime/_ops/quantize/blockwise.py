"""Blockwise FP8 quantization."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.device import own_e4m3
from ..._core.plan import Builder, Plan, Request, on_cpu
from ..._core.public import public
from ..._core.view import View
from ..._core.vocabulary import BLOCK
from ..._dispatch.operator import Layout, Operator
from ..._families import rows
from ..._formats.availability import require_kernels
from ..results import deliver
from . import reference


@public("gemmsmith")
def quantize_blockwise(
    x: Tensor,
    *,
    block: tuple[int, int] = (1, BLOCK),
    min_amax: float = checks.MIN_AMAX,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes each block of `x` to e4m3, by the formula of `quantize_rowwise`, and returns `(q, scale)`.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32.
        block: `(1, 128)` for activations, whose scales are `[..., ceil(K / 128)]`, or `(128, 128)` for weights
            `[..., N, K]`, whose scales are `[..., ceil(N / 128), ceil(K / 128)]`.
        min_amax: a floor under each block's largest magnitude. With 0, tiny blocks are as accurate as any other.
        out: a `(q, scale)` pair to write to.
    """
    if not isinstance(block, (tuple, list)) or tuple(block) not in ((1, BLOCK), (BLOCK, BLOCK)):
        raise ValueError(f"block must be (1, {BLOCK}) or ({BLOCK}, {BLOCK}), not {block!r}")
    q, scale = checks.pair(out)
    result: tuple[Tensor, Tensor] = QUANTIZE.run((x, q, scale), (int(block[0]), min_amax))
    return result


def plan(
    request: Request,
    x: View,
    out: View | None,
    out_scale: View | None,
    block_rows: int,
    min_amax: float,
) -> Plan:
    if block_rows not in (1, BLOCK):
        raise ValueError(f"block_rows must be 1 or {BLOCK}, not {block_rows}")
    checks.required("x", x, checks.FLOATS, "[..., K]" if block_rows == 1 else "[..., N, K]")
    checks.within_limit("x", 2 * x.shape[-1], *x.shape)
    shape = checks.block_shape(x.shape, block_rows)
    if out and out_scale:
        checks.output("out[0]", out, x.shape, checks.E4M3S)
        checks.output("out[1]", out_scale, shape, (torch.float32,))
    dtype = out.dtype if out else own_e4m3(x.device)
    floor = checks.amax_floor(min_amax, dtype)

    if x.device.type == "cpu":

        def compute(x: Tensor, *outs: Tensor | None) -> tuple[Tensor, Tensor]:
            q, scale = reference.quantize_blockwise(x, dtype, block_rows, min_amax=floor)
            return deliver(q, None, outs[0], q.dtype), deliver(scale, None, outs[1], scale.dtype)

        return on_cpu(compute)

    builder = Builder(request)
    require_kernels(builder.device, "x", "e4m3", blockwise=True)
    q, scale = out or builder.allocate(x.shape, dtype), out_scale or builder.allocate(shape, torch.float32)
    flat_x, flat_q, flat_scale = (view.flattened(len(x.shape) - 1) for view in (x, q, scale))
    if flat_q is None or flat_scale is None:
        return request.through_temporary(q.index, scale.index)
    if flat_x is None:
        return request.after_copying({x.index: Tensor.contiguous})
    if x.numel and block_rows == 1:
        limit = {**rows.scaling(None), "min_amax": floor}
        builder.launches.append(rows.quantize(builder.device, flat_x, flat_q, flat_scale, limit))
    elif x.numel:
        builder.launches.append(rows.quantize_tiles(builder.device, flat_x, flat_q, flat_scale, x.shape[-2], floor))
    return builder.finish(q, scale)


def _results(a: Any) -> list[Layout]:
    return [(a.x.shape, own_e4m3(a.x.device)), (checks.block_shape(a.x.shape, a.block_rows), torch.float32)]


QUANTIZE = Operator(
    "quantize_blockwise",
    plan,
    inputs="Tensor x",
    options=f"int block_rows=1, float min_amax={checks.MIN_AMAX}",
    outputs=("out", "out_scale"),
    results=_results,
    returns="(Tensor, Tensor)",
)
