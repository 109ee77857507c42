"""route_tokens routes the logits of its product, in one launch and in two."""

import math
from unittest import mock

import pytest
import torch
from moe_support import expected_row
from support import (
    BF16,
    F16,
    F32,
    VIEWS,
    assert_refused,
    assert_same_bits,
    bits,
    capture,
    counts,
    expected_gemm,
    guarded,
    integers,
    label,
    poison,
    untouched,
)

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._core import plan
from gemmsmith._core.manifest import shipped
from gemmsmith._ops.moe import route_tokens

METHODS = {
    "softmax": {},
    "topk_softmax": {"scale": 2.5},
    "sigmoid": {},
    "grouped_sigmoid": {},
    "sparse_mixer": {"jitter_eps": 0.01234},  # which no pair of exact logits lies on
}
ROUTERS = [each for each in shipped().instances.values() if each.family == "router"]


@pytest.fixture(params=["cpu", *(pytest.param(form, marks=pytest.mark.gpu) for form in ("one", "two"))])
def device(request):
    """On a GPU, each form wherever it can run."""
    forced = mock.patch.object(route_tokens, "one_launch_pays", lambda *_: request.param == "one")
    with forced, mock.patch.object(plan, "_plans", {}):
        yield "cpu" if request.param == "cpu" else "cuda"


def exact_operands(tokens, hidden, experts, device, dtype=BF16):
    """Their logits are near 1, often tied, and exact in float32 in any order."""
    x, w = (integers((rows, hidden), dtype, device)[0] for rows in (tokens, experts))
    return x, w / 2 ** math.ceil(math.log2(4 * hidden + 1) / 2)


