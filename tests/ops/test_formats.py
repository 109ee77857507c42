"""Int8 and packed weights through every operator. test_gpu_rules.py has their graphs, streams and repeatable bits."""

import io
import itertools
import random

import pytest
import torch
from moe_support import ACTIVATIONS, HALF_ERROR, expected_layer, options_for, routed_tokens
from packed_support import FP4_GROUPS, GROUP_SIZES, I8, RANGES, int8_operand, packed, plain
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    VIEWS,
    assert_exact,
    assert_refused,
    assert_same_bits,
    capture,
    counts,
    expected_gemm,
    expected_grouped,
    expected_quantized,
    guarded,
    integer_bias,
    integers,
    label,
    poison,
    relative_error,
    untouched,
)

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith.compat import fbgemm
from gemmsmith.compat.torch import scaled_mm

INT8_ERROR = 0.03  # relative, of a layer that quantizes its inputs twice
PACKED = [*RANGES, *FP4_GROUPS]
formats = pytest.mark.parametrize("format", ["integers", *PACKED])


def problem(format, x_shape, w_shape, device):
    """Keyword arguments with one exact answer."""
    bias, dtype = integer_bias(w_shape[:-1], device), random.choice([BF16, F16])
    if format == "integers":
        (x, x_scale), (w, w_scale) = (int8_operand(shape, device, whole=True) for shape in (x_shape, w_shape))
        return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, "bias": bias}
    w = packed(w_shape, format, dtype, device, random.choice(GROUP_SIZES), whole=True)
    return {"x": integers(x_shape, dtype, device)[0], "w": w, "bias": bias}


def plainly(arguments):
    return {name: plain(each) for name, each in arguments.items()}


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=label)
@pytest.mark.parametrize("shape", [(1, 1), (130, 384), (3, 9, 131), (0, 128), (4, 0)], ids=label)
def test_int8_codes_follow_the_formula(device, shape, dtype):
    x = (torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()).to(device, dtype)
    for limit in (None, 0.5):
        found = gs.quantize_rowwise(x, dtype=I8, scale_ub=limit)
        for actual, expected in zip(found, expected_quantized(x, I8, limit or torch.inf), strict=True):
            assert_same_bits(actual, expected)


def test_int8_rounds_to_even_and_keeps_nan_in_the_scale(device):
    x = torch.tensor([[-127, 0.5, 1.5, -2.5], [1, torch.nan, 2, 3], [0, 0, 0, 0], [1, torch.inf, 2, 3]], device=device)
    q, scale = gs.quantize_rowwise(x, dtype=I8)
    assert q.tolist() == [[-127, 0, 2, -2], *[[0] * 4] * 3]
    assert scale.nan_to_num(-1, -2).tolist() == pytest.approx([1, -1, 1 / 512 / 127, -2])
    assert gs.gemm(q, q[:1], scale).isnan().flatten().tolist() == [False, True, False, True]


@pytest.mark.parametrize("m", [1, 70])
def test_int8_sums_are_exact_up_to_the_limit(device, m):
    x, w = (
        torch.full((m, 131072), -128, dtype=I8, device=device),
        torch.full((3, 131072), -128, dtype=I8, device=device),
    )
    w[1], w[2] = 127, 127
    x[:, 0], w[2, 65536:] = 1, -127
    assert_exact(gs.gemm(x[:, 1:], w[:, 1:], out_dtype=F32), expected_gemm(x[:, 1:], w[:, 1:]))
    assert gs.gemm(x[:, :-1], w[:, :-1], out_dtype=F32)[0, 2] == 127
    for call in (lambda: gs.gemm(x, w), lambda: gs.linear(x.to(BF16), w), lambda: gs.Experts(w[None], w.T[None])):
        with pytest.raises(ValueError, match="131071"):
            call()


@formats
def test_random_shapes_are_exact(device, format):
    for _ in range(25):
        m, n, k = (random.choice([0, *[round(2 ** random.uniform(0, most))] * 9]) for most in (9, 9, 11))
        p = problem(format, (m, k), (n, k), device)
        assert_exact(gs.gemm(**p, out_dtype=F32), expected_gemm(**plainly(p)))
        assert gs.gemm(**p).dtype == (BF16 if format == "integers" else p["x"].dtype)


