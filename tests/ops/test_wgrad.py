"""The contract of grouped_gemm_wgrad, whose groups split the summed dimension."""

import itertools
import random

import pytest
import torch
from support import (
    ACCURATE,
    BF16,
    E4M3,
    F16,
    F32,
    VIEWS,
    assert_close,
    assert_exact,
    assert_refused,
    counts,
    expected_wgrad,
    group_spans,
    guarded,
    integer_bias,
    integers,
    label,
    operand,
    poison,
    poison_freed_memory,
)

import gemmsmith as gs

INT32, INT64 = torch.int32, torch.int64


def problem(m, n, k, device, dtype=BF16):
    return {"dy": integers((m, n), dtype, device)[0], "x": integers((m, k), dtype, device)[0]}


def check(operands, grouping, pad=0, **options):
    """With NaN in the rows of no group: a fresh result, one in `out`, and one added to `out`."""
    expected, device = expected_wgrad(**operands, **grouping), operands["x"].device
    end = max((end for _, end in group_spans(len(operands["x"]), **grouping)), default=0)
    for tensor in operands.values():
        poison(tensor[end:])
    arguments = operands | grouping | options
    poison_freed_memory(device)
    assert_exact(gs.grouped_gemm_wgrad(**arguments), expected)

    out, check_guards = guarded(expected.shape, F32, device, pad)
    assert gs.grouped_gemm_wgrad(**arguments, out=out) is out
    assert_exact(out, expected)

    earlier = integer_bias(expected.shape, device)
    assert gs.grouped_gemm_wgrad(**arguments, out=out.copy_(earlier), accumulate=True) is out
    assert_exact(out, expected + earlier)
    check_guards()


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("out_dtype", [None, BF16, F16, F32], ids=label)
def test_accuracy_and_empty_experts(device, dtype, out_dtype):
    sizes = counts([162, 0, 2577, 446, 0, 83], device)
    dy, x = (operand((3268, width), dtype, device)[0] for width in (136, 264))
    dw = gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes, out_dtype=out_dtype)
    assert dw.dtype == (out_dtype or dtype)
    assert not dw[[1, 4]].any()
    assert_close(dw, expected_wgrad(dy, x, group_sizes=sizes), ACCURATE)


def test_long_positive_sums(device):
    dy, x = (operand((16384, width), BF16, device, positive=True)[0] for width in (72, 64))
    sizes = counts([16384], device)
    assert_close(gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes), expected_wgrad(dy, x, group_sizes=sizes), ACCURATE)


SIZES = {  # of 400 rows
    "empty-first": [0, 0, 129, 271],
    "empty-last": [255, 145, 0, 0],
    "single-rows": [1, 0, 1, 1, 7, 390],
    "all-empty": [0, 0, 0],
    "whole-tiles": [128, 256, 16],
    "too-few-rows": [8, 8],
    "too-many-rows": [150, 150, 150, 150],
}


@pytest.mark.parametrize("case", SIZES)
def test_sizes_and_ends(device, case):
    operands = problem(400, 136, 264, device)
    check(operands, {"group_sizes": counts(SIZES[case], device, INT64)})
    check(operands, {"group_ends": counts(list(itertools.accumulate(SIZES[case])), device)})


@pytest.mark.parametrize("name", ["group_sizes", "group_ends"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([-5, 9, -(2**31), 11], INT32),
        ([20, 5, 27, 0], INT32),
        ([3, 2**31 - 1, 2**31 - 1, 9], INT32),
        ([2, -(2**32) + 7, 2**32 + 5, 1], INT64),
        ([3, 2**63 - 1, 2**63 - 1, 9], INT64),
    ],
    ids=label,
)
def test_bad_counts_are_clamped(device, name, values, dtype):
    check(problem(100, 40, 64, device), {name: counts(values, device, dtype)})


@pytest.mark.parametrize("name", ["dy", "x"])
def test_nan_stays_in_its_group(device, name):
    """Zeroing the other operand's surplus rows would not do: zero times NaN is NaN."""
    arguments = problem(200, 72, 136, device) | {"group_sizes": counts([70, 3, 127], device)}
    expected = expected_wgrad(**arguments)
    poison(arguments[name][70:73])
    dw = gs.grouped_gemm_wgrad(**arguments)
    assert dw[1].isnan().all()
    assert_exact(dw[::2], expected[::2])


@pytest.mark.parametrize("groups", [1025, 65536])
def test_many_groups(device, groups):
    sizes = torch.randint(groups, (150,)).bincount(minlength=groups)
    sizes[0], sizes[-1] = 2, 140
    arguments = problem(300, 8, 8, device) | {"group_sizes": sizes.to(device)}
    assert_exact(gs.grouped_gemm_wgrad(**arguments), expected_wgrad(**arguments))


