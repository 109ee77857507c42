"""Gradients against torch's own, taken through float64 formulas."""

import math
import random
from functools import partial

import pytest
import torch
from moe_support import ACTIVATIONS, expected_activation, expected_layer, expert_weights, routed_tokens
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    assert_same_bits,
    bits,
    capture,
    counts,
    expected_wgrad,
    group_spans,
    label,
    operand,
    relative_error,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import moe

PRODUCT_ERROR = 0.004  # two roundings to bfloat16, each of 0.0017
LAYER_ERROR = 0.01  # up to eight of them, some magnified by the activation's slope


def normal(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def gradients(function, tensors, upstream):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    result = function(**leaves)
    found = torch.autograd.grad(result, list(leaves.values()), upstream.to(result.dtype), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def check_gradients(function, formula, tensors, limit):
    """Both take `tensors` by name. Returns the function's gradients."""
    with torch.no_grad():
        upstream = torch.randn_like(function(**tensors))
    found = gradients(function, tensors, upstream)
    expected = gradients(formula, {name: tensor.double() for name, tensor in tensors.items()}, upstream)
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert relative_error(found[name], expected[name]) < limit, name
    return found


def product(x, w, bias=0, x_scale=1, w_scale=1):
    return (x * x_scale) @ (w * w_scale).mT + bias


def stacked_product(x, w, bias, spans, x_scale=None, w_scale=None):
    x, w = (each if scale is None else each * scale[..., None] for each, scale in ((x, x_scale), (w, w_scale)))
    parts = [product(x[start:end], w[group], bias[group]) for group, (start, end) in enumerate(spans)]
    return torch.cat([*parts, x.new_zeros(len(x) - spans[-1][1], w.shape[1])])


# Matrix products


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize(("rows", "n", "k"), [((200,), 136, 264), ((3, 50), 77, 131), ((), 520, 512)], ids=label)
@pytest.mark.parametrize("transposed", [False, True])
def test_gemm(device, rows, n, k, dtype, transposed):
    shapes = {"x": (*rows, k), "w": (n, k), "bias": (n,)}
    tensors = {name: normal(*shape, device=device, dtype=dtype) for name, shape in shapes.items()}
    if transposed:
        tensors["w"] = tensors["w"].T.contiguous().T
    found = check_gradients(gs.gemm, product, tensors, PRODUCT_ERROR)
    assert found["w"].stride() == tensors["w"].stride()


@pytest.mark.parametrize("out_dtype", [None, F32], ids=label)
@pytest.mark.parametrize("transposed", [False, True])
def test_gemm_with_constant_scales(device, out_dtype, transposed):
    (x, x_scale), (w, w_scale) = operand((2, 40, 96), BF16, device), operand((72, 96), BF16, device)
    check_gradients(
        lambda x, w: gs.gemm(x, w, x_scale, w_scale[:, None], out_dtype=out_dtype),
        lambda x, w: product(x, w, 0, x_scale[..., None], w_scale[:, None]),
        {"x": x, "w": w.T.contiguous().T if transposed else w},
        PRODUCT_ERROR,
    )


@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=label)
def test_empty_products(device, shape):
    m, n, k = shape
    x, w, sizes = normal(m, k, device=device), normal(2, n, k, device=device), counts([m, 0], device)
    upstream = torch.ones(m, n, device=device)
    for function in (lambda x, w: gs.gemm(x, w[0]), lambda x, w: gs.grouped_gemm(x, w, group_sizes=sizes)):
        found = gradients(function, {"x": x, "w": w}, upstream)
        assert (found["x"].shape, found["w"].shape) == (x.shape, w.shape)
        assert not found["x"].any() and not found["w"].any()


def test_a_gradient_that_is_one_number_repeated(device):
    x, w = normal(70, 64, device=device).requires_grad_(), normal(2, 48, 64, device=device).requires_grad_()
    (gs.gemm(x, w[0]).sum() + gs.grouped_gemm(x, w, group_sizes=counts([0, 70], device)).sum()).backward()
    assert relative_error(x.grad, w.detach().double().sum((0, 1)).expand(70, 64)) < PRODUCT_ERROR
    assert relative_error(w.grad, x.detach().double().sum(0).expand(2, 48, 64)) < PRODUCT_ERROR


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "keyword", "values"),
    [
        (3268, "group_sizes", [162, 0, 2577, 446, 0, 83]),
        (32, "group_ends", [8, 16]),
        (90, "group_sizes", [30, -5, 2**31 - 1, 7]),
        (90, "group_ends", [30, 10, -1, 70]),
    ],
)
def test_stacked_groups(device, rows, keyword, values, transposed, scaled):
    (x, x_scale), (w, w_scale) = operand((rows, 72), BF16, device), operand((len(values), 104, 72), BF16, device)
    groups, scales = {keyword: counts(values, device)}, {"x_scale": x_scale, "w_scale": w_scale} if scaled else {}
    spans = group_spans(rows, **groups)
    found = check_gradients(
        lambda **tensors: gs.grouped_gemm(**tensors, **groups, **scales),
        lambda **tensors: stacked_product(**tensors, spans=spans, **scales),
        {"x": x, "w": w.mT.contiguous().mT if transposed else w, "bias": normal(len(w), 104, device=device)},
        PRODUCT_ERROR,
    )
    empty = [start == end for start, end in spans]
    assert not found["x"][spans[-1][1] :].any()
    assert not found["w"][empty].any() and not found["bias"][empty].any()


