"""The batch-invariant mode."""

import random
import threading
from functools import partial

import pytest
import torch
from instance_support import serves_an_operator
from moe_support import ACTIVATIONS, expert_weights, options_for, routed_tokens
from support import BF16, E4M3, F32, assert_same_bits, bits, operand, poison
from target import INSTANCES, SERVED, TARGET
from tune_support import WEIGHTS, decisions, shape, work_of

import gemmsmith as gs
from gemmsmith._core import plan, settings
from gemmsmith._core.device import profile
from gemmsmith._core.profiles import PROFILES
from gemmsmith._core.query import Query
from gemmsmith._core.vocabulary import BYTES
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._select.choose import choose
from gemmsmith._select.legal import by_kind
from gemmsmith._select.table import Entry, Gpu, Table
from gemmsmith._tools.tune.operands import activations, weights

MODE = settings.Settings(batch_invariant=True)
FORMATS = [name for name, each in WEIGHTS.items() if each.w_dtype in SERVED and name != "f16"]


@pytest.fixture
def mode():
    with gs.configure(batch_invariant=True):
        yield


# Selection


def order_of(choice):
    """All that is known to change the bits of a sum."""
    each = choice.instance
    if each.family == "wgmma":
        return each.schedule == "split_k", choice.splits, each.promote
    return each.family, choice.splits, each.tile_k, *((each.warps_k, each.fast) if each.family == "tiled" else ())


@pytest.mark.parametrize("name", ["h100", "a10", "l40s", "mi300x"])
def test_one_order_of_summation_serves_every_batch(mode, name):
    gpu = profile(name)
    kinds = {axes for axes, own in by_kind(gpu).items() if any(each.family != "direct" for each in own)}
    for kind in sorted(kinds):
        groups, dtype, w_dtype, layout, *_ = kind
        n, k = random.choice([32, 4096]), random.choice([128, 8192, 65536])
        query = Query(groups, 1 if groups == "dense" else 8, 1, n, k, dtype, w_dtype, layout, random.random() < 0.7)
        query = query._replace(**kind._asdict())
        layouts = [x + layout[1] for x in "nt" if kind._replace(layout=x + layout[1]) in kinds]
        choices = [
            choose(
                query._replace(m=m, layout=random.choice(layouts), tma_store=kind.gather or m % 2 == 0, max_sms=sms),
                gpu,
            )
            for m, sms in ((1, None), (18, None), (300, 1), (8192, None))
        ]
        assert dtype == "i8" or len(set(map(order_of, choices))) == 1, query
        assert dtype == "i8" or all(each.instance.adds_in_order for each in choices)
        assert query.fast_accum or all(each.instance.is_accurate for each in choices)


def test_every_gpu_has_an_instance_for_every_kind():
    for gpu in map(profile, PROFILES):
        for axes, own in by_kind(gpu).items():
            assert all(each.family == "direct" for each in own) or any(each.adds_in_order for each in own), axes


def test_the_mode_still_fits_the_tile_to_the_batch(mode):
    small, large = (choose(Query("dense", 1, m, 4096, 4096, "e4m3", "e4m3"), profile("h100")) for m in (1, 8192))
    assert small.instance.tile[0] < large.instance.tile[0] and not large.instance.is_accurate


@pytest.mark.parametrize(
    ("columns", "usual"), [({"operator": "linear"}, "direct"), ({"groups": 8, "top_k": 2}, "decode"), ({}, "direct")]
)
def test_plans_do_not_leak_between_modes(pretended, columns, usual):
    call = work_of(m=1, n=512, k=512, **columns).calls[0]
    before = pretended.gemms(call)
    with gs.configure(batch_invariant=True):
        held = pretended.gemms(call)
    assert pretended.gemms(call) == before and all(usual in name for name in before)
    assert held and all("cooperative" in name or "pingpong" in name for name in held)


