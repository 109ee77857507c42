"""sort_pairs gives the order of Python's own stable sort."""

import pytest
import torch
from support import BF16, F16, F32, VIEWS, assert_refused, capture, counts, guarded, label

from gemmsmith import moe

MARK = -7  # what an output holds beforehand; poison would look like a dropped pair


def expected_sort(ids, experts, rest, weights=None, expert_map=None, first_expert=0, valid_tokens=None):
    """Flat lists in the order of SortedPairs, with `rest` where nothing is defined."""
    valid = len(ids) if valid_tokens is None else max(valid_tokens.item(), 0)
    local, sizes = [each - first_expert for each in ids[:valid].flatten().tolist()], [0] * experts
    if expert_map is not None:
        table = dict(enumerate(expert_map.tolist()))
        local = [table.get(each, -1) for each in local]
    order = sorted((pair for pair, expert in enumerate(local) if 0 <= expert < experts), key=local.__getitem__)
    positions = [-1] * len(local)
    for row, pair in enumerate(order):
        positions[pair] = row
        sizes[local[pair]] += 1
    lists = [[pair // ids.shape[1] for pair in order], [local[pair] for pair in order], positions]
    lists += [] if weights is None else [weights.flatten().cpu()[order].tolist()]
    return [sizes, [len(order)], *(each + [rest] * (ids.numel() - len(each)) for each in lists)]


def as_lists(result):
    return [tensor.flatten().tolist() for tensor in result if tensor is not None]


def check(ids, experts, **options):
    fresh = moe.sort_pairs(ids, experts, **options)
    assert as_lists(fresh) == expected_sort(ids, experts, 0, **options)
    assert fresh.positions.shape == ids.shape
    outs, guards = zip(
        *(guarded(each.shape, each.dtype, ids.device) for each in fresh if each is not None), strict=True
    )
    moe.sort_pairs(ids, experts, out=moe.SortedPairs(*(each.fill_(MARK) for each in outs)), **options)
    assert as_lists(outs) == expected_sort(ids, experts, MARK, **options)
    for check_guards in guards:
        check_guards()


# Tokens, slots and experts: one block and several, one launch and two, one window of experts and several.
SIZES = [(1, 1, 1), (1, 8, 256), (37, 3, 5), (128, 8, 128), (1025, 1, 16), (1024, 8, 1023), (8193, 1, 1024)]
SIZES += [(50, 2, 4096), (8192, 8, 256), (9001, 5, 4099), (0, 2, 8), (5, 0, 8), (5, 2, 0)]


@pytest.mark.parametrize("sizes", SIZES, ids=label)
def test_any_size_with_ids_out_of_range(device, sizes):
    *shape, experts = sizes
    check(
        torch.randint(-1, experts + 1, shape, dtype=torch.int32).to(device),
        experts,
        weights=torch.rand(shape).to(device),
    )


@pytest.mark.parametrize("value", [0, 7, -1, 8, 2**32 + 3, -(2**63)])
def test_all_pairs_alike(device, value):
    check(torch.full((1500, 2), value, device=device), 8)


def test_shares_of_many_rounds(device):
    check(torch.randint(3, (150_001, 2)).to(device), 3)


@pytest.mark.parametrize("tokens", [40, 2500])
def test_local_experts(device, tokens):
    ids = torch.randint(-2, 35, (tokens, 4)).to(device)
    check(ids, 8, first_expert=16)
    for dtype in (torch.int32, torch.int64):
        check(ids, 8, expert_map=VIEWS["every-other"]((torch.randperm(32) - 10).to(dtype).to(device)))
    check(ids, 8, expert_map=counts([], device))


@pytest.mark.parametrize(
    ("tokens", "count"), [(30, 0), (30, 11), (30, -1), (30, 99), (3000, 0), (3000, 1), (3000, 1111)]
)
def test_valid_tokens(device, tokens, count):
    ids = torch.randint(-1, 20, (tokens, 4)).to(device)
    check(ids, 20, valid_tokens=counts([count], device), weights=torch.rand(tokens, 4).to(F16).to(device))


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    ids, weights = torch.randint(9, (400, 3)).to(device), torch.rand(400, 3).to(BF16).to(device)
    out = moe.SortedPairs(*(VIEWS[view](each.fill_(MARK)) for each in moe.sort_pairs(ids, 9, weights=weights)))
    result = moe.sort_pairs(VIEWS[view](ids), 9, weights=VIEWS[view](weights), out=out)
    assert result.tokens is out.tokens
    assert as_lists(out) == expected_sort(ids, 9, MARK, weights)


@pytest.mark.gpu
def test_a_graph_follows_the_ids_and_the_count():
    ids, valid = torch.randint(64, (3000, 4), device="cuda"), counts([3000], "cuda")
    moe.sort_pairs(ids, 64, valid_tokens=valid)
    graph, result = capture(lambda: moe.sort_pairs(ids, 64, valid_tokens=valid))
    for count in (3000, 0, 257, 2999):
        ids.random_(64)
        valid.fill_(count)
        graph.replay()
        assert as_lists(result) == expected_sort(ids, 64, 0, valid_tokens=valid)


REFUSALS = {
    "ids-float": ({"ids": lambda a: a["ids"].float()}, TypeError, "ids"),
    "ids-rank": ({"ids": lambda a: a["ids"][0]}, ValueError, "ids"),
    "experts": ({"experts": -1}, ValueError, "experts"),
    "weights": ({"weights": lambda a: a["ids"][:1].to(F32)}, ValueError, "weights"),
    "expert_map": ({"expert_map": lambda a: a["ids"]}, ValueError, "expert_map"),
    "both-ways": ({"expert_map": lambda a: a["ids"][0], "first_expert": 1}, ValueError, "first_expert"),
    "valid_tokens": ({"valid_tokens": lambda a: a["ids"][0]}, ValueError, "valid_tokens"),
    "out-tensor": ({"out": lambda a: a["ids"]}, TypeError, "out"),
    "out-shape": ({"out": lambda a: moe.sort_pairs(a["ids"], 5)}, ValueError, "out"),
    "out-weights": ({"out": lambda a: moe.sort_pairs(**a), "weights": lambda a: a["ids"].float()}, ValueError, "out"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    assert_refused(moe.sort_pairs, {"ids": counts([[0, 1], [3, 2]], device), "experts": 4}, *REFUSALS[case])
