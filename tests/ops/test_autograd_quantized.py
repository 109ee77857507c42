"""Gradients through frozen quantized weights, against float64 on the values that the weights stand for."""

from functools import partial

import pytest
import torch
from autograd_support import LAYER_ERROR, PRODUCT_ERROR, check_gradients, gradients, normal
from moe_support import expected_layer, routed_tokens
from packed_support import int8_operand, packed, plain
from support import BF16, F16, assert_same_bits, capture, counts, dequantize, label, relative_error

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._core import plan
from gemmsmith._ops.gemm import dequantized

PLAIN_FORMATS = ["fp8_rowwise", "fp8_tensor", "fp8_block", "int8"]
PACKED_FORMATS = ["int4 32", "int4 128", "int4", "int8 64", "fp8", "mxfp4", "nvfp4"]
every_format = pytest.mark.parametrize("format", PLAIN_FORMATS + [f"packed {each}" for each in PACKED_FORMATS])


def frozen(format, shape, device, dtype=BF16):
    """Weights that keep their input's size, their scales, and their values in float64."""
    gain = shape[-1] ** -0.5
    if format.startswith("packed"):
        _, name, *group_size = format.split()
        w, scale = packed(shape, name, dtype, device, *map(int, group_size), gain=gain), None
    elif format == "int8":
        w, scale = int8_operand(shape, device)
        scale = scale * gain
    else:
        values = torch.randn(shape, device=device) * gain
        w, scale = gs.quantize_blockwise(values, block=(128, 128)) if "block" in format else gs.quantize_rowwise(values)
        scale = scale * (0.5 + torch.rand_like(scale))
        scale = scale.mean() if "tensor" in format else scale
    return w, scale, dequantize(plain(w), scale)


@pytest.fixture
def narrow_windows(monkeypatch):
    """Makes the GPU dequantize 128 rows or columns at a time."""
    monkeypatch.setattr(dequantized, "WINDOW_BYTES", 1)
    monkeypatch.setattr(plan, "_plans", {})


def check_linear(format, device, dtype=BF16, n=141, k=300):
    w, scale, values = frozen(format, (n, k), device, dtype)
    check_gradients(
        lambda x, bias: gs.linear(x, w, scale, bias=bias),
        lambda x, bias: x @ values.T + bias,
        {"x": normal(3, 7, k, device=device, dtype=dtype), "bias": torch.randn(n, device=device)},
        PRODUCT_ERROR,
    )


@every_format
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_linear(device, format, dtype):
    check_linear(format, device, dtype)


@every_format
@pytest.mark.gpu
def test_linear_in_several_windows(format, narrow_windows):
    check_linear(format, "cuda")


def test_a_static_scale_passes_the_gradient_straight_through(device):
    (w, scale, _), x, upstream = (
        frozen("int8", (24, 40), device),
        normal(9, 40, device=device),
        normal(9, 24, device=device),
    )
    static = gradients(partial(gs.linear, w=w, w_scale=scale, input_scale=scale[:1]), {"x": x}, upstream)
    assert_same_bits(static["x"], gradients(partial(gs.linear, w=w, w_scale=scale), {"x": x}, upstream)["x"])


def test_weights_that_must_be_copied_or_have_no_scale(device):
    w, scale, _ = frozen("fp8_block", (200, 136), device)
    x, upstream = normal(9, 136, device=device), normal(9, 200, device=device)
    for weights, factors, expected in (
        (w.T.contiguous().T, scale.bfloat16(), dequantize(w, scale.bfloat16())),
        (w, None, dequantize(w)),
    ):
        found = gradients(partial(gs.linear, w=weights, w_scale=factors), {"x": x}, upstream)
        assert relative_error(found["x"], upstream.double() @ expected) < PRODUCT_ERROR


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 32), (4, 0, 32), (4, 16, 0)])
def test_empty_products(device, m, n, k):
    w, x = torch.ones(n, k, dtype=torch.int8, device=device), normal(m, k, device=device)
    found = gradients(partial(gs.linear, w=w), {"x": x}, normal(m, n, device=device))["x"]
    assert found.shape == x.shape and not found.any()


