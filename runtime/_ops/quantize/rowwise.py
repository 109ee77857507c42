"""Rowwise FP8 and int8 quantization."""

import math

import torch
from torch import Tensor

from ..._core import checks
from ..._core.device import own_e4m3
from ..._core.plan import Builder, Plan, Request, on_cpu
from ..._core.public import public
from ..._core.view import View
from ..._dispatch.operator import Operator
from ..._families import rows
from ..._families.params import counts
from ..results import deliver, valid_mask
from . import reference

TYPES = (*checks.E4M3S, *checks.E5M2S, torch.int8)


@public("gemmsmith")
def quantize_rowwise(
    x: Tensor,
    *,
    dtype: torch.dtype | None = None,
    scale_ub: Tensor | float | None = None,
    min_amax: float = checks.MIN_AMAX,
    valid_rows: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes each row of `x` to FP8 or int8 and returns `(q, scale)`, with `x ≈ q * scale[..., None]`.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32.
        dtype: `torch.float8_e4m3fn`, the default, `torch.float8_e5m2` or `torch.int8`. An MI300 has fnuz forms.
        scale_ub: a cap on each row's largest magnitude; values beyond it saturate.
        min_amax: a floor under each row's largest magnitude. With 0, tiny rows are as accurate as any other.
        valid_rows: how many rows count: one number, or one for each matrix (`x.shape[:-2]`), on x's device.
            The other rows are zero in a new result and untouched in `out`.
        out: a `(q, scale)` pair to write to.
    """
    limit, scale_ub_number = checks.split_limit(scale_ub)
    q, scale = checks.pair(out)
    options = (dtype, scale_ub_number, min_amax)
    result: tuple[Tensor, Tensor] = QUANTIZE.run((x, limit, valid_rows, q, scale), options)
    return result


def plan(
    request: Request,
    x: View,
    scale_ub: View | None,
    valid_rows: View | None,
    out: View | None,
    out_scale: View | None,
    dtype: torch.dtype | None,
    scale_ub_number: float | None,
    min_amax: float,
) -> Plan:
    checks.required("x", x, checks.FLOATS, "[..., K]")
    checks.within_limit("x", 2 * x.shape[-1])
    limit = checks.amax_limit(scale_ub, scale_ub_number)
    if dtype is not None:
        checks.dtype_in("dtype", dtype, TYPES)
    if out and out_scale:
        checks.output("out[0]", out, x.shape, TYPES)
        checks.output("out[1]", out_scale, x.shape[:-1], (torch.float32,))
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out[0] is {out.dtype}")
    narrow = out.dtype if out else dtype or own_e4m3(x.device)
    floor = checks.amax_floor(min_amax, narrow)
    if valid_rows:
        checks.dtype_in("valid_rows", valid_rows.dtype, checks.INTEGERS)
        if valid_rows.numel != 1 and valid_rows.shape != x.shape[:-2]:
            raise ValueError(
                f"valid_rows must hold one element or be shaped {list(x.shape[:-2])}, not {list(valid_rows.shape)}"
            )

    if x.device.type == "cpu":

        def compute(
            x: Tensor, limit: Tensor | None, valid: Tensor | None, *outs: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            q, scale = reference.quantize_rowwise(x, narrow, scale_ub_number if limit is None else limit, floor)
            used = None if valid is None else valid_mask(x.shape[:-1], valid)
            return deliver(q, used, outs[0], narrow), deliver(scale, used, outs[1], torch.float32)

        return on_cpu(compute)

    builder = Builder(request)
    q, scale = out or builder.allocate(x.shape, narrow), out_scale or builder.allocate(x.shape[:-1], torch.float32)
    flat_x, flat_q, flat_scale = (view.flattened(len(x.shape) - 1) for view in (x, q, scale))
    flat_valid = valid_rows and valid_rows.flattened(len(valid_rows.shape))
    if flat_q is None or flat_scale is None:
        return request.through_temporary(q.index, scale.index)
    if flat_x is None or (valid_rows and flat_valid is None):
        return request.after_copying({2 if flat_x else 0: Tensor.contiguous})
    if math.prod(x.shape[:-1]):
        per_matrix = valid_rows is not None and valid_rows.numel != 1
        params = {
            **limit,
            "min_amax": floor,
            "valid": counts(flat_valid),
            "rows_per_count": x.shape[-2] if per_matrix else 0,
            "zero_rest": out is None,
        }
        builder.launches.append(rows.quantize(builder.device, flat_x, flat_q, flat_scale, params))
    return builder.finish(q, scale)


QUANTIZE = Operator(
    "quantize_rowwise",
    plan,
    inputs="Tensor x, Tensor? scale_ub=None, Tensor? valid_rows=None",
    options=f"ScalarType? dtype=None, float? scale_ub_number=None, float min_amax={checks.MIN_AMAX}",
    outputs=("out", "out_scale"),
    results=lambda a: [(a.x.shape, a.dtype or own_e4m3(a.x.device)), (a.x.shape[:-1], torch.float32)],
    returns="(Tensor, Tensor)",
)
