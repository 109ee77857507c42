"""The step between an expert layer's two backward products, in one pass over the sorted rows."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, on_cpu
from ..._core.view import View
from ..._core.vocabulary import Activation
from ..._dispatch.operator import Layout, Operator
from ..._families import hidden_gradient as kernel
from ..._formats.activations import checked_activation, formula_of
from ..results import deliver, used_rows


def _layouts(rows: int, width: int, dtype: torch.dtype, gated: bool, gradients: bool, hidden: bool) -> list[Layout]:
    layouts: list[Layout] = [((rows, width), dtype), ((rows,), torch.float32)] if gradients else []
    return [*layouts, ((rows, width // 2 if gated else width), dtype)] if hidden else layouts


def _reference(
    both: Tensor, d_hidden: Tensor | None, weights: Any, activation: Activation, gated: bool, interleaved: bool
) -> list[Tensor]:
    formula, factors, both = formula_of(activation), 1 if weights is None else weights[:, None], both.float()
    gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.tensor_split(2, 1) if gated else (both, None)
    hidden = formula.apply(gate, up)
    if d_hidden is None:
        return [hidden * factors]
    d_both, d_up = formula.gradients(gate, up, d_hidden.float() * factors, formula.apply)
    if d_up is not None:
        d_both = torch.stack((d_both, d_up), 2 if interleaved else 1).flatten(1)
    return [d_both, (d_hidden * hidden).sum(1), hidden * factors]


def plan(
    request: Request,
    preactivation: View,
    d_hidden: View | None,
    weights: View | None,
    valid_rows: View | None,
    activation: Any,
    alpha: Any,
    limit: Any,
    gated: Any,
    interleaved: Any,
    hidden: Any,
) -> Plan:
    """With `d_hidden`, its results are the gradients of the pre-activation and of the weights. With `hidden`, the
    weighted hidden rows follow.

    Args:
        preactivation: `[R, 2I]` in the order of the weights' rows, or `[R, I]` if not gated.
        d_hidden: `[R, I]`, the gradient of the weighted hidden rows.
        weights: `[R]`, the rows' routing weights.
    """
    count, width = checks.required("preactivation", preactivation, checks.HALVES, "[R, 2I]").shape
    checks.within_limit("preactivation", count, width)
    if (gated and width % 2) or (interleaved and not gated):
        raise ValueError(f"preactivation {[count, width]} must have a gate and an up half")
    if d_hidden:
        checks.dtype_in("d_hidden", d_hidden.dtype, (preactivation.dtype,))
        checks.shaped("d_hidden", d_hidden, (count, width // 2 if gated else width))
    elif not hidden:
        raise ValueError("without d_hidden there is nothing to compute but hidden")
    checks.floats("weights", weights, (count,))
    checks.one_count("valid_rows", valid_rows)
    formula = {"activation": checked_activation(activation, alpha, limit), "gated": gated, "interleaved": interleaved}
    layouts = _layouts(count, width, preactivation.dtype, gated, d_hidden is not None, hidden)

    if preactivation.device.type == "cpu":

        def compute(both: Tensor, d_hidden: Any, weights: Any, valid: Tensor | None) -> list[Tensor]:
            results = zip(_reference(both, d_hidden, weights, **formula), layouts, strict=False)
            return [deliver(values, used_rows(count, valid), None, dtype) for values, (_, dtype) in results]

        return on_cpu(compute)

    builder = Builder(request)
    results = [builder.allocate(*layout) for layout in layouts]
    d_both, d_weights = results[:2] if d_hidden else (None, None)
    matrices = kernel.Matrices(preactivation, d_hidden, d_both, results[-1] if hidden else None)
    if count:
        builder.launches.append(
            kernel.differentiate(builder.device, matrices, weights, valid_rows, d_weights, **formula)
        )
    return builder.finish(*results)


HIDDEN_GRADIENT = Operator(
    "hidden_gradient",
    plan,
    inputs="Tensor preactivation, Tensor? d_hidden=None, Tensor? weights=None, Tensor? valid_rows=None",
    options='str activation="silu", float? alpha=None, float? limit=None, bool gated=True, bool interleaved=False, '
    "bool hidden=True",
    outputs=(),
    results=lambda a: _layouts(
        a.preactivation.shape[0],
        a.preactivation.shape[1],
        a.preactivation.dtype,
        a.gated,
        a.d_hidden is not None,
        a.hidden,
    ),
    returns="Tensor[]",
)
