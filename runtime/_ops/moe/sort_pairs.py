"""The stable sort of token-expert pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, on_cpu
from ..._core.public import public
from ..._core.view import View
from ..._dispatch.operator import Layout, Operator
from ..._families import sort
from ..results import deliver, used_rows
from . import reference
from .arguments import check_local_experts


@public("gemmsmith.moe", formerly="_ops.sort_pairs")
class SortedPairs(NamedTuple):
    """A row is a place in the sorted order. All but `weights` are int32."""

    sizes: Tensor  # [E]: each expert's rows, for grouped_gemm's group_sizes
    total: Tensor  # [1]: their sum, for the next stages' valid_rows
    tokens: Tensor  # [T * k]: each row's token
    experts: Tensor  # [T * k]: each row's local expert
    positions: Tensor  # [T, k]: each pair's row, or -1 if it was dropped
    weights: Tensor | None = None  # [T * k] in float32: each row's weight, if weights were given


@public("gemmsmith.moe")
def sort_pairs(
    ids: Tensor,
    experts: int,
    *,
    weights: Tensor | None = None,
    expert_map: Tensor | None = None,
    first_expert: int = 0,
    valid_tokens: Tensor | None = None,
    out: SortedPairs | None = None,
) -> SortedPairs:
    """Sorts the pairs by expert, keeping their order within each. A pair whose expert is not local is dropped.

    Args:
        ids: `[T, k]` in int32 or int64.
        experts: how many experts are local.
        weights: `[T, k]`, to be sorted along.
        expert_map: each id's local expert, or a value out of range.
        first_expert: without a map, the id of local expert 0.
        valid_tokens: how many tokens count, on the device.
        out: an earlier result to write to. Rows past the total and positions of padding tokens are untouched in it,
            and zero in a new result.
    """
    fields = len(SortedPairs._fields)
    # torch 2.8 cannot trace a slice of a named tuple.
    if out is not None and not (
        isinstance(out, tuple) and len(out) == fields and all(isinstance(each, Tensor) for each in [*out][:-1])
    ):
        raise TypeError(f"out must be a SortedPairs of tensors, not {type(out).__name__}")
    tensors = (ids, weights, expert_map, valid_tokens, *(out or (None,) * fields))
    return SortedPairs(*SORT_PAIRS.run(tensors, (experts, first_expert)))


def layouts(pairs: tuple[int, ...], experts: int, weighted: bool) -> list[Layout]:
    rows = (pairs[0] * pairs[1],)
    indices = [(shape, torch.int32) for shape in ((experts,), (1,), rows, rows, pairs)]
    return [*indices, (rows, torch.float32)] if weighted else indices


def _compute(experts: int, first_expert: int) -> Plan:
    def compute(
        ids: Tensor, weights: Tensor | None, expert_map: Tensor | None, valid: Tensor | None, *outs: Tensor | None
    ) -> Sequence[Tensor]:
        local = reference.local_ids(ids, experts, expert_map, first_expert, valid)
        sizes, order, positions = reference.sort_pairs(local, experts)
        kept = local.flatten()[order] < experts
        results = [
            (sizes, None, torch.int32),
            (sizes.sum()[None], None, torch.int32),
            (order // max(ids.shape[1], 1), kept, torch.int32),
            (local.flatten()[order], kept, torch.int32),
            (positions, used_rows(len(ids), valid), torch.int32),
            *([] if weights is None else [(weights.flatten()[order], kept, torch.float32)]),
        ]
        return [deliver(result, used, out, dtype) for (result, used, dtype), out in zip(results, outs, strict=False)]

    return on_cpu(compute)


def plan(
    request: Request,
    ids: View,
    weights: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    out_sizes: View | None,
    out_total: View | None,
    out_tokens: View | None,
    out_experts: View | None,
    out_positions: View | None,
    out_weights: View | None,
    experts: Any,
    first_expert: Any,
) -> Plan:
    outs = (out_sizes, out_total, out_tokens, out_experts, out_positions, out_weights)
    checks.required("ids", ids, checks.INTEGERS, "[T, k]")
    checks.within_limit("ids", ids.numel, *ids.shape)
    checks.whole("experts", experts, 0)
    if experts > sort.MAX_EXPERTS:
        raise ValueError(f"experts must be at most {sort.MAX_EXPERTS}, not {experts}")
    checks.floats("weights", weights, ids.shape)
    check_local_experts(expert_map, first_expert)
    checks.one_count("valid_tokens", valid_tokens)
    wanted = layouts(ids.shape, experts, weights is not None)
    if out_sizes and bool(weights) != bool(out_weights):
        raise ValueError("out.weights must be a tensor if weights is given, and None if not")
    given = [view for view in outs if view]
    for name, view, (shape, dtype) in zip(SortedPairs._fields, given, wanted, strict=False):
        checks.output(f"out.{name}", view, shape, (dtype,))
    if ids.device.type == "cpu":
        return _compute(experts, first_expert)

    if any(len(view.shape) == 1 and view.numel > 1 and view.strides != (1,) for view in given):
        return request.through_temporary(*(view.index for view in given))
    builder = Builder(request)
    results = given or [builder.allocate(*layout) for layout in wanted]
    sizes, total, tokens, row_experts, positions = results[:5]
    sort.sort(
        builder,
        ids,
        experts,
        valid_tokens=valid_tokens,
        expert_map=expert_map,
        first_expert=first_expert,
        sizes=sizes,
        total=total,
        tokens=tokens,
        row_experts=row_experts,
        positions=positions,
        weights=weights,
        row_weights=results[5] if weights else None,
        zero_rest=not out_sizes,
    )
    return builder.finish(*results)


SORT_PAIRS = Operator(
    "sort_pairs",
    plan,
    inputs="Tensor ids, Tensor? weights=None, Tensor? expert_map=None, Tensor? valid_tokens=None",
    options="int experts, int first_expert=0",
    outputs=[f"out_{name}" for name in SortedPairs._fields],
    results=lambda a: layouts(a.ids.shape, a.experts, a.weights is not None),
    returns="Tensor[]",
    reverse=True,
)