@formats
@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, format, view, m):
    p = problem(format, (2, m, 208), (72, 208), device)
    moved = {name: VIEWS[view](each) if torch.is_tensor(each) else each for name, each in p.items()}
    out = VIEWS[view](poison(torch.empty(2, m, 72, dtype=F16, device=device)))
    assert_exact(gs.gemm(**moved, out=out), expected_gemm(**plainly(p)))


@formats
@pytest.mark.parametrize("k", [0, 131, 272])
@pytest.mark.parametrize("leading", [(9,), (400,), (4, 150)], ids=label)
def test_bad_counts_and_rows_in_no_group(device, format, leading, k):
    p, rows = problem(format, (*leading, k), (4, 72, k), device), leading[-1]
    for sizes in ([rows // 3, -4, rows // 2, 1], [0, 2, 2**30, 7]):
        sizes = counts(sizes, device)
        answer, used = expected_grouped(**plainly(p), group_sizes=sizes)
        name = "x_scale" if format == "integers" else "x"
        spoilt = p | {name: p[name].clone(), "group_sizes": sizes}
        spoilt[name][~used] = torch.nan
        assert_exact(gs.grouped_gemm(**spoilt), answer)
        out, check_guards = guarded(answer.shape, F32, device)
        assert_exact(gs.grouped_gemm(**spoilt, out=out)[used], answer[used])
        assert untouched(out[~used])
        check_guards()


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("m", [1, 14, 300])
def test_int8_linear_is_as_accurate_as_quantizing_each_row(device, m, dtype):
    x, (w, w_scale) = torch.randn(m, 656, device=device).to(dtype), int8_operand((520, 656), device)
    answer, (q, scale) = expected_gemm(x, w, None, w_scale), expected_quantized(x, I8)
    assert relative_error(gs.linear(x, w, w_scale), answer) < 1.05 * relative_error(
        expected_gemm(q, w, scale, w_scale), answer
    )
    static = torch.tensor([2**-5], device=device)
    fixed = (x.float() * 32).round().clamp(-127, 127)
    assert (
        relative_error(gs.linear(x, w, w_scale, input_scale=static), expected_gemm(fixed, w, static, w_scale)) < 0.003
    )


@pytest.mark.parametrize("format", PACKED)
def test_linear_never_quantizes_beside_packed_weights(device, format):
    p = problem(format, (2, 150, 72), (40, 72), device)
    assert_exact(gs.linear(**p), expected_gemm(**plainly(p)))


def layer_weights(format, device, hidden, inner, dtype=BF16, gated=True, experts=5):
    tensors = {}
    for name, n, k in (("gate_up", inner * (1 + gated), hidden), ("down", hidden, inner)):
        shape, gain = (experts, n, k), max(k, 1) ** -0.5
        if format == "integers":
            tensors[name], scale = int8_operand(shape, device)
            tensors[f"{name}_scale"] = scale * gain
        else:
            tensors[name] = packed(shape, format, dtype, device, random.choice(GROUP_SIZES), gain=gain)
        tensors[f"{name}_bias"] = torch.randn(experts, n, device=device).mul(0.5).to(dtype)
    return tensors


@formats
@pytest.mark.parametrize("tokens", [3, 260])
def test_layers_of_any_kind(device, format, tokens):
    sizes = [(256, 128), (136, 200), (272, 48), (131, 77), (384, 0), (144, 328)]
    activations = ["silu"] * len(sizes) + ACTIVATIONS
    for turn, ((hidden, inner), activation) in enumerate(zip(itertools.cycle(sizes), activations)):
        dtype, gated = random.choice([BF16, F16]), turn % 5 != 4
        options = {"interleaved": gated and random.random() < 0.5, "weight_input": random.random() < 0.3}
        options |= options_for(activation, limit=0.75)
        w, (x, ids, weights) = (
            layer_weights(format, device, hidden, inner, dtype, gated),
            routed_tokens(tokens, hidden, 5, 3, device, dtype),
        )
        ids[::2, 0], ids[1::3, 1] = -1, 5
        y, answer = (
            gs.Experts(**w, **options)(x, ids, weights),
            expected_layer(x, ids, weights, **plainly(w), biting=inner > 0, **options),
        )
        assert y.dtype == dtype
        assert relative_error(y, answer) < (INT8_ERROR if format == "integers" else HALF_ERROR), (
            hidden,
            inner,
            options,
        )


@formats
@pytest.mark.parametrize(("tokens", "experts", "hidden"), [(0, 5, 64), (4, 0, 64), (4, 5, 0)])
def test_empty_layers(device, format, tokens, experts, hidden):
    x, ids, weights = routed_tokens(tokens, hidden, 5, 2, device)
    y = moe.experts(x, ids, weights, **layer_weights(format, device, hidden, 32, experts=experts))
    assert_exact(y, torch.zeros_like(x))


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("tokens", [3, 300])
def test_a_graph_of_experts_skips_padding_and_follows_a_load(format, tokens):
    def make():
        random.seed(1)  # the same group sizes
        return gs.Experts(**layer_weights(format, "cuda", 256, 128))

    layer, other, (x, ids, weights) = make(), make(), routed_tokens(tokens, 256, 5, 2, "cuda")
    whole, valid, (out, check_guards) = other(x, ids, weights), counts([tokens], "cuda"), guarded(x.shape, BF16, "cuda")
    graph, _ = capture(lambda: layer(x, ids, weights, valid_tokens=valid, out=out))
    layer.load_state_dict(other.state_dict())
    x[2:] = torch.nan
    valid.fill_(2)
    graph.replay()
    assert_same_bits(out[:2], whole[:2])
    assert untouched(out[2:])
    check_guards()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("format", ["integers", *PACKED[:2]])
def test_weights_of_more_than_2_to_the_31_bytes(format):
    groups, p = 1 + 2**32 // (2048 * 4096), problem(format, (300, 4096), (1, 2048, 4096), "cuda")
    answer = expected_grouped(**plainly(p), group_sizes=counts([300], "cuda"))[0]
    if format == "integers":
        w = torch.zeros(groups // 2 + 1, 2048, 4096, dtype=I8, device="cuda")
        w[-1] = p["w"][0]
    else:
        empty = torch.empty(groups if format == "int4" else groups // 2 + 1, 2048, 4096, device="meta")
        w = gs.PackedWeight.quantize(empty, format, group_size=p["w"].group_size, dtype=p["w"].dtype)
        for large, small in zip(w.to_empty(device="cuda").buffers(), p["w"].buffers(), strict=True):
            large.zero_()[-1] = small[0]
    p |= {name: p[name].expand(w.shape[0], -1) for name in ("w_scale", "bias") if name in p} | {"w": w}
    for m in (4, 300):
        rows = {name: p[name][:m] for name in ("x", "x_scale") if name in p}
        sizes = counts([0] * (w.shape[0] - 1) + [m], "cuda")
        assert_exact(gs.grouped_gemm(**p | rows, group_sizes=sizes), answer[:m])


@pytest.mark.parametrize("format", ["integers", PACKED[0]])
def test_the_bias_has_a_gradient_and_scales_have_none(device, format):
    """test_autograd_quantized.py has the gradients that pass through the weights."""
    p, sizes = problem(format, (6, 64), (8, 64), device), counts([4, 1], device)
    grouped = problem(format, (6, 64), (2, 8, 64), device) | {"group_sizes": sizes}
    for function, arguments, rows in ((gs.gemm, p, 6), (gs.grouped_gemm, grouped, sizes[:, None])):
        bias = arguments["bias"].clone().requires_grad_()
        function(**arguments | {"bias": bias}).sum().backward()
        assert (bias.grad == rows).all()
        if format == "integers":
            with pytest.raises(RuntimeError, match="no gradient for x_scale"):
                function(**arguments | {"x_scale": arguments["x_scale"].clone().requires_grad_()}).sum().backward()


class Block(torch.nn.Module):
    def __init__(self, format, device):
        super().__init__()
        self.experts = gs.Experts(**layer_weights(format, device, 64, 40))
        stored = int8_operand((24, 64), device) if format == "integers" else [packed((24, 64), format, BF16, device)]
        self.head = gs.nn.Linear(*stored)

    def forward(self, x, ids, weights):
        return self.head(self.experts(x, ids, weights))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["integers", "int4", "mxfp4"])
def test_a_module_compiles_and_exports(device, format):
    block, (few, many) = Block(format, device), (routed_tokens(tokens, 64, 5, 2, device) for tokens in (5, 90))
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    tokens, file = {0: torch.export.Dim.DYNAMIC}, io.BytesIO()
    torch.export.save(torch.export.export(block, few, dynamic_shapes=[tokens] * 3), file)
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    for inputs in (few, many):
        assert_same_bits(compiled(*inputs), block(*inputs))
        assert_same_bits(exported(*inputs), block(*inputs))
    torch.compiler.reset()


def test_autocast_narrows_x(device):
    w, x = packed((8, 64), "int4", BF16, device, 32), torch.randn(3, 64, device=device)
    for dtype in (BF16, F16):
        with torch.autocast(device, dtype):
            y = gs.linear(x, w)
        assert_same_bits(y, gs.linear(x.to(dtype), w))


PACKED_REFUSALS = {
    "w_scale": ({"w_scale": torch.ones(8)}, ValueError, "w_scale"),
    "x_scale": ({"x_scale": torch.ones(4)}, ValueError, "x_scale"),
    "k within the last byte": ({"x": lambda a: a["x"][:, 1:]}, ValueError, "K"),
    "x-fp8": ({"x": lambda a: a["x"].to(E4M3)}, TypeError, "x"),
    "x-none": ({"x": None}, TypeError, "x"),
    "stack": ({"w": lambda a: packed((2, 8, 64), "int4", a["x"].dtype, a["x"].device)}, ValueError, "w"),
    "bias": ({"bias": lambda a: a["bias"][1:]}, ValueError, "bias"),
    "instance": ({"instance": "sm90_dense_e4m3_nt_t128x128x128_pingpong"}, ValueError, "instance"),
}


@pytest.mark.parametrize("case", PACKED_REFUSALS)
def test_wrong_arguments_beside_packed_weights(device, case):
    assert_refused(gs.gemm, problem("int4", (4, 64), (8, 64), device), *PACKED_REFUSALS[case])


@pytest.mark.parametrize(
    "changes", [{"x": lambda a: a["x"].to(BF16)}, {"w": lambda a: a["w"].to(E4M3)}], ids=["x", "w"]
)
def test_int8_needs_both_sides(device, changes):
    assert_refused(gs.gemm, problem("integers", (4, 64), (8, 64), device), changes, TypeError, "w")


def test_replacements_for_fp8_operators_refuse_int8():
    (q, scale), (x, ids, weights) = int8_operand((8, 8), "cpu"), routed_tokens(2, 8, 1, 1, "cpu")
    for call in (
        lambda: fbgemm.f8f8bf16_rowwise(q, q, scale, scale),
        lambda: fbgemm.f8f8bf16_rowwise_batched(q[None], q[None], scale, scale),
        lambda: fbgemm.quantize_fp8_per_row(x, output_dtype=I8),
        lambda: fbgemm.fused_moe(x, q[None], q[None], ids, weights),
        lambda: scaled_mm(q, q, scale[:1], scale[:1], out_dtype=BF16),
    ):
        with pytest.raises(TypeError, match=r"not torch\.int8"):
            call()


def test_packed_layers_refuse_what_they_cannot_honour():
    w, (x, ids, weights), one = layer_weights("int4", "cpu", 64, 32), routed_tokens(6, 64, 5, 2, "cpu"), torch.ones(1)
    for changes, error, name in [
        ({"down": w["down"].dequantize(BF16)}, TypeError, "down"),
        ({"down": packed((5, 64, 31), "int4", BF16, "cpu")}, ValueError, "gate_up"),
        ({"down_scale": one}, ValueError, "down_scale"),
        ({"gate_up_input_scale": one}, ValueError, "gate_up_input_scale"),
    ]:
        assert_refused(gs.Experts, w, changes, error, name)
        assert_refused(moe.experts, w | {"x": x, "ids": ids, "weights": weights}, changes, error, name)
    assert_refused(gs.Experts(**w), {"x": x, "ids": ids, "weights": weights}, {"x": x.float()}, TypeError, "x")
    for name in ("w_scale", "scale_ub", "input_scale"):
        assert_refused(gs.linear, problem("int4", (4, 64), (8, 64), "cpu"), {name: one}, ValueError, name)