@pytest.mark.parametrize("format", PACKED_FORMATS)
@pytest.mark.parametrize("layout", ["sizes", "ends", "padded"])
def test_grouped_gemm(device, format, layout, narrow_windows):
    (w, _, values), sizes = frozen(f"packed {format}", (4, 72, 264), device), counts([9, 0, 17, 3], device)
    if layout == "padded":
        x, member = normal(4, 20, 264, device=device), torch.arange(20, device=device) < sizes[:, None]
        keywords, formula = {"group_sizes": sizes}, lambda x, bias: (x @ values.mT + bias[:, None]) * member[..., None]
    else:
        x, group = normal(35, 264, device=device), torch.arange(4, device=device).repeat_interleave(sizes)
        keywords = {"group_sizes": sizes} if layout == "sizes" else {"group_ends": sizes.cumsum(0)}

        def formula(x, bias):
            return torch.nn.functional.pad((values[group] @ x[:29, :, None])[..., 0] + bias[group], (0, 0, 0, 6))

    tensors = {"x": x, "bias": torch.randn(4, 72, device=device)}
    found = check_gradients(partial(gs.grouped_gemm, w=w, **keywords), formula, tensors, PRODUCT_ERROR)
    assert not (found["x"][~member] if layout == "padded" else found["x"][29:]).any()


def layer_problem(format, device, tokens=60, dtype=BF16, gated=True):
    """The layer, its formula, the ids and the tensors that have a gradient."""
    experts, hidden, inner = 4, 160, 136
    x, ids, weights = routed_tokens(tokens, hidden, experts, 2, device, dtype)
    ids[ids == 2] = -1
    gate_up, gate_up_scale, first = frozen(format, (experts, (1 + gated) * inner, hidden), device, dtype)
    down, down_scale, second = frozen(format, (experts, hidden, inner), device, dtype)
    layer = partial(
        moe.experts, ids=ids, gate_up=gate_up, down=down, gate_up_scale=gate_up_scale, down_scale=down_scale
    )
    biases = {"gate_up_bias": first[..., 0].float(), "down_bias": second[..., 0].float()}
    return (
        layer,
        partial(expected_layer, ids=ids, gate_up=first, down=second),
        ids,
        {"x": x, "weights": weights, **biases},
    )


@every_format
def test_experts(device, format):
    layer, formula, ids, tensors = layer_problem(format, device)
    found = check_gradients(layer, formula, tensors, LAYER_ERROR)
    assert not found["weights"][ids < 0].any() and not found["gate_up_bias"][2].any()


@pytest.mark.parametrize("format", ["fp8_block", "packed int4 32"])
@pytest.mark.parametrize("options", [{"interleaved": True}, {"weight_input": True}, {"activation": "gelu"}], ids=str)
def test_experts_options_in_several_windows(device, format, options, narrow_windows):
    layer, formula, _, tensors = layer_problem(format, device, dtype=F16, gated="activation" not in options)
    check_gradients(partial(layer, **options), partial(formula, **options), tensors, LAYER_ERROR)


@every_format
def test_the_backward_pass_keeps_no_copy_of_the_weights(device, format):
    layer, _, ids, tensors = layer_problem(format, device)
    stored = [each for each in layer.keywords.values() if each is not None]
    held = [tensor for each in stored for tensor in (each.buffers() if isinstance(each, gs.PackedWeight) else [each])]
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.add(tensor.data_ptr()), print):
        layer(**tensors | {"x": tensors["x"].requires_grad_()})
    assert saved == {tensor.data_ptr() for tensor in (ids, *held, *tensors.values())}


@pytest.mark.gpu
def test_the_transient_copy_is_one_window(monkeypatch):
    monkeypatch.setattr(dequantized, "WINDOW_BYTES", 2**22)
    monkeypatch.setattr(plan, "_plans", {})
    if not torch.cuda.is_available():
        pytest.skip("needs the GPU's allocator")
    w = packed((4096, 4096), "int4", BF16, "cuda", 128)
    y = gs.linear(normal(16, 4096, device="cuda").requires_grad_(), w)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y.backward(y.detach())
    assert 2**22 <= torch.cuda.max_memory_allocated() - before < 2**22 + 2**20


def test_a_second_derivative(device):
    w, _, values = frozen("packed int4 32", (40, 64), device)

    def penalty(function, x):
        return torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0]

    x, upstream = normal(9, 64, device=device), normal(9, 64, device=device)
    found = gradients(partial(penalty, partial(gs.linear, w=w)), {"x": x}, upstream)
    assert relative_error(found["x"], 2 * upstream.double() @ values.T @ values) < LAYER_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_rowwise", "packed mxfp4"])
def test_a_step_replays_with_other_routing(format, narrow_windows):
    layer, _, ids, tensors = layer_problem(format, "cuda")
    step = partial(gradients, layer, tensors, torch.randn_like(tensors["x"]))
    step()
    graph, found = capture(step)
    ids.copy_(ids.flip(0) % 3)
    graph.replay()
    for name, expected in step().items():
        assert_same_bits(found[name], expected)
