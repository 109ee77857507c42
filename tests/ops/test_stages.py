"""gather, activate, combine and scatter_add against float64, between guard bands."""

import math
import random

import pytest
import torch
from moe_support import (
    ACTIVATIONS,
    CLAMPED,
    FORMULAS,
    FP8_ERROR,
    expected_activation,
    expected_layer,
    expert_weights,
    options_for,
    routed_tokens,
)
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    VIEWS,
    assert_exact,
    assert_refused,
    assert_same_bits,
    bits,
    counts,
    dequantize,
    expected_blocks,
    expected_quantized,
    guarded,
    integers,
    label,
    poison,
    relative_error,
    untouched,
)
from target import INSTANCES, TARGET

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._core import plan
from gemmsmith._core.device import Device
from gemmsmith._core.vocabulary import Activation
from gemmsmith._families import rows as row_kernels
from gemmsmith._families import rows_lean
from gemmsmith._families.combine import Combine


def normal(shape, dtype, device, std=1.0):
    return (torch.randn(shape) * std).to(dtype).to(device)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def both_ways(stage, *arguments, **options):
    """The stage's result, once it has written the same bits to guarded outputs."""
    fresh = as_tuple(stage(*arguments, **options))
    outs, guards = zip(
        *(guarded(each.shape, each.dtype, each.device, pad=8 * (each.dim() - 1)) for each in fresh), strict=True
    )
    given = as_tuple(stage(*arguments, **options, out=outs if len(outs) > 1 else outs[0]))
    for returned, out, answer, check_guards in zip(given, outs, fresh, guards, strict=True):
        assert returned is out
        assert_same_bits(out, answer)
        check_guards()
    return fresh if len(fresh) > 1 else fresh[0]


def weighted_rows(y, index, weights):
    """In float64, and zero where the index is out of range."""
    exists = (index >= 0) & (index < len(y))
    padded = torch.cat([y, y.new_zeros(1, y.shape[1])]).double()
    return padded[index.where(exists, len(y))] * (1 if weights is None else weights.where(exists, 0)[..., None])


def indices(shape, rows, device, dtype=torch.int32):
    """Some lie just out of range, and their weights are NaN. The other weights are small and whole."""
    index = torch.randint(-1, rows + 1, shape, dtype=dtype)
    weights = torch.randint(-3, 4, shape).float().where((index >= 0) & (index < rows), math.nan)
    return index.to(device), weights.to(device)


def check_gather(device, count, width, dtype, out_dtype):
    x, (index, scale) = normal((11, width), dtype, device), indices((count,), 11, device)
    for factor in (None, scale * 0.37):
        answer = weighted_rows(x, index, factor).float()
        if out_dtype in (E4M3, torch.int8):
            limit = None if factor is None else 2.0
            q, q_scale = both_ways(moe.gather, x, index, factor, out_dtype=out_dtype, scale_ub=limit)
            expected, expected_scale = expected_quantized(answer, out_dtype, limit or math.inf)
            assert_exact(q.float(), expected.float())
            assert_exact(q_scale, expected_scale)
        else:
            result = both_ways(moe.gather, x, index, factor, out_dtype=out_dtype)
            assert result.dtype == (out_dtype or dtype)
            assert_exact(result, answer)


def check_activate(device, count, width, dtype, out_dtype, gated=True, std=4, biting=False, **options):
    gate, up = normal((count, 2 * width), dtype, device, std).split([width, width], 1)
    up = up if gated else None
    result, answer = (
        both_ways(moe.activate, gate, up, out_dtype=out_dtype, **options),
        expected_activation(gate, up, biting=biting, **options),
    )
    floor = 2e-5  # of float32's own error, where gelu cancels
    if out_dtype == E4M3:
        torch.testing.assert_close(result[1], expected_quantized(answer)[1], rtol=1e-5, atol=floor / 448)
        result, floor = dequantize(*result), floor + result[1][:, None] / 1024
    if out_dtype == torch.int8:
        torch.testing.assert_close(result[1], expected_quantized(answer, out_dtype)[1], rtol=1e-5, atol=floor / 127)
        result, floor = dequantize(*result), floor + result[1][:, None] / 2
    rounding = 1e-5 + (0 if out_dtype == torch.int8 else torch.finfo(out_dtype or dtype).eps / 2)
    assert result.shape == answer.shape
    assert ((result - answer).abs() <= rounding * answer.abs() + floor).all()


