"""The two stages that bring experts' rows back to their tokens: combine and scatter_add."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks, settings
from ..._core.plan import Builder, Plan, Request, on_cpu
from ..._core.public import public
from ..._core.view import View
from ..._dispatch.operator import Operator
from ..._families import combine as kernels
from ..._families import rows, sort
from ..results import deliver, used_rows
from . import reference


@public("gemmsmith.moe")
def combine(
    y: Tensor,
    positions: Tensor,
    weights: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    valid_tokens: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns, for each token t, the sum over j of `weights[t, j] * y[positions[t, j]]`, in float32 and in j's order.

    Args:
        y: `[R, H]` in bfloat16 or float16.
        positions: `[T, k]` in int32 or int64. One that is out of range adds zero, whatever its weight.
        weights: `[T, k]`.
        out_dtype: bfloat16, float16 or float32; y's by default.
        valid_tokens: how many tokens count, on the device. The others are zero in a new result and untouched in `out`.
        out: `[T, H]`, to write to.
    """
    result: Tensor = COMBINE.run((y, positions, weights, valid_tokens, out), (out_dtype,))
    return result


@public("gemmsmith.moe")
def scatter_add(
    y: Tensor,
    index: Tensor,
    scale: Tensor | None = None,
    *,
    out: Tensor,
    valid_rows: Tensor | None = None,
    deterministic: bool = True,
) -> Tensor:
    """Adds `scale[i] * y[i]` to `out[index[i]]` and returns `out`. A target is summed in float32 and in i's order.

    It sorts the rows by target first, which `combine` need not.

    Args:
        y: `[R, H]` in bfloat16, float16, float32 or int32. Rows of 32 bits take a slower kernel.
        index: `[R]` in int32 or int64. A row whose index is out of range is skipped.
        scale: `[R]`.
        out: `[T, H]` in bfloat16, float16 or float32. Beside int32 rows, which sum exactly and take no scale, in int32.
        valid_rows: how many rows of y count, on the device.
        deterministic: False lets rows be added atomically, which needs no sort. They then arrive in any order, and
            each sum is rounded to out's type. The batch-invariant mode and torch's deterministic one keep the order.
    """
    checks.flag("deterministic", deterministic)
    ordered = deterministic or torch.are_deterministic_algorithms_enabled()
    result: Tensor = SCATTER_ADD.run((y, index, scale, valid_rows, out), (ordered,))
    return result


def _width(y: View, dtypes: tuple[torch.dtype, ...]) -> int:
    count, width = checks.required("y", y, dtypes, "[R, H]").shape
    checks.within_limit("y", count, width)
    return width


def plan_combine(
    request: Request,
    y: View,
    positions: View,
    weights: View | None,
    valid_tokens: View | None,
    out: View | None,
    out_dtype: Any,
) -> Plan:
    width = _width(y, checks.HALVES)
    checks.required("positions", positions, checks.INTEGERS, "[T, k]")
    checks.within_limit("positions", *positions.shape)
    checks.floats("weights", weights, positions.shape)
    checks.one_count("valid_tokens", valid_tokens)
    shape = (positions.shape[0], width)
    dtype = checks.result_dtype(out, out_dtype, shape, y.dtype)

    if y.device.type == "cpu":

        def compute(y: Tensor, positions: Tensor, weights: Any, valid: Tensor | None, out: Tensor | None) -> Tensor:
            used = used_rows(len(positions), valid)
            return deliver(reference.combine(y, positions, weights), used, out, dtype)

        return on_cpu(compute)

    builder = Builder(request)
    result = out or builder.allocate(shape, dtype)
    if result.numel:
        builder.launches.append(
            kernels.combine(builder.device, y, positions, weights, result, valid_tokens=valid_tokens, zero_rest=not out)
        )
    return builder.finish(result)


def plan_scatter_add(
    request: Request, y: View, index: View, scale: View | None, valid_rows: View | None, out: View, deterministic: bool
) -> Plan:
    width, count = _width(y, (*checks.FLOATS, torch.int32)), y.shape[0]
    checks.shaped("index", checks.required("index", index, checks.INTEGERS, "[R]"), (count,))
    checks.floats("scale", scale, (count,))
    checks.one_count("valid_rows", valid_rows)
    checks.flag("deterministic", deterministic)
    if scale and y.dtype == torch.int32:
        raise ValueError("scale must be None beside int32 rows, which are summed as integers")
    dtypes = checks.FLOATS if y.dtype in checks.FLOATS else (y.dtype,)
    targets = checks.required("out", out, dtypes, "[T, H]").shape[0]
    checks.output("out", out, (targets, width), dtypes)
    if targets > sort.MAX_EXPERTS:
        raise ValueError(f"out has {targets} rows, and the limit is {sort.MAX_EXPERTS}")
    if y.device.type == "cpu":
        return on_cpu(reference.scatter_add)

    builder = Builder(request)
    ordered = deterministic or settings.active().batch_invariant
    if count and not ordered and (atomic := rows.scatter(builder.device, y, index, scale, valid_rows, out)):
        builder.launches.append(atomic)
    elif count and out.numel:
        starts, sizes, order = (builder.scratch((length,), torch.int32) for length in (targets, targets, count))
        weights = scale and builder.scratch((count,), torch.float32)
        sort.sort(
            builder,
            index.with_leading().permuted(1, 0),
            targets,
            valid_tokens=valid_rows,
            sizes=sizes,
            starts=starts,
            tokens=order,
            weights=scale and scale.with_leading().permuted(1, 0),
            row_weights=weights,
        )
        builder.launches.append(kernels.add_runs(builder.device, y, order, weights, starts, sizes, out))
    return builder.finish(out)


COMBINE = Operator(
    "combine",
    plan_combine,
    inputs="Tensor y, Tensor positions, Tensor? weights=None, Tensor? valid_tokens=None",
    options="ScalarType? out_dtype=None",
    results=lambda a: [((a.positions.shape[0], a.y.shape[1]), a.out_dtype or a.y.dtype)],
)
SCATTER_ADD = Operator(
    "scatter_add",
    plan_scatter_add,
    inputs="Tensor y, Tensor index, Tensor? scale=None, Tensor? valid_rows=None",
    options="bool deterministic=True",
    results=None,
)