@pytest.mark.parametrize(
    "shape",
    [(0, 3, 16, 32), (9, 0, 16, 32), (9, 3, 0, 32), (9, 3, 16, 0), (0, 0, 0, 0), (9, 3, 1, 1), (200, 3, 15, 32),
     (200, 3, 72, 33)],
    ids=label,
)  # fmt: skip
def test_empty_and_odd_shapes(device, shape):
    m, groups, n, k = shape
    check(problem(m, n, k, device), {"group_sizes": counts([m // 2, 0, m // 3][:groups], device)})


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    plain = problem(208, 80, 160, device) | {"group_sizes": counts([3, 0, 200], device)}
    expected = expected_wgrad(**plain)
    for names in (["dy"], ["x"], plain):
        assert_exact(gs.grouped_gemm_wgrad(**plain | {name: VIEWS[view](plain[name]) for name in names}), expected)
    out = VIEWS[view](poison(expected.to(BF16)))
    gs.grouped_gemm_wgrad(**plain, out=out)
    assert_exact(out, expected)
    out = VIEWS[view](expected.to(F32))
    gs.grouped_gemm_wgrad(**plain, out=out, accumulate=True)
    assert_exact(out, 2 * expected)


def test_out_may_overlap_x(device):
    arguments = problem(1024, 512, 256, device) | {"group_sizes": counts([700, 324], device)}
    expected = expected_wgrad(**arguments)
    assert_exact(gs.grouped_gemm_wgrad(**arguments, out=arguments["x"].view(2, 512, 256)), expected)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(device, seed):
    random.seed(seed)
    for _ in range(6):
        sizes = [random.randint(0, random.choice([0, 5, 200])) for _ in range(random.randint(1, 8))]
        name, values = random.choice([("group_sizes", sizes), ("group_ends", list(itertools.accumulate(sizes)))])
        n, k = (random.choice([1, 8, 8]) * random.randint(1, 40) for _ in range(2))
        operands = problem(max(0, sum(sizes) + random.randint(-5, 5)), n, k, device, random.choice([BF16, F16]))
        grouping = {name: counts(values, device, random.choice([INT32, INT64]))}
        check(operands, grouping, pad=random.choice([0, 1, 8]), max_sms=random.choice([None, 1, 3]))


def empty(*shape, dtype=F32):
    return lambda arguments: arguments["x"].new_empty(shape, dtype=dtype)


REFUSALS = {  # of a problem with M = 6, G = 3, N = 40, K = 32
    "no-counts": ({"group_sizes": None}, ValueError, "group_sizes"),
    "both-counts": ({"group_ends": lambda a: a["group_sizes"]}, ValueError, "group_ends"),
    "sizes-float": ({"group_sizes": empty(3)}, TypeError, "group_sizes"),
    "sizes-rank": ({"group_sizes": empty(3, 1, dtype=INT32)}, ValueError, "group_sizes"),
    "sizes-device": ({"group_sizes": counts([1, 2, 3], "meta")}, ValueError, "group_sizes"),
    "too-many-groups": ({"group_sizes": empty(65537, dtype=INT32)}, ValueError, "65536"),
    "dy-none": ({"dy": None}, TypeError, "dy"),
    "dy-rank": ({"dy": empty(1, 6, 40, dtype=BF16)}, ValueError, "dy"),
    "fp8 beside 16 bits": ({"dy": empty(6, 40, dtype=E4M3)}, TypeError, "x"),
    "mixed-16-bit": ({"x": empty(6, 32, dtype=F16)}, TypeError, "dy|x"),
    "row-counts": ({"x": empty(7, 32, dtype=BF16)}, ValueError, "dy|x"),
    "out-shape": ({"out": empty(3, 32, 40)}, ValueError, "out"),
    "out-conflict": ({"out": empty(3, 40, 32), "out_dtype": BF16}, ValueError, "out_dtype"),
    "accumulate-no-out": ({"accumulate": True}, (TypeError, ValueError), "accumulate"),
    "accumulate-16-bit": ({"accumulate": True, "out": empty(3, 40, 32, dtype=BF16)}, (TypeError, ValueError), "out"),
    "instance": ({"instance": "no_such_kernel"}, ValueError, "instance"),
    "max_sms": ({"max_sms": 0}, ValueError, "max_sms"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    arguments = problem(6, 40, 32, device) | {"group_sizes": counts([1, 2, 3], device)}
    assert_refused(gs.grouped_gemm_wgrad, arguments, *REFUSALS[case])