def check_combine(device, tokens, top_k, width, dtype, out_dtype=None, weight_dtype=F32):
    y, (positions, weights) = integers((23, width), dtype, device)[0], indices((tokens, top_k), 23, device)
    for factors in (None, weights.to(weight_dtype)):
        result = both_ways(moe.combine, y, positions, factors, out_dtype=out_dtype)
        assert result.dtype == (out_dtype or dtype)
        assert_exact(result, weighted_rows(y, positions, factors).sum(1))


def check_scatter_add(device, count, targets, width, dtype, out_dtype, valid=None):
    y, (index, scale) = integers((count, width), dtype, device)[0], indices((count,), targets, device, torch.int64)
    used = (index >= 0) & (index < targets) & (torch.arange(count, device=device) < (count if valid is None else valid))
    y[~used] = math.nan
    for factor in (None, scale):
        out, check_guards = guarded((targets, width), out_dtype, device, pad=8)
        answer = out.copy_(integers((targets, width), dtype, device)[0]).double()
        answer.index_add_(0, index[used], y[used].double() * (1 if factor is None else factor[used, None]))
        valid_rows = None if valid is None else counts([valid], device)
        assert moe.scatter_add(y, index, factor, out=out, valid_rows=valid_rows) is out
        assert_exact(out, answer)
        check_guards()


SHAPES = [(9, 1), (40, 768), (5, 2880), (7, 1003), (2, 40_000), (0, 64), (5, 0)]
TYPES = [(BF16, None), (F16, None), (F32, None), (BF16, F32), (F32, F16), (BF16, E4M3), (F16, E4M3), (F32, E4M3)]