@pytest.mark.parametrize("sizes", [None, [50, 0, 17, 99, -3]])
@pytest.mark.parametrize("transposed", [False, True])
def test_padded_groups(device, sizes, transposed):
    (x, x_scale), (w, w_scale) = operand((5, 50, 72), F16, device), operand((5, 40, 72), F16, device)
    used = (torch.arange(50, device=device) < counts(sizes or [50] * 5, device)[:, None])[..., None]
    group_sizes = sizes and counts(sizes, device)
    check_gradients(
        lambda x, w, bias: gs.grouped_gemm(x, w, x_scale, w_scale, bias=bias, group_sizes=group_sizes),
        lambda x, w, bias: product(x, w, bias[:, None], x_scale[..., None], w_scale[..., None]) * used,
        {"x": x, "w": w.mT.contiguous().mT if transposed else w, "bias": normal(5, 40, device=device, dtype=F32)},
        PRODUCT_ERROR,
    )


@pytest.mark.parametrize("stacked", [True, False])
def test_nan_in_unused_rows_reaches_no_gradient(device, stacked):
    rows, unused = ((40,), slice(25, None)) if stacked else ((2, 40), (slice(None), slice(20, None)))
    shapes = {"x": (*rows, 32), "w": (2, 24, 32), "bias": (2, 24)}
    tensors = {name: normal(*shape, device=device) for name, shape in shapes.items()}
    upstream = normal(*rows, 24, device=device)

    def function(**tensors):
        return gs.grouped_gemm(**tensors, group_sizes=counts([20, 5], device))

    clean = gradients(function, tensors, upstream)
    tensors["x"][unused] = upstream[unused] = math.nan
    for name, found in gradients(function, tensors, upstream).items():
        assert_same_bits(found, clean[name])


@pytest.mark.parametrize("name", ["x", "w", "bias"])
def test_one_gradient_of_a_product_alone_is_the_same(device, name):
    sizes = counts([9, 20], device)
    for function, rows, groups in (
        (gs.gemm, (40,), ()),
        (partial(gs.grouped_gemm, group_sizes=sizes), (40,), (2,)),
        (partial(gs.grouped_gemm, group_sizes=sizes), (2, 20), (2,)),
    ):
        shapes = {"x": (*rows, 32), "w": (*groups, 24, 32), "bias": (*groups, 24)}
        tensors = {key: normal(*shape, device=device) for key, shape in shapes.items()}
        upstream = normal(*rows, 24, device=device)
        alone = gradients(partial(function, **tensors), {name: tensors[name]}, upstream)
        assert_same_bits(alone[name], gradients(function, tensors, upstream)[name])


def test_weight_gradients_have_gradients(device):
    sizes = counts([40, 0, 50], device)
    check_gradients(
        lambda dy, x: gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes),
        lambda dy, x: expected_wgrad(dy, x, group_sizes=sizes),
        {"dy": normal(100, 48, device=device), "x": normal(100, 56, device=device)},
        PRODUCT_ERROR,
    )