def test_a_plan_keeps_its_mode_while_another_thread_changes_it():
    def planner(request, x):
        other = threading.Thread(target=block.__exit__)
        other.start()
        other.join()
        held = settings.active().batch_invariant
        return lambda *_: held

    block = gs.configure(batch_invariant=True)
    assert plan.call(planner, [torch.ones(1)], ()) is True
    assert plan.call(planner, [torch.ones(1)], ()) is False


def test_a_block_undoes_only_its_own_change(unconfigured, tmp_path):
    first, second = (gs.configure(batch_invariant=True) for _ in range(2))
    first.__exit__()
    assert settings.current().batch_invariant
    second.__exit__()
    assert not settings.current().batch_invariant
    with gs.configure(record=tmp_path / "run.csv"):
        for _ in range(100):
            gs.configure(batch_invariant=True)
        assert settings.current().record and len(settings._changes) < 5
    assert settings.current() == settings.Settings(batch_invariant=True)


def test_an_instance_that_would_change_bits_is_refused(mode):
    x, w = (operand((8, 128), E4M3, "cpu")[0] for _ in range(2))
    with gs.configure(batch_invariant=False):
        usual = gs.explain(1, 4096, 4096, device="h100").instance
    with pytest.raises(ValueError, match="batch-invariant"):
        gs.gemm(x, w, instance=usual)


@pytest.mark.parametrize(("text", "expected"), [("1", True), ("True", True), ("0", False), ("", False), ("2", None)])
def test_the_environment_sets_the_mode(unconfigured, monkeypatch, text, expected):
    monkeypatch.setenv("GEMMSMITH_BATCH_INVARIANT", text)
    if expected is None:
        with pytest.raises(ValueError, match="GEMMSMITH_BATCH_INVARIANT must be 0 or 1"):
            settings.current()
    else:
        assert settings.current() == settings.Settings(expected)


@pytest.mark.parametrize("keywords", [{"batch_invariant": 1}, {"table": 3}, {"record": True}])
def test_configure_refuses_bad_arguments(keywords):
    with pytest.raises(TypeError, match=next(iter(keywords))):
        gs.configure(**keywords)
    assert settings.current() == settings.Settings()


# Bits


def columns_of(axes):
    groups, dtype, w_dtype, layout, blockwise, activation, gated, *_ = axes
    stored = next(name for name, each in WEIGHTS.items() if (each.w_dtype, each.blockwise) == (w_dtype, blockwise))
    columns = {"m": 328, "n": 392, "k": 1200, "weights": stored, "dtype": dtype.replace("i8", "int8")}
    if activation != "none":
        own = {"activation": activation, "gated": gated, "layout": layout, "n": 384}
        return columns | own | {"groups": 3, "top_k": 2, "dtype": dtype if dtype in ("bf16", "f16") else "bf16"}
    if groups == "k_grouped":
        return columns | {"operator": "wgrad", "groups": 3}
    operator = {"dense": "gemm", "stacked": "grouped"}.get(groups, groups)
    return columns | {"operator": operator, "groups": None if groups == "dense" else 3, "layout": layout}


KINDS = sorted(
    {
        kind
        for each in INSTANCES
        if isinstance(each, GemmInstance) and each.adds_in_order
        if each.w_dtype not in ("e4m3", "i8") or each.dtype not in ("bf16", "f16")  # as `linear` always quantizes
        if serves_an_operator(each) or each.activation != "none"
        for kind in each.kinds()
        if each.activation != "any" or kind.activation == "gelu"  # one stands for all that are told at run time
    }
)