@pytest.mark.parametrize(("dtype", "out_dtype"), TYPES, ids=label)
@pytest.mark.parametrize("check", [check_gather, check_activate])
def test_rows_of_any_shape_and_type(device, check, dtype, out_dtype):
    for shape in SHAPES:
        check(device, *shape, dtype, out_dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    for gated in (False, True):
        for width, out_dtype in ((264, F32), (101, F32), (264, E4M3)):
            check_activate(device, 6, width, BF16, out_dtype, gated, activation=activation)


@pytest.mark.parametrize("constants", [{}, {"alpha": 0.9, "limit": 2.5}], ids=["default", "own"])
@pytest.mark.parametrize("activation", CLAMPED)
def test_the_clamps_act(device, activation, constants):
    options, std = options_for(activation, **constants), 4 if constants else 8
    for gated in (False, True):
        for width, out_dtype in ((264, F32), (101, F32), (264, E4M3)):
            check_activate(device, 6, width, BF16, out_dtype, gated, std, biting=True, **options)


def test_every_activation_has_a_reference_formula():
    assert not set(ACTIVATIONS) - set(FORMULAS), "add it to FORMULAS in moe_support.py"


@pytest.mark.parametrize("top_k", [0, 1, 2, 3, 8, 11, 70])
def test_combine(device, top_k):
    check_combine(device, 9, top_k, 2880, BF16)
    check_combine(device, 9, top_k, 1032, F16, F32, BF16)
    check_combine(device, 9, top_k, 301, F16, BF16, F16)
    for tokens, width in ((0, 8), (3, 0)):
        check_combine(device, tokens, top_k, width, BF16)


@pytest.mark.parametrize(
    "sizes", [(30, 40, 1032), (300, 3, 264), (50, 7, 301), (9000, 2100, 8), (0, 4, 8), (4, 0, 8), (4, 4, 0)], ids=label
)
def test_scatter_add(device, sizes):
    check_scatter_add(device, *sizes, BF16, BF16)
    check_scatter_add(device, *sizes, F16, F32, valid=sizes[0] // 3)
    check_scatter_add(device, *sizes, F32, F32, valid=sizes[0] // 2)


def test_rows_of_32_bits_keep_every_bit(device):
    index, y = torch.arange(6, device=device) % 3, torch.randn(6, 24, device=device)
    assert_exact(moe.scatter_add(y, index, out=y.new_zeros(3, 24)), y[:3].double() + y[3:].double())
    # As floats these would be subnormal, NaN and anything between. Their sums wrap round as torch's do.
    y = torch.randint(-(2**31), 2**31, (6, 24), dtype=torch.int32, device=device)
    y[:, :2] = counts([1, -1], device)
    assert torch.equal(moe.scatter_add(y, index, out=y[:3].clone()), y[:3] * 2 + y[3:])


def test_sums_are_in_float32_and_in_order(device):
    y = torch.tensor([2.0**30, 1, -(2.0**30), 256, 1, -256], dtype=BF16, device=device)[:, None].repeat(1, 8)
    assert moe.combine(y, counts([[0, 1, 2], [0, 2, 1], [3, 4, 5]], device))[:, 0].tolist() == [0, 1, 1]
    out = moe.scatter_add(y, counts([1, 1, 1, 0, 0, 0], device), out=y.new_zeros(2, 8))
    assert out[:, 0].tolist() == [1, 0]


def test_indices_beyond_32_bits_and_sources_without_rows(device):
    x, index = (
        torch.ones(4, 8, dtype=BF16, device=device),
        counts([2**32 + 1, -(2**32), 2**62, -(2**63)], device, torch.int64),
    )
    for source, places in ((x, index), (x[:0], torch.zeros_like(index))):
        assert not moe.gather(source, places).any()
        assert not moe.combine(source, places[None]).any()
    assert not moe.scatter_add(x, index, out=torch.zeros_like(x)).any()


def stage_call(name, count, width, device):
    """A stage, its tensors, its options and the name of its count."""
    x, out_dtype = normal((count, width), BF16, device), E4M3 if name.endswith("fp8") else None
    if name.startswith("gather"):
        return moe.gather, [x, *indices((count,), count, device)], {"out_dtype": out_dtype}, "valid_rows"
    if name.startswith("activate"):
        return moe.activate, [x, x.flip(0)], {"out_dtype": out_dtype}, "valid_rows"
    return moe.combine, [x, *indices((count, 2), count, device)], {}, "valid_tokens"


STAGES = ["gather", "gather-fp8", "activate", "activate-fp8", "combine"]


@pytest.mark.parametrize("name", STAGES)
def test_views(device, name):
    stage, tensors, options, _ = stage_call(name, 13, 72, device)
    expected = as_tuple(stage(*tensors, **options))
    for view in VIEWS.values():
        outs = tuple(view(poison(each.clone())) for each in expected)
        stage(*map(view, tensors), out=outs if len(outs) > 1 else outs[0])
        for out, answer in zip(outs, expected, strict=True):
            assert_same_bits(out, answer)


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize(
    ("count", "width", "valid"), [(20, 520, 7), (20, 33, 0), (20, 8, -2), (20, 8, 99), (20_000, 8, 19_000)]
)
def test_padding_is_zero_or_untouched(device, name, count, width, valid):
    stage, tensors, options, keyword = stage_call(name, count, width, device)
    expected, used = as_tuple(stage(*tensors, **options)), max(valid, 0)
    tensors[-1][used:] = math.nan
    options[keyword] = counts([valid], device)
    outs = tuple(poison(each.clone()) for each in expected)
    stage(*tensors, **options, out=outs if len(outs) > 1 else outs[0])
    for fresh, out, answer in zip(as_tuple(stage(*tensors, **options)), outs, expected, strict=True):
        assert_same_bits(fresh[:used], answer[:used])
        assert_same_bits(out[:used], answer[:used])
        assert not bits(fresh[used:]).any()
        assert untouched(out[used:])


def test_the_stages_make_a_layer(device):
    w, (x, ids, weights) = expert_weights(6, 128, 64, device, fp8=True), routed_tokens(50, 128, 8, 2, device)
    pairs = moe.sort_pairs(ids, 6)
    q, scale = moe.gather(x, pairs.tokens, out_dtype=E4M3, valid_rows=pairs.total)
    first = gs.grouped_gemm(q, w["gate_up"], scale, w["gate_up_scale"], group_sizes=pairs.sizes)
    q, scale = moe.activate(*first.chunk(2, 1), out_dtype=E4M3, valid_rows=pairs.total)
    y = gs.grouped_gemm(q, w["down"], scale, w["down_scale"], group_sizes=pairs.sizes)
    assert relative_error(moe.combine(y, pairs.positions, weights), expected_layer(x, ids, weights, **w)) < FP8_ERROR


ROW_STAGES = [
    each
    for each in INSTANCES
    if isinstance(each, row_kernels.Rows) and each.source in ("gather", "activate") and not each.lean
]
SUMS = [each for each in INSTANCES if isinstance(each, Combine)]


@pytest.mark.gpu
@pytest.mark.parametrize("instance", [each for each in ROW_STAGES if each.blockwise], ids=lambda each: each.name)
def test_every_blockwise_instance(instance):
    """Only the layer reaches these, so they are planned here."""

    def planner(request, x, index, q, scale):
        builder = plan.Builder(request, TARGET)
        if instance.source == "gather":
            builder.launches.append(row_kernels.gather(TARGET, x, index, q, scale))
        else:
            builder.launches.append(row_kernels.activate(TARGET, x, x, q, scale, activation=Activation("relu")))
        assert builder.launches[0].instance.name == instance.name
        return builder.finish(q, scale)

    for count, width in ((301, 136), (3, 8 * instance.threads + 1040)):
        x = torch.randn(count, width + 3 * (not instance.aligned), device="cuda").to(BF16)
        index = torch.randperm(count, device="cuda")
        expected = expected_blocks(x[index] if instance.source == "gather" else x.float().relu() * x, 1)
        outs, checks = zip(*(guarded(each.shape, each.dtype, "cuda", pad=8) for each in expected), strict=True)
        plan.call(planner, (x, index, *outs), ())
        for actual, wanted, check_guards in zip(outs, expected, checks, strict=True):
            assert torch.equal(actual.float(), wanted.float())
            check_guards()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "instance", [each for each in ROW_STAGES if not each.blockwise] + SUMS, ids=lambda each: each.name
)
def test_every_instance(instance, monkeypatch):
    def alone_in_its_family(gpu, family, suits, purpose, built=Device.built):
        return built(
            gpu,
            family,
            lambda each: suits(each) and (each.name == instance.name or each.family != instance.family),
            purpose,
        )

    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(Device, "built", alone_in_its_family)
    monkeypatch.setattr(rows_lean, "is_usual", lambda *_: False)
    odd = 0 if instance.aligned else 3
    for dtype, count, width in ((BF16, 301, 136 + odd), (F16, 3, 8 * instance.packs * instance.threads + 1040 + odd)):
        if instance.family == "rows":
            check = check_gather if instance.source == "gather" else check_activate
            for out_dtype in {"e4m3": [E4M3], "i8": [torch.int8]}.get(instance.out_dtype, [None, F32]):
                check("cuda", count, width, dtype, out_dtype)
        elif instance.scatter:
            check_scatter_add("cuda", 40 * count, count, width, dtype, F32 if dtype == F16 else dtype)
        else:
            check_combine("cuda", count, 35, width, dtype, F32 if dtype == F16 else dtype)


@pytest.mark.parametrize("seed", range(12))
def test_an_unordered_scatter_adds_each_row_once(device, seed):
    """Small whole numbers have one sum in every order. Odd widths and float32 results have no atomic kernel."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, width = round(2 ** draw.uniform(0, 9)), draw.choice([8, 8, 8, 1]) * round(2 ** draw.uniform(0, 11))
    targets, dtype, valid = 1 + count // 3, draw.choice([BF16, F16]), draw.choice([None, draw.randint(0, count)])
    y = torch.randint(-3, 4, (count, width)).to(device, dtype)
    index, scale = indices((count,), targets, device, draw.choice([torch.int32, torch.int64]))
    out, check_guards = guarded((targets, width), draw.choice([dtype, dtype, F32]), device, pad=8)
    arguments, valid_rows = (y, index, draw.choice([None, scale])), None if valid is None else counts([valid], device)
    expected = moe.scatter_add(*arguments, out=torch.ones(out.shape, device=device), valid_rows=valid_rows)
    assert moe.scatter_add(*arguments, out=out.fill_(1), valid_rows=valid_rows, deterministic=False) is out
    assert_exact(out, expected.double())
    check_guards()


def test_torchs_deterministic_mode_keeps_a_scatters_order(device):
    y, index = normal((500, 64), BF16, device), torch.zeros(500, dtype=torch.int32, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        found = moe.scatter_add(y, index, out=y.new_zeros(1, 64), deterministic=False)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(found, moe.scatter_add(y, index, out=y.new_zeros(1, 64)))


def test_the_batch_invariant_mode_keeps_a_scatters_order(device):
    y, index = normal((500, 64), BF16, device), torch.zeros(500, dtype=torch.int32, device=device)
    with gs.configure(batch_invariant=True):
        found = moe.scatter_add(y, index, out=y.new_zeros(1, 64), deterministic=False)
    assert_same_bits(found, moe.scatter_add(y, index, out=y.new_zeros(1, 64)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_the_usual_calls_get_the_bits_of_the_general_kernels(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, width = round(2 ** draw.uniform(0, 13)), 8 * round(2 ** draw.uniform(0, 11))
    x = torch.randn(count, 2 * width, device="cuda").mul(3).exp().mul(torch.randn(2 * width, device="cuda"))
    gate, up = x.to(draw.choice([BF16, F16])).chunk(2, 1)
    index, scale = indices((count,), count, "cuda")

    def results():
        monkeypatch.setattr(plan, "_plans", {})
        for out_dtype in (None, E4M3):
            yield from as_tuple(moe.gather(gate, index, scale * 0.37 + 0.01, out_dtype=out_dtype))
            yield from as_tuple(moe.activate(gate, up, out_dtype=out_dtype))

    found = list(results())
    monkeypatch.setattr(rows_lean, "is_usual", lambda *_: False)
    for actual, expected in zip(found, results(), strict=True):
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("check", [check_gather, check_activate])
def test_int8_results(device, check):
    check(device, 37, 139, BF16, torch.int8)


REFUSALS = {
    "gather": [
        ({"x": lambda a: a["x"].to(E4M3)}, TypeError, "x"),
        ({"index": None}, TypeError, "index"),
        ({"index": lambda a: a["index"][None]}, ValueError, "index"),
        ({"scale": lambda a: a["x"][0]}, ValueError, "scale"),
        ({"scale_ub": 1.0}, ValueError, "scale_ub"),
        ({"min_amax": 0.0}, ValueError, "min_amax"),
        ({"min_amax": -1.0, "out_dtype": E4M3}, ValueError, "min_amax"),
        ({"out_dtype": torch.uint8}, TypeError, "out_dtype"),
        ({"out": lambda a: a["x"].to(E4M3)}, TypeError, "out"),
        ({"out": lambda a: a["x"].clone(), "out_dtype": E4M3}, ValueError, "out_dtype"),
        ({"valid_rows": lambda a: a["index"]}, ValueError, "valid_rows"),
    ],
    "activate": [
        ({"up": lambda a: a["gate"].float()}, TypeError, "up"),
        ({"up": lambda a: a["gate"][:1]}, ValueError, "up"),
        ({"activation": "tanh"}, ValueError, "activation"),
        ({"alpha": 1.0}, ValueError, "alpha"),
        ({"activation": "swiglu_clamped", "limit": 0}, ValueError, "limit"),
    ],
    "combine": [
        ({"y": lambda a: a["y"].float()}, TypeError, "y"),
        ({"positions": lambda a: a["positions"][0]}, ValueError, "positions"),
        ({"weights": lambda a: a["y"]}, ValueError, "weights"),
        ({"out": lambda a: a["y"][:1].expand(4, 8)}, ValueError, "out"),
    ],
    "scatter_add": [
        ({"index": lambda a: a["index"][:1]}, ValueError, "index"),
        ({"out": None}, TypeError, "out"),
        ({"y": lambda a: a["y"].int()}, TypeError, "out"),
        ({"out": lambda a: a["out"].int()}, TypeError, "out"),
        ({"y": lambda a: a["y"].int(), "scale": lambda a: a["y"][:, 0]}, ValueError, "scale"),
        ({"out": lambda a: a["out"][:, :1]}, ValueError, "out"),
    ],
}


@pytest.mark.parametrize("name", REFUSALS)
def test_wrong_arguments(device, name):
    x, index = normal((4, 8), BF16, device), counts([3, 0, 1, 1], device)
    arguments = {
        "gather": {"x": x, "index": index},
        "activate": {"gate": x},
        "combine": {"y": x, "positions": index[:, None]},
        "scatter_add": {"y": x, "index": index, "out": x.clone()},
    }
    for case in REFUSALS[name]:
        assert_refused(getattr(moe, name), arguments[name], *case)
