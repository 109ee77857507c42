"""route makes the choices and weights of its documented formulas."""

import math

import pytest
import torch
from moe_support import expected_row, logits_with_ties
from support import (
    BF16,
    F16,
    F32,
    VIEWS,
    assert_refused,
    assert_same_bits,
    bits,
    counts,
    guarded,
    label,
    poison,
    untouched,
)

import gemmsmith as gs
from gemmsmith._core.manifest import shipped

METHODS = ["softmax", "topk_softmax", "sigmoid", "grouped_sigmoid", "sparse_mixer"]


def check(logits, top_k, method, **options):
    ids, weights = gs.route(logits, top_k, method=method, **options)
    answers = [expected_row(row, top_k, method, **options) for row in logits.tolist()]
    assert (ids.dtype, weights.dtype) == (torch.int32, F32)
    assert ids.tolist() == [answer[0] for answer in answers]
    torch.testing.assert_close(weights.cpu(), torch.tensor([answer[1] for answer in answers]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_size_and_type(device, method):
    sizes = [(1, 1, F32), (8, 2, BF16), (5, 5, F16), (33, 32, F32), (128, 8, BF16), (384, 6, F16), (1024, 16, BF16)]
    for experts, top_k, dtype in sizes:
        for options in ({}, {"renormalize": True, "scale": 2.5}, {"renormalize": False}):
            check(logits_with_ties(5, experts, device, dtype), top_k, method, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "most", sorted({each.experts for each in shipped().instances.values() if each.family == "route"})
)
def test_every_instance(most):
    """The smallest instance that holds the experts is the one that runs."""
    for method in METHODS:
        for experts in (most, most - 3):
            check(logits_with_ties(4, experts, "cuda", BF16), 7, method)
    check(torch.randn(9, most).cuda(), 4, "grouped_sigmoid", groups=8, top_groups=3)


@pytest.mark.parametrize(
    "sizes", [(256, 8, 4, 8), (160, 8, 3, 6), (64, 32, 5, 10), (12, 1, 1, 3), (1000, 5, 1, 2)], ids=label
)
def test_groups_and_bias(device, sizes):
    experts, groups, top_groups, top_k = sizes
    logits, bias = (
        torch.randn(30, experts).to(device),
        VIEWS["every-other"](torch.randn(experts).sub(2).div(4).to(device)),
    )
    logits[0] = 0
    check(logits, top_k, "grouped_sigmoid", groups=groups, top_groups=top_groups)
    check(logits, top_k, "grouped_sigmoid", groups=groups, top_groups=top_groups, bias=bias, scale=2.5)


def test_the_sparse_mixer(device):
    logits = torch.tensor([[2, 1.99, 1.97, 0.5, 0, -1, 1, 1.5], [-2, -3, -4, -5, -1.5, -6, -7, -8]], device=device)
    ids, weights = gs.route(logits, 2, method="sparse_mixer")
    assert ids.tolist() == [[0, 1], [4, 0]]
    assert weights.flatten().tolist() == pytest.approx([0.337781, 0.505, 1, 1], abs=2e-6)
    check(logits_with_ties(40, 16, device), 2, "sparse_mixer", jitter_eps=0.1234)


@pytest.mark.parametrize("method", METHODS)
def test_special_values_give_distinct_experts_and_stay_in_their_row(device, method):
    options = {"method": method} | ({"groups": 4, "top_groups": 2} if method == "grouped_sigmoid" else {})
    logits = logits_with_ties(8, 40, device)
    clean = gs.route(logits, 6, **options)
    logits[0], logits[1], logits[2], logits[3, ::3] = math.nan, -math.inf, math.inf, -math.nan
    logits[4, ::2], logits[4, 1::2] = -0.0, 0.0
    ids, weights = gs.route(logits, 6, **options)
    assert all(len(set(row) & set(range(40))) == 6 for row in ids.tolist())
    assert ids[4].tolist() == list(range(6))
    assert_same_bits(ids[5:], clean[0][5:])
    assert_same_bits(weights[5:], clean[1][5:])


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    logits = logits_with_ties(37, 48, device, BF16)
    expected = gs.route(logits, 3)
    out = tuple(VIEWS[view](poison(tensor.clone())) for tensor in expected)
    assert gs.route(VIEWS[view](logits), 3, out=out)[1] is out[1]
    for actual, answer in zip(out, expected, strict=True):
        assert_same_bits(actual, answer)


@pytest.mark.parametrize(("tokens", "count"), [(20, 0), (20, 7), (20, -3), (20, 2**32 + 1), (5000, 4500)])
def test_padding_is_zero_or_untouched(device, tokens, count):
    logits, valid, used = logits_with_ties(tokens, 16, device), counts([count], device, torch.int64), max(count, 0)
    expected = gs.route(logits, 2)
    logits[used:] = math.nan
    out, guards = zip(*(guarded(each.shape, each.dtype, device) for each in expected), strict=True)
    gs.route(logits, 2, valid_tokens=valid, out=out)
    for fresh, given, answer, check_guards in zip(
        gs.route(logits, 2, valid_tokens=valid), out, expected, guards, strict=True
    ):
        assert_same_bits(fresh[:used], answer[:used])
        assert_same_bits(given[:used], answer[:used])
        assert not bits(fresh[used:]).any()
        assert untouched(given[used:])
        check_guards()


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(0, 8, 2), (0, 0, 0), (5, 0, 0), (5, 8, 0)])
def test_zero_sizes(device, tokens, experts, top_k):
    assert [each.shape for each in gs.route(torch.zeros(tokens, experts, device=device), top_k)] == [
        (tokens, top_k)
    ] * 2


