"""The stable sort of token-expert pairs: templates/sort."""

import torch

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Builder, Launch
from .._core.view import View, ceil_div, round_up
from .params import counts, vector

ONE_LAUNCH_PAIRS = 8192  # up to here, every block counts all pairs sooner than another kernel would
TABLE_SHARES = 32  # that the sort's table may always hold; more only while it stays under a byte a pair
MAX_EXPERTS = 1023 * 65535  # of the sort: a window of them for each block along the grid's y


class Sort(Instance, family="sort"):
    step: str  # count or place


def _instance(device: Device, step: str) -> Sort:
    return device.built(Sort, lambda each: each.step == step, "pairs")[0]


def _address(view: View | None) -> int | None:
    assert view is None or view.numel <= 1 or view.strides == (1,)
    return None if view is None else view.address


def sort(
    builder: Builder,
    ids: View,
    experts: int,
    *,
    sizes: View,
    valid_tokens: View | None = None,
    expert_map: View | None = None,
    first_expert: int = 0,
    tokens: View | None = None,
    positions: View | None = None,
    total: View | None = None,
    weights: View | None = None,
    row_weights: View | None = None,
    row_experts: View | None = None,
    starts: View | None = None,
    zero_rest: bool = False,
) -> None:
    """Appends a stable sort of the pairs in `ids`, [T, k], by local expert. Results of one dimension are contiguous."""
    device, (token_count, top_k), pairs = builder.device, ids.shape, ids.numel
    steps = {step: _instance(device, step) for step in ("count", "place")}
    windows = max(ceil_div(experts, steps["place"].threads - 1), 1)
    bins = ceil_div(experts, windows) + 1
    threads = min(round_up(max(pairs, bins), device.warp), steps["place"].threads)
    shares = max(min(ceil_div(pairs, threads), device.sms // windows), 1)
    table = None
    if pairs > ONE_LAUNCH_PAIRS:
        shares = min(shares, max(TABLE_SHARES, pairs // (4 * max(experts, 1))))
        table = builder.scratch((windows * shares * bins,), torch.int32)
    flat = ids.flattened(2)
    params = {
        "ids": vector(flat.with_leading() if flat else ids),
        "flat_ids": flat is not None,
        "weights": vector(weights),
        "expert_map": vector(expert_map and expert_map.with_leading()),
        "mapped": expert_map is not None,
        "map_size": expert_map.numel if expert_map else 0,
        "first_expert": first_expert,
        "valid": counts(valid_tokens),
        "token_count": token_count,
        "top_k": top_k,
        "experts": experts,
        "bins": bins,
        "table": _address(table),
        "sizes": _address(sizes),
        "starts": _address(starts),
        "total": _address(total),
        "row_tokens": _address(tokens),
        "row_experts": _address(row_experts),
        "row_weights": _address(row_weights),
        "zero_rest": zero_rest,
    }
    if positions:
        token_stride, slot_stride = positions.strides
        params |= {
            "positions": positions.address,
            "position_token_stride": token_stride,
            "position_slot_stride": slot_stride,
        }
    for step in ("count", "place") if table else ("place",):
        builder.launches.append(Launch(steps[step], (shares, windows, 1), threads, 0, params, waits_first=True))