def test_second_derivatives(device):
    sizes, bias = counts([40, 0, 50], device), torch.zeros(3, 48, device=device)

    def slope(function):
        def of(x, w):
            with torch.enable_grad():
                return torch.autograd.grad(function(x.requires_grad_(), w).square().sum(), x, create_graph=True)[0]

        return of

    check_gradients(
        slope(lambda x, w: gs.grouped_gemm(x, w, group_sizes=sizes) + gs.gemm(x, w[1])),
        slope(lambda x, w: stacked_product(x, w, bias, group_spans(100, sizes)) + product(x, w[1])),
        {"x": normal(100, 56, device=device), "w": normal(3, 48, 56, device=device)},
        LAYER_ERROR,
    )


# The layer


def layer_problem(device, tokens=150, experts=5, top_k=2, hidden=72, inner=56, dtype=BF16, **options):
    """The ids, and every tensor that has a gradient."""
    x, ids, weights = routed_tokens(tokens, hidden, experts, top_k, device, dtype)
    return ids, {"x": x, "weights": weights, **expert_weights(experts, hidden, inner, device, dtype, **options)}


def check_layer(ids, tensors, limit=LAYER_ERROR, **options):
    def formula(gate_up, down, **others):  # the float64 answer takes weights through float32, which loses nothing here
        return expected_layer(ids=ids, gate_up=gate_up, down=down, **others, **options)

    return check_gradients(lambda **tensors: moe.experts(ids=ids, **tensors, **options), formula, tensors, limit)


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layer_with_every_activation(device, activation, gated):
    check_layer(*layer_problem(device, gated=gated, biases=activation != "relu"), activation=activation)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"weight_input": True}], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_layer_options(device, options, transposed, dtype):
    ids, tensors = layer_problem(device, dtype=dtype, biases=True)
    if transposed:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    found = check_layer(ids, tensors, **options)
    assert all(found[name].stride() == tensors[name].stride() for name in ("gate_up", "down"))


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(device, seed):
    rng = random.Random(seed)
    experts, hidden, inner = rng.randint(3, 40), rng.randint(30, 200), rng.randint(30, 150)
    ids, tensors = layer_problem(device, rng.randint(60, 400), experts, rng.randint(1, 3), hidden, inner, biases=True)
    tensors["weights"] = tensors["weights"].to(rng.choice([BF16, F32]))
    ids = ids.long().where(torch.rand(ids.shape, device=device) < 0.8, rng.choice([-1, experts, 0]))
    check_layer(ids, tensors, interleaved=rng.random() < 0.5, weight_input=rng.random() < 0.5)


@pytest.mark.parametrize("name", ["x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"])
@pytest.mark.parametrize("weight_input", [False, True])
def test_one_gradient_alone_is_the_same(device, name, weight_input):
    ids, tensors = layer_problem(device, tokens=20, biases=True)
    upstream = torch.randn_like(tensors["x"])

    def layer(**leaves):
        return moe.experts(ids=ids, **tensors | leaves, weight_input=weight_input)

    assert_same_bits(gradients(layer, {name: tensors[name]}, upstream)[name], gradients(layer, tensors, upstream)[name])


@pytest.mark.parametrize("weight_input", [False, True])
def test_idle_experts_dropped_slots_and_padding_get_exact_zeros(device, weight_input):
    ids, tensors = layer_problem(device, tokens=60, biases=True)
    ids[ids == 3], upstream = -1, torch.randn_like(tensors["x"])

    def layer(tokens, **keywords):
        return lambda **leaves: moe.experts(ids=ids[:tokens], **leaves, weight_input=weight_input, **keywords)

    short = gradients(layer(45), tensors | {name: tensors[name][:45] for name in ("x", "weights")}, upstream[:45])
    tensors["x"][45:] = tensors["weights"][45:] = upstream[45:] = tensors["weights"][ids < 0] = math.nan
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        tensors[name][3] = math.nan
    found = gradients(layer(60, valid_tokens=counts([45], device)), tensors, upstream)
    for name, gradient in found.items():
        assert not gradient[slice(45, None) if name in ("x", "weights") else 3].any(), name
        assert relative_error(gradient[: len(short[name])], short[name]) < PRODUCT_ERROR, name
    assert not found["weights"][ids < 0].any()


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"tokens": 4, "experts": 0, "top_k": 0}], ids=str)
def test_empty_layers(device, sizes):
    ids, tensors = layer_problem(device, **sizes, biases=True)
    found = gradients(lambda **leaves: moe.experts(ids=ids, **leaves), tensors, torch.ones_like(tensors["x"]))
    assert all(found[name].shape == tensor.shape and not found[name].any() for name, tensor in tensors.items())