GROUPED = {"method": "grouped_sigmoid"}
REFUSALS = {
    "logits-rank": ({"logits": lambda a: a["logits"][0]}, ValueError, "logits"),
    "logits-integer": ({"logits": lambda a: a["logits"].int()}, TypeError, "logits"),
    "logits-wide": ({"logits": lambda a: a["logits"].new_zeros(2, 1025)}, ValueError, "logits"),
    "top_k-large": ({"top_k": 33}, ValueError, "top_k"),
    "top_k-float": ({"top_k": 4.0}, TypeError, "top_k"),
    "top_k-beyond-groups": ({**GROUPED, "groups": 32, "top_groups": 1}, ValueError, "top_k"),
    "method": ({"method": "argmax"}, ValueError, "method"),
    "renormalize": ({"renormalize": 1}, TypeError, "renormalize"),
    "bias-unused": ({"bias": lambda a: a["logits"][0]}, ValueError, "bias"),
    "bias-shape": ({**GROUPED, "bias": lambda a: a["logits"][0, :3]}, ValueError, "bias"),
    "groups-unused": ({"groups": 2, "top_groups": 1}, ValueError, "groups"),
    "groups-alone": ({**GROUPED, "groups": 2}, ValueError, "top_groups"),
    "groups-uneven": ({**GROUPED, "groups": 3, "top_groups": 1}, ValueError, "groups"),
    "top_groups": ({**GROUPED, "groups": 2, "top_groups": 3}, ValueError, "top_groups"),
    "jitter_eps-unused": ({"jitter_eps": 0.01}, ValueError, "jitter_eps"),
    "jitter_eps-negative": ({"method": "sparse_mixer", "jitter_eps": -1.0}, ValueError, "jitter_eps"),
    "scale": ({"scale": math.nan}, ValueError, "scale"),
    "valid_tokens": ({"valid_tokens": 3}, TypeError, "valid_tokens"),
    "out-single": ({"out": lambda a: a["logits"]}, TypeError, "out"),
    "out-dtype": ({"out": lambda a: (a["logits"].new_zeros(6, 4),) * 2}, TypeError, "out"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    assert_refused(gs.route, {"logits": logits_with_ties(6, 64, device), "top_k": 4}, *REFUSALS[case])
