"""The contract of grouped_gemm, for stacked and padded rows."""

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
    INPUT_DTYPES,
    VIEWS,
    assert_close,
    assert_exact,
    assert_refused,
    bits,
    counts,
    expected_grouped,
    guarded,
    integer_bias,
    integers,
    label,
    operand,
    poison,
    poison_freed_memory,
    tolerance,
    untouched,
)

import gemmsmith as gs

INT32, INT64 = torch.int32, torch.int64


def problem(rows, groups, n, k, device, x_dtype=E4M3, w_dtype=E4M3):
    """Keyword arguments, less the counts, whose answer is exact in float32. `rows` is (M,) or (G, M)."""
    x, x_scale = integers((*rows, k), x_dtype, device)
    w, w_scale = integers((groups, n, k), w_dtype, device)
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, "bias": integer_bias((groups, n), device)}


def check(arguments, out_dtype=BF16, pad=0, **options):
    """With NaN in the rows of no group: they are zero in a fresh result, and untouched in `out`."""
    expected, used = expected_grouped(**arguments)
    x, x_scale = arguments["x"], arguments["x_scale"]
    bits(x).masked_fill_(~used[..., None], -1)
    if x_scale is not None and x_scale.shape == used.shape:
        x_scale.masked_fill_(~used, torch.nan)
    poison_freed_memory(x.device)
    assert_exact(gs.grouped_gemm(**arguments, out_dtype=out_dtype, **options), expected)
    out, check_guards = guarded(expected.shape, out_dtype, x.device, pad)
    assert gs.grouped_gemm(**arguments, out=out, **options) is out
    assert_exact(out[used], expected[used])
    assert untouched(out[~used])
    check_guards()


@pytest.mark.parametrize(("x_dtype", "w_dtype"), INPUT_DTYPES, ids=label)
@pytest.mark.parametrize("fast_accum", [True, False])
@pytest.mark.parametrize("sizes", [(1, 0, 2, 1), (162, 0, 277, 46)], ids=label)
def test_accuracy(device, x_dtype, w_dtype, fast_accum, sizes):
    (x, x_scale), (w, w_scale) = operand((sum(sizes), 528), x_dtype, device), operand((4, 264, 528), w_dtype, device)
    keywords = {"group_sizes": counts(sizes, device), "bias": 10 * torch.randn(4, 264, device=device)}
    y = gs.grouped_gemm(x, w, x_scale, w_scale, **keywords, fast_accum=fast_accum)
    assert y.dtype == (F16 if x_dtype == F16 else BF16)
    assert_close(y, expected_grouped(x, w, x_scale, w_scale, **keywords)[0], tolerance(x_dtype, fast_accum))


@pytest.mark.parametrize("sizes", [(1, 3), (130, 170)], ids=label)
def test_long_positive_sums_are_promoted(device, sizes):
    x, x_scale = operand((sum(sizes), 16384), E4M3, device, positive=True)
    w, w_scale = operand((2, 136, 16384), E4M3, device, positive=True)
    group_sizes = counts(sizes, device)
    y = gs.grouped_gemm(x, w, x_scale, w_scale, group_sizes=group_sizes, fast_accum=False)
    assert_close(y, expected_grouped(x, w, x_scale, w_scale, group_sizes=group_sizes)[0], ACCURATE)


SIZES = {  # of 400 rows
    "empty-first": [0, 0, 129, 271],
    "empty-last": [255, 145, 0, 0],
    "empty-between": [1, 0, 0, 7, 0, 392],
    "all-empty": [0, 0, 0],
    "one-group": [400],
    "whole-tiles": [128, 256, 16],
    "too-few-rows": [8, 8],
    "too-many-rows": [150, 150, 150, 150],
}


@pytest.mark.parametrize("case", SIZES)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
def test_sizes_and_ends(device, case, dtype):
    sizes = SIZES[case]
    arguments = problem((400,), len(sizes), 136, 144, device, dtype, dtype)
    check(arguments | {"group_sizes": counts(sizes, device, INT64)})
    check(arguments | {"group_ends": counts(list(itertools.accumulate(sizes)), device)})


BAD_COUNTS = {
    "negative": ([-5, 9, -(2**31), 11], INT32),
    "ends-as-sizes": ([8, 16, 24, 32], INT32),
    "falling": ([20, 5, 27, 0], INT32),
    "sum-overflows-int32": ([3, 2**31 - 1, 2**31 - 1, 9], INT32),
    "beyond-int32": ([2, -(2**32) + 7, 2**32 + 5, 1], INT64),
    "sum-overflows-int64": ([3, 2**63 - 1, 2**63 - 1, 9], INT64),
}