FOUR_BIT = [axes for axes in KINDS if BYTES[axes.w_dtype] < 1 and axes.activation == "none"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("axes", "m"),
    [*((axes, 328) for axes in KINDS), *((axes, 7) for axes in FOUR_BIT)],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_every_instance_of_the_mode_gives_the_same_bits(axes, m, tmp_path):
    """So neither M nor a table can change them. Results in float32 show the sums' last bits.

    Beside 4-bit weights and few rows, Hopper's low tiles take another instruction than its high ones.
    """
    columns, different = columns_of(axes) | {"m": m}, {}
    for fast_accum in (True, False)[: 1 + (axes[1] in ("e4m3", "e5m2"))]:
        for out_dtype in (None,) if "top_k" in columns else ("f32", None):
            work = work_of("cuda", **columns, fast_accum=fast_accum, out_dtype=out_dtype)
            poison(work.out)
            with settings.use(MODE):
                first = next(each for each in decisions(work.calls[0]) if each.query)
                rivals, expected = first.rivals(first.m), work.out.clone()
            for name in rivals:
                entry = Entry(first.problem, first.m, (first.m, first.m), name)
                poison(work.out)
                forced = MODE._replace(table=Table(tmp_path, {Gpu.of(TARGET): [entry]}))
                assert name in [each.choice for each in decisions(work.calls[0], forced)]
                different[name, first.choice, out_dtype] = (work.out != expected).sum()
    assert_none(different)


def assert_none(counts):
    """It waits for the GPU only once."""
    assert not {
        key: count for key, count in zip(counts, torch.stack([*counts.values()]).tolist(), strict=True) if count
    }


def assert_invariant(call, *per_row):
    """On parts of the batch: single rows, runs of all sizes, and a shuffle."""
    whole, rows, different = call(*per_row), len(per_row[0]), {}
    starts = {size: random.randrange(rows - size) for size in (1, 2, 7, 16, 33, 64, 129, 300, 1025) if size < rows}
    runs = [torch.arange(start, start + size, device=per_row[0].device) for size, start in starts.items()]
    for some in (*runs, torch.randperm(rows, device=per_row[0].device)):
        part = call(*(None if each is None else pick(each, some) for each in per_row))
        pairs = zip(part, whole, strict=True) if isinstance(whole, tuple) else [(part, whole)]
        different[len(some)] = sum((bits(own) != bits(pick(expected, some))).sum() for own, expected in pairs)
    assert_none(different)


def pick(tensor, rows):
    return tensor.view(torch.uint8)[rows].view(tensor.dtype) if tensor.itemsize == 1 else tensor[rows]


def sizes_for(device):
    """M, N and K. On a GPU they span the usual choices, from one warp's dot product to the largest tile."""
    return (2100, 1408, 4224) if device == "cuda" else (20, 40, 300)


def operands(device, **columns):
    s, place = shape(**columns), torch.empty(0, device=device).device
    return activations(s, (s.m,), place), weights(s, (*[s.groups] * bool(s.groups), s.n, s.k), place)


@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("fast_accum", [True, False])
def test_gemm(mode, device, stored, fast_accum):
    m, n, k = sizes_for(device)
    x, w = operands(device, m=m, n=n, k=k, weights=stored)
    options = {"bias": torch.randn(n, device=device), "out_dtype": F32, "fast_accum": fast_accum}
    assert_invariant(lambda rows, scale: gs.gemm(rows, w.values, scale, w.scale, **options), x.values, x.scale)


@pytest.mark.parametrize("w_turned", [False, True])
def test_the_layout_of_x_and_max_sms_change_nothing(mode, device, w_turned):
    _, n, k = sizes_for(device)
    x, w = (operand((rows, k + -k % 8), BF16, device)[0] for rows in (48, n))
    w = w.T.contiguous().T if w_turned else w
    expected = gs.gemm(x, w, out_dtype=F32)
    assert_same_bits(gs.gemm(x.T.contiguous().T, w, out_dtype=F32), expected)
    assert_same_bits(gs.gemm(x, w, out_dtype=F32, max_sms=1), expected)


@pytest.mark.parametrize("stored", [name for name in FORMATS if WEIGHTS[name].quantizes_inputs])
def test_linear(mode, device, stored):
    m, n, k = sizes_for(device)
    _, w = operands(device, operator="linear", m=1, n=n, k=k, weights=stored)
    assert_invariant(lambda rows: gs.linear(rows, w.values, w.scale), torch.randn(m, k, dtype=BF16, device=device))


@pytest.mark.parametrize("stored", FORMATS)
def test_grouped_gemm(mode, device, stored):
    m, n, k = sizes_for(device)
    x, w = operands(device, m=m, n=n, k=k, groups=5, weights=stored)

    def call(rows, scale, groups):
        order = groups.argsort(stable=True)
        rows, scale = pick(rows, order), None if scale is None else scale[order]
        sizes = (groups == torch.arange(5, device=device)[:, None]).sum(1)
        return gs.grouped_gemm(rows, w.values, scale, w.scale, group_sizes=sizes, out_dtype=F32)[order.argsort()]

    assert_invariant(call, x.values, x.scale, torch.randint(5, (m,), device=device))


@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "weight_input": True}], ids=["silu", "gelu"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_experts(mode, device, stored, options, top_k):
    m, inner, hidden = sizes_for(device)
    (_, first), (_, down) = (
        operands(device, m=1, n=n, k=k, groups=6, weights=stored) for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    layer = gs.Experts(first.values, down.values, first.scale, down.scale, **options)
    assert_invariant(layer, *routed_tokens(m, hidden, 6, top_k, device))


def test_routing_and_the_row_stages(mode, device):
    m, _, k = sizes_for(device)
    x, logits = torch.randn(m, k, dtype=BF16, device=device), torch.randn(m, 72, device=device)
    for method in ("softmax", "topk_softmax", "sigmoid", "sparse_mixer"):
        assert_invariant(lambda rows, method=method: gs.route(rows, 2, method=method), logits)
    assert_invariant(lambda rows: gs.route(rows, 6, method="grouped_sigmoid", groups=4, top_groups=2), logits)
    assert_invariant(gs.quantize_rowwise, x)
    assert_invariant(gs.quantize_blockwise, x)
    for activation in ACTIVATIONS:
        assert_invariant(partial(gs.moe.activate, **options_for(activation, limit=1.5), out_dtype=F32), x, x.flip(0))
    positions, shares = torch.randint(m, (m, 5), device=device), torch.rand(m, 5, device=device)
    assert_invariant(lambda own, factors: gs.moe.combine(x, own, factors, out_dtype=F32), positions, shares)


def test_without_the_mode_the_bits_do_differ(device):
    """Which shows that these tests can fail."""
    m, n, k = sizes_for(device)
    x, w = (operand((rows, k), BF16, device)[0] for rows in (m, n))
    with pytest.raises(AssertionError, match="assert not"):
        assert_invariant(lambda rows: gs.gemm(rows, w, out_dtype=F32), x)


@torch.no_grad()
def test_converted_and_compiled_models_need_no_change(mode, device):
    m, n, k = sizes_for(device)
    model = torch.nn.Sequential(torch.nn.Linear(k, n), torch.nn.ReLU(), torch.nn.Linear(n, k)).to(device, BF16)
    layer = gs.convert(gs.Experts(**expert_weights(4, k, n, device)), progress=False)
    x, ids, shares = routed_tokens(m, k, 4, 2, device)
    assert_invariant(gs.convert(model, progress=False), x)
    assert_invariant(layer, x, ids, shares)
    assert_same_bits(torch.compile(model, backend="eager", fullgraph=True)(x[:1]), model(x)[:1])


@torch.no_grad()
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_transformers_plugin_needs_no_change(mode, device, family):
    from model_support import tiny_model

    model = gs.convert(tiny_model(family, device, layers=1, hidden_size=256, intermediate_size=256), scheme=None)
    assert_invariant(model.model.layers[0].mlp.experts, *routed_tokens(sizes_for(device)[0], 256, 4, 2, device))