def test_a_share_of_the_experts(device):
    ids, tensors = layer_problem(device, experts=6)
    tensors |= {name: tensors[name][:3] for name in ("gate_up", "down")}
    for keywords in ({"first_expert": 2}, {"expert_map": counts([-1, -1, 0, 1, 2, -1], device)}):
        check_gradients(
            lambda keywords=keywords, **leaves: moe.experts(ids=ids, **leaves, **keywords),
            lambda **leaves: expected_layer(ids=ids - 2, **leaves),
            tensors,
            LAYER_ERROR,
        )


def test_training_gives_the_bits_of_inference_and_keeps_only_the_inputs(device):
    ids, tensors = layer_problem(device)
    layer = gs.Experts(*(torch.nn.Parameter(tensors[name]) for name in ("gate_up", "down")))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        y = layer(tensors["x"], ids, tensors["weights"])
    assert y.requires_grad
    assert set(saved) == {tensor.data_ptr() for tensor in (ids, *tensors.values())}
    assert_same_bits(y.detach(), moe.experts(ids=ids, **tensors))


def test_checkpointing_and_changing_the_result_in_place(device):
    ids, tensors = layer_problem(device)
    upstream = torch.randn_like(tensors["x"])
    plain = gradients(lambda **leaves: moe.experts(ids=ids, **leaves), tensors, 2 * upstream)
    found = gradients(
        lambda **leaves: checkpoint(moe.experts, ids=ids, **leaves, use_reentrant=False).mul_(2), tensors, upstream
    )
    for name in tensors:
        assert_same_bits(found[name], plain[name])


def test_no_product_of_the_backward_pass_is_torchs(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.name())
            return op(*args, **kwargs or {})

    seen, (ids, tensors) = set(), layer_problem(device, biases=True)

    def block(x, down, **others):
        y = gs.gemm(moe.experts(x, ids, down=down, **others), down[0].T)
        return gs.grouped_gemm(y.view(5, 30, 56), down).view(x.shape)

    with Recorder():
        gradients(block, tensors, tensors["x"])
    assert {"gemmsmith::gemm", "gemmsmith::grouped_gemm", "gemmsmith::grouped_gemm_wgrad"} <= seen
    assert not [name for name in seen if name.startswith("aten") and name.endswith(("mm", "mv", "dot", "_dense"))]


@pytest.mark.gpu
def test_a_training_step_replays_with_other_routing():
    ids, tensors = layer_problem("cuda", biases=True)
    upstream = torch.randn_like(tensors["x"])

    def step():
        return gradients(lambda **leaves: moe.experts(ids=ids, **leaves), tensors, upstream)

    step()
    graph, found = capture(step)
    ids.copy_(ids.flip(0) % 3)
    graph.replay()
    for name, expected in step().items():
        assert_same_bits(found[name], expected)


def test_autocast_narrows_float32_operands(device):
    ids, tensors = layer_problem(device)
    layer = gs.Experts(*(torch.nn.Parameter(tensors[name].float()) for name in ("gate_up", "down")))
    x, weights, w = tensors["x"], tensors["weights"], tensors["down"][0].T
    with torch.autocast(device, BF16):
        y, plain = layer(x.float(), ids, weights), gs.gemm(x.float(), w.float(), out_dtype=F32)
    assert_same_bits(y.detach(), moe.experts(ids=ids, **tensors))
    assert_same_bits(plain, gs.gemm(x, w, out_dtype=F32))
    y.backward(x)
    expected = gradients(lambda **leaves: moe.experts(ids=ids, **leaves), tensors, x)
    assert_same_bits(layer.down.grad, expected["down"].float())
    with pytest.raises(TypeError, match="gate_up"):
        layer(x, ids, weights)