@pytest.mark.parametrize("case", BAD_COUNTS)
@pytest.mark.parametrize("m", [32, 600])
def test_bad_counts_are_clamped(device, case, m):
    values, dtype = BAD_COUNTS[case]
    for rows, name in [((m,), "group_sizes"), ((m,), "group_ends"), ((4, m), "group_sizes")]:
        check(problem(rows, 4, 40, 64, device) | {name: counts(values, device, dtype)})


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
@pytest.mark.parametrize("m", [3, 200])
def test_padded(device, dtype, m):
    arguments = problem((5, m), 5, 136, 144, device, dtype, dtype)
    check(arguments)  # with no counts it is a batched GEMM
    check(arguments | {"group_sizes": counts([0, m, 1, m // 2 + 1, 0], device)})


@pytest.mark.parametrize("groups", [33, 1025, 4096, 65536])
def test_many_groups(device, groups):
    sizes = torch.randint(groups, (150,)).bincount(minlength=groups)
    sizes[0], sizes[-1] = 2, 140
    arguments = problem((300,), groups, 8, 16, device)
    check(arguments | {"group_sizes": sizes.to(device)})
    ends = {"group_ends": sizes.cumsum(0).int().to(device)}
    assert_exact(gs.grouped_gemm(**arguments | ends), expected_grouped(**arguments | ends)[0])


def test_too_many_groups(device):
    x, w = (torch.zeros(shape, dtype=BF16, device=device) for shape in [(4, 8), (65537, 8, 8)])
    with pytest.raises(ValueError, match="65536"):
        gs.grouped_gemm(x, w, group_sizes=torch.zeros(65537, dtype=INT32, device=device))


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
@pytest.mark.parametrize(
    "shape",
    [(0, 3, 16, 32), (9, 0, 16, 32), (9, 3, 0, 32), (9, 3, 16, 0), (0, 0, 0, 0), (9, 3, 1, 1), (200, 3, 15, 32),
     (200, 3, 72, 33)],
    ids=label,
)  # fmt: skip
def test_empty_and_odd_shapes(device, dtype, shape):
    m, groups, n, k = shape
    sizes = {"group_sizes": counts([m // 2, 0, m // 3][:groups], device)}
    check(problem((m,), groups, n, k, device, dtype, dtype) | sizes)
    check(problem((groups, m), groups, n, k, device, dtype, dtype) | sizes)


@pytest.mark.parametrize("rows", [(7,), (300,), (3, 100)], ids=label)
def test_scale_and_bias_forms(device, rows):
    arguments = problem(rows, 3, 40, 64, device) | {"group_sizes": counts([2, 1, 290], device)}
    x_scale, w_scale, bias = (arguments[name] for name in ("x_scale", "w_scale", "bias"))
    for changes in (
        {"x_scale": None, "w_scale": None, "bias": None},
        {"x_scale": x_scale[..., None], "w_scale": w_scale[..., None]},
        {"x_scale": x_scale.new_full((1,), 2.0), "w_scale": w_scale.new_tensor([0.5, 1.0, 4.0])},
        {"w_scale": w_scale.new_tensor([0.5, 1.0, 4.0])},
        {"x_scale": x_scale.to(F16), "w_scale": w_scale.to(BF16), "bias": bias.to(BF16)},
        {"w_scale": w_scale[:1].expand(3, 40), "bias": bias[:1].expand(3, 40)},
    ):
        assert_exact(gs.grouped_gemm(**arguments | changes), expected_grouped(**arguments | changes)[0])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
@pytest.mark.parametrize("rows", [(8,), (272,), (3, 48)], ids=label)
def test_views(device, view, dtype, rows):
    plain = problem(rows, 3, 80, 160, device, dtype, dtype) | {"group_sizes": counts([3, 0, rows[-1] - 5], device)}
    expected, used = expected_grouped(**plain)
    for names in (["x"], ["w"], ["x_scale", "w_scale", "bias", "group_sizes"], plain):
        assert_exact(gs.grouped_gemm(**plain | {name: VIEWS[view](plain[name]) for name in names}), expected)
    out = VIEWS[view](poison(expected.to(BF16)))
    gs.grouped_gemm(**plain, out=out)
    assert_exact(out[used], expected[used])
    assert untouched(out[~used])


def test_weights_sliced_or_shared_between_groups(device):
    arguments = problem((150,), 3, 40, 64, device, BF16, BF16) | {"group_sizes": counts([50, 1, 99], device)}
    w = integers((6, 80, 64), BF16, device)[0]
    for view in (w[::2, :40], w[3:, 40:], w[:1, :40].expand(3, 40, 64), w[:3].view(80, 3, 64)[:40].transpose(0, 1)):
        check(arguments | {"w": view})


def test_input_gradient_is_zero_in_the_rows_of_no_group(device):
    dy, w = integers((32, 64), BF16, device)[0], integers((2, 64, 48), BF16, device)[0]
    check({"x": dy, "w": w.mT, "x_scale": None, "group_ends": counts([8, 16], device)})


@pytest.mark.parametrize("m", [8, 1024])
def test_out_may_be_x(device, m):
    arguments = problem((m,), 2, 512, 512, device, BF16, BF16) | {"group_sizes": counts([3, m - 5], device)}
    expected, used = expected_grouped(**arguments)
    expected = torch.where(used[:, None], expected, arguments["x"])
    assert_exact(gs.grouped_gemm(**arguments, out=arguments["x"]), expected)


@pytest.mark.parametrize("max_sms", [1, 3, 10_000])
def test_max_sms_keeps_the_result(device, max_sms):
    for sizes in ([1, 0, 2], [300, 0, 170]):
        arguments = problem((sum(sizes) + 2,), 3, 520, 128, device) | {"group_sizes": counts(sizes, device)}
        check(arguments, max_sms=max_sms)


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(device, seed):
    random.seed(seed)
    for _ in range(6):
        groups, largest = random.randint(1, 12), random.choice([2, 20, 200])
        sizes = [random.choice([0, random.randint(1, largest), random.randint(1, largest)]) for _ in range(groups)]
        stacked = (max(0, sum(sizes) + random.randint(-5, 5)),)
        rows, name, values = random.choice(
            [
                (stacked, "group_sizes", sizes),
                (stacked, "group_ends", list(itertools.accumulate(sizes))),
                ((groups, largest), "group_sizes", sizes),
            ]
        )
        n, k = (random.choice([1, 16, 16]) * random.randint(1, 20) for _ in range(2))
        arguments = problem(rows, groups, n, k, device, *random.choice(INPUT_DTYPES))
        arguments[name] = counts(values, device, random.choice([INT32, INT64]))
        arguments |= dict.fromkeys(random.sample(["x_scale", "w_scale", "bias"], random.randint(0, 2)))
        check(arguments, random.choice([BF16, F16, F32]), random.choice([0, 1, 8]), fast_accum=random.random() < 0.5)


def empty(*shape, dtype=F32):
    return lambda arguments: arguments["x"].new_empty(shape, dtype=dtype)


PADDED = {"x": empty(3, 6, 32, dtype=E4M3), "x_scale": None}
REFUSALS = {  # of a stacked problem with M = 6, G = 3, N = 40, K = 32
    "no-counts": ({"group_sizes": None}, ValueError, "group_sizes"),
    "both-counts": ({"group_ends": lambda a: a["group_sizes"]}, ValueError, "group_ends"),
    "sizes-list": ({"group_sizes": [1, 2, 3]}, TypeError, "group_sizes"),
    "sizes-float": ({"group_sizes": empty(3)}, TypeError, "group_sizes"),
    "sizes-length": ({"group_sizes": empty(4, dtype=INT32)}, ValueError, "group_sizes"),
    "sizes-device": ({"group_sizes": counts([1, 2, 3], "meta")}, ValueError, "group_sizes"),
    "ends-int16": ({"group_sizes": None, "group_ends": empty(3, dtype=torch.int16)}, TypeError, "group_ends"),
    "ends-length": ({"group_sizes": None, "group_ends": empty(4, dtype=INT32)}, ValueError, "group_ends"),
    "padded-ends": (PADDED | {"group_sizes": None, "group_ends": empty(3, dtype=INT32)}, ValueError, "group_ends"),
    "padded-groups": (PADDED | {"x": empty(2, 6, 32, dtype=E4M3)}, ValueError, "x"),
    "x-rank": (PADDED | {"x": empty(32, dtype=E4M3)}, ValueError, "x"),
    "mixed-widths": ({"x": empty(6, 32, dtype=BF16)}, TypeError, "x|w"),
    "w-rank": ({"w": empty(40, 32, dtype=E4M3)}, ValueError, "w"),
    "w-depth": ({"w": empty(3, 40, 16, dtype=E4M3)}, ValueError, "w"),
    "x_scale-length": ({"x_scale": empty(3)}, ValueError, "x_scale"),
    "w_scale-no-groups": ({"w_scale": empty(40)}, ValueError, "w_scale"),
    "bias-no-groups": ({"bias": empty(40)}, ValueError, "bias"),
    "out-shape": ({"out": empty(3, 6, 40)}, ValueError, "out"),
    "out-conflict": ({"out": empty(6, 40), "out_dtype": BF16}, ValueError, "out_dtype"),
    "instance": ({"instance": "no_such_kernel"}, ValueError, "instance"),
    "max_sms": ({"max_sms": 0}, ValueError, "max_sms"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    arguments = problem((6,), 3, 40, 32, device) | {"group_sizes": counts([1, 2, 3], device)}
    assert_refused(gs.grouped_gemm, arguments, *REFUSALS[case])
