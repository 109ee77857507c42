"""The plug-in on SGLang's real layers. On a GPU each result is also compared with that of the stock kernels."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch
from moe_support import FP8_ERROR, HALF_ERROR, expected_layer, routed_tokens
from support import ACCURATE, BF16, E4M3, F16, FAST, assert_close, assert_same_bits, capture, dequantize, relative_error

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang", allow_module_level=True)

from sglang_layers import (
    EXPERTS,
    HIDDEN,
    INPUT_SCALE,
    QUANTIZATIONS,
    expert_layer,
    forward,
    line_for,
    linear_layer,
    load_experts,
)

import gemmsmith as gs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sglang_rank")]
batches = pytest.mark.parametrize("tokens", [3, 300])  # for the decode path, and for the sorted one
FP8_FORMATS = [name for name in QUANTIZATIONS if name != "int8"]
ONE_EXPERT_LAYER, ONE_LINEAR_LAYER = (f"gemmsmith runs 1 of 1 {kind} layers" for kind in ("expert", "linear"))
LINEAR_ERROR = 0.035  # of rounding x to e4m3, which is 0.027 on average


def assert_served(call, layer, line, expected, limit):
    """Taking the layer over changes no tensor, and is no less accurate than the stock kernels."""
    addresses = [each.data_ptr() for each in layer.parameters()]
    stock = call() if expected.is_cuda else None
    assert line_for(layer) == line
    result = call()
    assert_close(result, expected, limit)
    assert addresses == [each.data_ptr() for each in layer.parameters()]
    if stock is not None:
        assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
        assert_close(stock, expected, 2 * limit)  # so both compute the same formula
        if result.numel() > 10_000:
            assert relative_error(result, expected) <= 1.1 * relative_error(stock, expected)


def assert_experts_served(layer, weights, tokens, limit=HALF_ERROR, factor=1, **formula):
    config = layer.moe_runner_config
    routed = routed_tokens(tokens, HIDDEN, EXPERTS, config.top_k, weights["down"].device, config.params_dtype)
    expected = factor * expected_layer(*routed, **weights, **formula)
    assert_served(lambda: forward(layer, *routed), layer, ONE_EXPERT_LAYER, expected, limit)


# Experts


@batches
@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
def test_16_bit_experts(device, dtype, tokens):
    assert_experts_served(*expert_layer(device, dtype=dtype), tokens)


@batches
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_quantized_experts(device, quantization, tokens):
    assert_experts_served(*expert_layer(device, quantization), tokens, FP8_ERROR)


CLAMPED = {"activation": "swiglu_clamped", "alpha": 1.5, "limit": 1.0}  # a third of the values lie beyond it
OPTIONS = {
    "biases": ({"with_bias": True}, {}),
    "gelu": ({"activation": "gelu"}, {"activation": "gelu"}),
    "ungated_silu": ({"is_gated": False}, {}),
    "ungated_relu2": ({"activation": "relu2", "is_gated": False}, {"activation": "relu2"}),
    "gpt_oss": ({"gemm1_alpha": 1.5, "gemm1_clamp_limit": 1.0, "with_bias": True}, CLAMPED | {"interleaved": True}),
    "clamped_halves": ({"gemm1_alpha": 1.5, "gemm1_clamp_limit": 1.0, "gate_up_interleaved": False}, CLAMPED),
    "routed_scaling": ({"routed_scaling_factor": 2.5}, {"factor": 2.5}),
    "llama4": ({"apply_router_weight_on_input": True, "top_k": 1}, {"weight_input": True}),
    "weighted_input_scaled": (
        {"apply_router_weight_on_input": True, "routed_scaling_factor": 2.5},
        {"weight_input": True, "factor": 2.5},
    ),
}


@batches
@pytest.mark.parametrize("case", OPTIONS)
def test_options_of_experts(device, case, tokens):
    options, formula = OPTIONS[case]
    assert_experts_served(*expert_layer(device, **options), tokens, **formula)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        ({"activation": "relu"}, {"activation": "relu"}),
        ({"swiglu_limit": 1.0}, {"activation": "silu_clamped", "limit": 1.0, "biting": True}),
    ],
    ids=["gelu_tanh", "relu", "deepseek_v4"],
)
def test_activations_that_the_stock_kernels_may_refuse(device, options, formula):
    layer, weights = expert_layer(device, **options)
    routed = routed_tokens(40, HIDDEN, EXPERTS, 2, device)
    assert line_for(layer) == ONE_EXPERT_LAYER
    assert_close(forward(layer, *routed), expected_layer(*routed, **weights, **formula), HALF_ERROR)


def test_static_scales_are_used(device):
    layer, _ = expert_layer(device, "fp8_static")
    line_for(layer)
    x, ids, weights = routed_tokens(8, HIDDEN, EXPERTS, 2, device)
    saturated = x.sign() * 448 * INPUT_SCALE
    assert_same_bits(forward(layer, 4 * saturated, ids, weights), forward(layer, saturated, ids, weights))


@pytest.mark.parametrize("tokens", [0, 3, 300, 5000])
@pytest.mark.parametrize("top_k", [1, 2])  # with one, the second GEMM itself writes the result
@pytest.mark.parametrize("quantization", [None, "compressed_channel", "fp8_block"])
def test_results_in_place_equal_new_ones(device, quantization, top_k, tokens):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    layer, _ = expert_layer(device, quantization, top_k=top_k, inplace=False)
    line_for(layer)
    x, ids, weights = routed_tokens(tokens, HIDDEN, EXPERTS, top_k, device)
    ids[1::3] = -1  # as for padding, and for another rank's experts
    before, routing = x.clone(), StandardTopKOutput(weights, ids, None)
    new = layer(x, routing)
    assert_same_bits(x, before)
    assert not new[1::3].any()
    layer.moe_runner_config.inplace = True
    layer(x, routing)
    assert_same_bits(x, new)


@batches
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_of_expert_parallelism_computes_its_share(device, rank, tokens, monkeypatch):
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.runtime_context import get_parallel

    monkeypatch.setattr(standard, "get_device", lambda: device)
    two_ranks = {}
    for group in ("tp", "attn_tp", "moe_ep"):
        two_ranks |= {f"{group}_size": 2, f"{group}_rank": rank, f"{group}_group": SimpleNamespace(world_size=2)}
    with get_parallel().override(**two_ranks):
        layer, weights = expert_layer(device)
    x, ids, routing = routed_tokens(tokens, HIDDEN, EXPERTS, 2, device)
    assert len(weights["down"]) == EXPERTS // 2
    expected = expected_layer(x, ids - rank * EXPERTS // 2, routing, **weights)
    assert_served(lambda: forward(layer, x, ids, routing), layer, ONE_EXPERT_LAYER, expected, HALF_ERROR)


def test_tokens_that_arrive_quantized_replace_the_others(device):
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput

    if "hidden_states_pre_quant" not in StandardDispatchOutput._fields:
        pytest.skip("this SGLang quantizes tokens only inside the runner")
    layer, weights = expert_layer(device, "fp8_block")
    line_for(layer)
    x, ids, routing = routed_tokens(30, HIDDEN, EXPERTS, 2, device)
    padded = gs.quantize_blockwise(torch.cat([x, x[:2]]))
    result = forward(layer, torch.full_like(x, torch.nan), ids, routing, pre_quant_input=padded)
    assert_close(result, expected_layer(x, ids, routing, **weights), FP8_ERROR)


def test_weights_that_sglang_interleaved(device):
    layer, weights = expert_layer(device)
    if not hasattr(layer.quant_method, "w13_swiglu_interleaved"):
        pytest.skip("this SGLang never interleaves weights")
    layer.quant_method.w13_swiglu_interleaved = True
    assert_experts_served(layer, weights, 40, interleaved=True)


def test_reloaded_weights_take_effect(device):
    layer, _ = expert_layer(device, "compressed_channel")
    line_for(layer)
    weights, routed = load_experts(layer), routed_tokens(40, HIDDEN, EXPERTS, 2, device)
    assert_close(forward(layer, *routed), expected_layer(*routed, **weights), FP8_ERROR)


# Linear layers


@batches
@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
@pytest.mark.parametrize("quantization", FP8_FORMATS)
def test_linear_layers(device, quantization, dtype, tokens):
    layer, w = linear_layer(device, quantization, dtype)
    x = torch.randn(tokens, HIDDEN, device=device).to(dtype)
    assert_served(lambda: layer(x)[0], layer, ONE_LINEAR_LAYER, x.double() @ w.T + layer.bias, LINEAR_ERROR)


def test_a_linear_layer_sees_parameters_that_were_replaced(device):
    (layer, _), (other, w) = linear_layer(device, "fp8_block"), linear_layer(device, "fp8_block")
    line_for(layer)
    layer.weight, layer.weight_scale_inv = other.weight, other.weight_scale_inv
    x = torch.randn(40, HIDDEN, device=device).to(BF16)
    assert_close(layer(x)[0], x.double() @ w.T + layer.bias, LINEAR_ERROR)


@pytest.mark.parametrize("quantization", ["compressed_channel", "fp8_block"])
def test_linear_layers_take_quantized_tokens(device, quantization):
    layer, w = linear_layer(device, quantization)
    line_for(layer)
    x = torch.randn(40, HIDDEN, device=device).to(BF16)
    q, scale = (gs.quantize_blockwise if "block" in quantization else gs.quantize_rowwise)(x)
    result = layer.quant_method.apply(layer, (q, scale), layer.bias)
    assert (q.dtype, result.dtype) == (E4M3, BF16)
    assert_close(result, dequantize(q, scale) @ w.T + layer.bias, FAST if device == "cuda" else ACCURATE)


# Both


@pytest.mark.gpu
@batches
@pytest.mark.parametrize("quantization", ["fp8_static", "compressed_channel", "fp8_block"])
def test_graphs_replay_with_new_tokens(quantization, tokens):
    (experts, _), (linear, _) = expert_layer("cuda", quantization), linear_layer("cuda", quantization)
    line_for(experts, linear)
    routed = routed_tokens(tokens, HIDDEN, EXPERTS, 2, "cuda")

    def call():
        return linear(forward(experts, *routed))[0]

    graph, replayed = capture(call)
    for old, new in zip(routed, routed_tokens(tokens, HIDDEN, EXPERTS, 2, "cuda"), strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_bits(replayed, call())


@pytest.mark.parametrize("inplace", [False, True])
def test_layers_compile_whole(device, inplace):
    experts, _ = expert_layer(device, "fp8_block", inplace=inplace, routed_scaling_factor=2.5)
    linear, _ = linear_layer(device, "compressed_channel")
    line_for(experts, linear)
    routed = routed_tokens(5, HIDDEN, EXPERTS, 2, device)

    def call(*routed):
        return linear(forward(experts, *routed))[0]

    assert_same_bits(torch.compile(call, backend="aot_eager", fullgraph=True)(*routed), call(*routed))


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "compressed_channel", "fp8_block"])
def test_deterministic_inference_ignores_the_batch(quantization, unconfigured):
    from sglang.srt.batch_invariant_ops import disable_batch_invariant_mode, enable_batch_invariant_mode

    (experts, _), (linear, _) = expert_layer("cuda", quantization), linear_layer("cuda", quantization or "w8a8_fp8")
    routed = routed_tokens(2000, HIDDEN, EXPERTS, 2, "cuda")

    def first(count):
        return linear(forward(experts, *(each[:count] for each in routed)))[0]

    enable_batch_invariant_mode()  # as the engine does for --enable-deterministic-inference
    try:
        assert line_for(experts, linear) == f"{ONE_EXPERT_LAYER} and 1 of 1 linear layers"
        whole = first(2000)
        for count in (1, 3, 64, 300):
            assert_same_bits(first(count), whole[:count])
    finally:
        disable_batch_invariant_mode()