# Routing and the stages


def routing_weights(logits, ids, method, renormalize):
    chosen = logits.gather(1, ids)
    if method == "softmax":
        weights = logits.softmax(-1).gather(1, ids)
    elif method == "sparse_mixer":
        columns = []
        for slot in range(ids.shape[1]):
            top = chosen[:, slot, None]
            far = (top - logits) / logits.abs().maximum(top) > 2 * 0.2
            shares = logits.masked_fill(far, -math.inf).scatter(1, ids[:, :slot], -math.inf).softmax(-1)
            columns.append(shares.gather(1, ids[:, slot, None]))
        weights = torch.cat(columns, 1)
    else:
        weights = chosen.softmax(-1) if method == "topk_softmax" else chosen.sigmoid()
    return 2.5 * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("method", ["softmax", "topk_softmax", "sigmoid", "grouped_sigmoid", "sparse_mixer"])
def test_route(device, method, renormalize):
    logits, valid = torch.randn(50, 16, device=device), counts([40], device)
    options = {"method": method, "renormalize": renormalize, "scale": 2.5} | {
        "grouped_sigmoid": {"bias": torch.randn(16, device=device).requires_grad_(), "groups": 4, "top_groups": 2},
        "sparse_mixer": {"jitter_eps": 0.2},
    }.get(method, {})
    ids = gs.route(logits[:40], 3, **options)[0].long()
    logits[40:] = math.nan
    check_gradients(
        lambda logits: gs.route(logits, 3, valid_tokens=valid, **options)[1],
        lambda logits: torch.nn.functional.pad(routing_weights(logits[:40], ids, method, renormalize), (0, 0, 0, 10)),
        {"logits": logits},
        1e-5,
    )


@pytest.mark.parametrize("dtype", [BF16, F32], ids=label)
def test_gather_and_combine_with_repeated_and_absent_rows(device, dtype):
    index, valid = torch.randint(-3, 43, (100, 3), device=device), counts([80], device)
    live = (index >= 0) & (index < 40) & (torch.arange(100, device=device) < 80)[:, None]
    x, factors = normal(40, 72, device=device), torch.rand(100, 3, device=device)

    def rows(x, factors):
        return x[index.clamp(0, 39)] * (factors * live)[..., None]

    check_gradients(
        lambda x, factors: moe.gather(x, index[:, 0], factors[:, 0], valid_rows=valid),
        lambda x, factors: rows(x, factors)[:, 0],
        {"x": x.to(dtype), "factors": factors},
        PRODUCT_ERROR,
    )
    check_gradients(
        lambda x, factors: moe.combine(x, index, factors, valid_tokens=valid, out_dtype=dtype),
        lambda x, factors: rows(x, factors).sum(1),
        {"x": x, "factors": factors},
        PRODUCT_ERROR,
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate(device, activation):
    options = {"activation": activation} | ({"alpha": 1.3, "limit": 0.9} if activation == "swiglu_clamped" else {})
    used, valid = torch.arange(50, device=device)[:, None] < 30, counts([30], device)
    check_gradients(
        lambda gate, up: moe.activate(gate, up, valid_rows=valid, **options),
        lambda gate, up: expected_activation(gate, up, **options) * used,
        {name: normal(50, 40, device=device, dtype=F32) for name in ("gate", "up")},
        1e-5,
    )


def test_the_stages_make_a_trainable_layer(device):
    ids, tensors = layer_problem(device)
    ids[::7] = -1

    def layer(x, weights, gate_up, down):
        pairs = moe.sort_pairs(ids, len(down), weights=weights)
        rows = moe.gather(x, pairs.tokens, pairs.weights, valid_rows=pairs.total)
        hidden = moe.activate(*gs.grouped_gemm(rows, gate_up, group_sizes=pairs.sizes).chunk(2, 1))
        return moe.combine(gs.grouped_gemm(hidden, down, group_sizes=pairs.sizes), pairs.positions)

    check_gradients(layer, lambda **leaves: expected_layer(ids=ids, **leaves, weight_input=True), tensors, LAYER_ERROR)


# Gradients that do not exist


def without_gradient(device):
    """For each case: a tensor, the name that it has in the call, and the call."""
    (x, x_scale), (q, scale) = operand((8, 32), BF16, device), operand((8, 32), E4M3, device)
    index, sizes = torch.arange(8, device=device), counts([8], device)
    w, (_, ids, weights) = expert_weights(3, 32, 16, device, fp8=True), routed_tokens(8, 32, 3, 2, device)
    return {
        "quantize": (x, "x", lambda t: gs.quantize_rowwise(t)[1]),
        "fp8 operand": (q, "w", lambda t: gs.gemm(q.detach(), t)),
        "fp8 group": (q, "x", lambda t: gs.grouped_gemm(t, q.detach()[None], group_sizes=sizes)),
        "scale": (x_scale, "x_scale", lambda t: gs.gemm(x, x, t)),
        "linear": (x, "x", lambda t: gs.linear(t, q, scale)),
        "fp8 layer": (x, "x", lambda t: moe.experts(t, ids, weights, **w)),
        "fp8 layer's routing": (weights, "weights", lambda t: moe.experts(x, ids, t, **w)),
        "gather": (x, "x", lambda t: moe.gather(t, index, out_dtype=E4M3)[0].float()),
        "activate": (x, "gate", lambda t: moe.activate(t, out_dtype=E4M3)[1]),
    }


@pytest.mark.parametrize("case", without_gradient("cpu"))
def test_a_missing_gradient_raises_when_it_is_asked_for(device, case):
    tensor, name, function = without_gradient(device)[case]
    expected = function(tensor)
    result = function(tensor.requires_grad_())
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match=f"has no gradient for {name}:"):
        result.sum().backward()