def check(x, w, top_k, method="softmax", logit_bias=None, logits_dtype=None, **options):
    ids, weights = moe.route_tokens(
        x, w, top_k, method=method, logit_bias=logit_bias, logits_dtype=logits_dtype, **options
    )
    logits = expected_gemm(x, w, bias=logit_bias).to(logits_dtype or x.dtype)
    answers = [expected_row(row, top_k, method, **options) for row in logits.tolist()]
    assert (ids.dtype, weights.dtype) == (torch.int32, F32)
    assert ids.tolist() == [answer[0] for answer in answers]
    torch.testing.assert_close(weights.cpu(), torch.tensor([answer[1] for answer in answers]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_and_type_of_logits(device, method):
    x, w = exact_operands(11, 1160, 40, device)
    logit_bias = torch.randint(-2000, 2000, (40,)).div(4096).to(device)  # more bits than either 16-bit type keeps
    for dtype in (None, F16, F32):
        check(x, w, 6, method, logit_bias, dtype, **METHODS[method])
    check(x.half(), w.half(), 3, method, logit_bias.half(), renormalize=False, **METHODS[method])


@pytest.mark.parametrize(
    "sizes",
    [(1, 8, 1), (3, 0, 5), (2, 13, 7), (9, 2880, 32), (17, 4096, 8), (70, 264, 130), (3, 512, 300), (2, 72, 1024)],
    ids=label,
)
def test_sizes(device, sizes):
    check(*exact_operands(*sizes, device), min(sizes[2], 4))


@pytest.mark.parametrize("device", [pytest.param("one", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("instance", ROUTERS, ids=str)
def test_every_instance(device, instance):
    """The smallest instance that holds the experts is the one that runs."""
    dtype = {"bf16": BF16, "f16": F16}[instance.dtype]
    for tokens, hidden, experts in (
        (1, 2048, instance.experts),
        (13, 5128, instance.experts - 3),
        (41, 136, instance.experts - 15),
    ):
        x, w = exact_operands(tokens, hidden, experts, device, dtype)
        check(x, w, 7)
        check(x, w, 2, "sigmoid", torch.randint(-64, 64, (experts,)).div(64).cuda(), F32)
    grouping = {"groups": 8, "top_groups": 3, "bias": torch.randn(instance.experts).div(4).cuda()}
    check(*exact_operands(8, 1024, instance.experts, device, dtype), 4, "grouped_sigmoid", **grouping)


def test_random_values_against_float64(device):
    x, w = torch.randn(20, 2048).to(device, BF16), torch.randn(64, 2048).div(45).to(device, BF16)
    ids, weights = moe.route_tokens(x, w, 32, method="sigmoid", logits_dtype=F32)
    answer = expected_gemm(x, w).sigmoid()
    torch.testing.assert_close(weights.double(), answer.gather(1, ids.long()), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights.double(), answer.topk(32).values, rtol=1e-4, atol=0)
    assert_same_bits(moe.route_tokens(x, w, 32, method="sigmoid", logits_dtype=F32)[1], weights)


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    (x, w), logit_bias = exact_operands(19, 136, 48, device), torch.randint(-8, 8, (48,)).div(8).to(device)
    expected, place = moe.route_tokens(x, w, 3, logit_bias=logit_bias), VIEWS[view]
    out = tuple(place(poison(tensor.clone())) for tensor in expected)
    assert moe.route_tokens(place(x), place(w), 3, logit_bias=place(logit_bias), out=out)[1] is out[1]
    for actual, answer in zip(out, expected, strict=True):
        assert_same_bits(actual, answer)


@pytest.mark.parametrize("count", [-3, 0, 11, 2**32 + 1])
def test_padding_is_zero_or_untouched(device, count):
    (x, w), valid, used = exact_operands(20, 64, 16, device), counts([count], device, torch.int64), max(count, 0)
    expected = moe.route_tokens(x, w, 2)
    x[used:] = math.nan
    out, guards = zip(*(guarded(each.shape, each.dtype, device) for each in expected), strict=True)
    moe.route_tokens(x, w, 2, valid_tokens=valid, out=out)
    results = moe.route_tokens(x, w, 2, valid_tokens=valid)
    for fresh, given, answer, check_guards in zip(results, out, expected, guards, strict=True):
        assert_same_bits(fresh[:used], answer[:used])
        assert_same_bits(given[:used], answer[:used])
        assert not bits(fresh[used:]).any()
        assert untouched(given[used:])
        check_guards()


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(0, 8, 2), (5, 0, 0), (5, 8, 0)])
def test_zero_sizes(device, tokens, experts, top_k):
    results = moe.route_tokens(*exact_operands(tokens, 16, experts, device), top_k)
    assert [each.shape for each in results] == [(tokens, top_k)] * 2


@pytest.mark.gpu
def test_a_graph_follows_new_values_and_counts():
    (x, w), valid = exact_operands(12, 512, 64, "cuda"), counts([12], "cuda")
    graph, results = capture(lambda: moe.route_tokens(x, w, 4, valid_tokens=valid))
    for count in (5, 9):
        for old, new in zip((x, w, valid), (*exact_operands(12, 512, 64, "cuda"), count), strict=True):
            old[:] = new
        graph.replay()
        for actual, expected in zip(results, moe.route_tokens(x, w, 4, valid_tokens=valid), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_invariance(place, unconfigured):
    gs.configure(batch_invariant=True)
    x, w = torch.randn(300, 1024).to(place, BF16), torch.randn(32, 1024).div(32).to(place, BF16)
    _, weights = moe.route_tokens(x, w, 4, logits_dtype=F32)
    for tokens in (1, 9):
        assert_same_bits(moe.route_tokens(x[:tokens], w, 4, logits_dtype=F32)[1], weights[:tokens])


def gradients(route, leaves, upstream):
    leaves = [each.detach().requires_grad_() for each in leaves]
    return torch.autograd.grad(route(*leaves), leaves, upstream)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_against_float64(device, compiled, transposed):
    (x, w), valid = exact_operands(12, 64, 24, device), counts([10], device)
    x[10:], upstream = math.nan, torch.randn(12, 3, device=device)
    leaves = (x, w.T.contiguous().T if transposed else w, torch.randint(-8, 8, (24,)).div(8).to(device))
    ids, _ = moe.route_tokens(x, w, 3, logit_bias=leaves[2], valid_tokens=valid)

    def ours(x, w, b):
        return moe.route_tokens(x, w, 3, logit_bias=b, renormalize=False, valid_tokens=valid)[1]

    def exact(x, w, b):
        return (x[:10] @ w.T + b).softmax(-1).gather(1, ids[:10].long())

    found = gradients(torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours, leaves, upstream)
    answers = gradients(exact, [each.double() for each in leaves], upstream[:10].double())
    for actual, answer in zip(found, answers, strict=True):
        assert (actual - answer).norm() < 0.006 * answer.norm()


REFUSALS = {
    "x-float32": ({"x": lambda a: a["x"].float()}, TypeError, "x"),
    "weight-type": ({"router_weight": lambda a: a["router_weight"].half()}, TypeError, "router_weight"),
    "weight-width": ({"router_weight": lambda a: a["router_weight"][:, :8]}, ValueError, "router_weight"),
    "experts": ({"router_weight": lambda a: a["x"].new_zeros(1025, 16)}, ValueError, "router_weight"),
    "logit_bias": ({"logit_bias": lambda a: a["x"][0]}, ValueError, "logit_bias"),
    "logits_dtype": ({"logits_dtype": torch.int32}, TypeError, "logits_dtype"),
    "top_k": ({"top_k": 9}, ValueError, "top_k"),
    "bias-unused": ({"bias": lambda a: a["x"][0, :8]}, ValueError, "bias"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    x, w = exact_operands(6, 16, 8, device)
    assert_refused(moe.route_tokens, {"x": x, "router_weight": w, "top_k": 2}, *REFUSALS[case])