def test_a_bias_beside_fp8_has_a_gradient(device):
    x, (q, scale) = normal(8, 32, device=device), operand((16, 32), E4M3, device)
    bias = torch.zeros(16, device=device, requires_grad=True)
    (gs.linear(x, q, scale, bias=bias).sum() + gs.gemm(q, q, bias=bias).sum()).backward()
    assert bias.grad.tolist() == [24] * 16


def test_out_is_refused_before_it_is_written(device):
    x, out = normal(8, 8, device=device).requires_grad_(), torch.zeros(8, 8, dtype=BF16, device=device)
    for call in (lambda: gs.gemm(x, x, out=out), lambda: moe.scatter_add(x, torch.arange(8, device=device), out=out)):
        with pytest.raises(RuntimeError, match="no gradient when it writes to out"):
            call()
        assert not bits(out).any()
        with torch.no_grad():
            assert call().any()
        out.zero_()


def test_overwriting_a_saved_tensor_is_noticed(device):
    x, w = normal(8, 8, device=device), normal(8, 8, device=device)
    y = gs.gemm(x, w.clone().requires_grad_())
    gs.gemm(w, w, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with torch.inference_mode():
        assert gs.gemm(w, w, out=torch.zeros_like(w)).any()


def test_an_input_is_not_kept_for_a_frozen_weight(device):
    leaf, w = normal(8, 8, device=device).requires_grad_(), normal(8, 8, device=device)
    x = leaf * 1
    y = gs.gemm(x, w)
    x.zero_()
    y.backward(w)
    assert_same_bits(leaf.grad, gs.gemm(w, w.T))


def test_forward_mode_raises(device):
    x = normal(8, 8, device=device)
    with forward_ad.dual_level():
        assert gs.gemm(x, x).any()
        with pytest.raises(RuntimeError, match="forward-mode"):
            gs.gemm(forward_ad.make_dual(x, x), x)


def test_wrong_arguments_are_named_in_training_too(device):
    x = normal(8, 8, device=device).requires_grad_()
    with pytest.raises(TypeError, match="fast_accum"):
        gs.gemm(x, x, fast_accum=1)
    with pytest.raises(TypeError, match="bias must be a tensor"):
        gs.gemm(x, x, bias=1.0)
