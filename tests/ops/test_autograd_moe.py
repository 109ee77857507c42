"""Gradients of the expert layer, routing and the stages."""

import math
import random
from functools import partial

import pytest
import torch
from autograd_support import LAYER_ERROR, PRODUCT_ERROR, check_gradients, gradients, normal
from moe_support import (
    ACTIVATIONS,
    CLAMPED,
    LOW_LIMIT,
    expected_activation,
    expected_layer,
    expert_weights,
    options_for,
    overflowing_layer,
    routed_tokens,
)
from support import (
    BF16,
    F16,
    F32,
    assert_same_bits,
    capture,
    counts,
    label,
    relative_error,
)
from target import TARGET
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._core import plan, settings
from gemmsmith._core.layer import Kept
from gemmsmith._families import wgmma_rules
from gemmsmith._ops.moe import experts_gradient, experts_plan

both_ways = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])

# The layer


def layer_problem(device, tokens=150, experts=5, top_k=2, hidden=72, inner=56, dtype=BF16, **options):
    """The ids, and every tensor that has a gradient."""
    x, ids, weights = routed_tokens(tokens, hidden, experts, top_k, device, dtype)
    return ids, {"x": x, "weights": weights, **expert_weights(experts, hidden, inner, device, dtype, **options)}


def check_layer(ids, tensors, biting=False, recompute=False, **options):
    def formula(gate_up, down, **others):  # the float64 answer takes weights through float32, which loses nothing here
        return expected_layer(ids=ids, gate_up=gate_up, down=down, biting=biting, **others, **options)

    return check_gradients(partial(moe.experts, ids=ids, recompute=recompute, **options), formula, tensors, LAYER_ERROR)


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layer_with_every_activation(device, activation, gated):
    check_layer(*layer_problem(device, gated=gated, biases=activation != "relu"), activation=activation)


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", CLAMPED)
def test_layer_whose_clamps_act(device, activation, gated):
    options = options_for(activation, alpha=1.3, limit=LOW_LIMIT)
    check_layer(*layer_problem(device, gated=gated, biases=True), biting=True, **options)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"weight_input": True}], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@both_ways
def test_layer_options(device, options, transposed, dtype, recompute):
    ids, tensors = layer_problem(device, dtype=dtype, biases=True)
    if transposed:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    found = check_layer(ids, tensors, recompute=recompute, **options)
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
@both_ways
def test_one_gradient_alone_is_the_same(device, name, weight_input, recompute):
    ids, tensors = layer_problem(device, tokens=20, biases=True)
    upstream = torch.randn_like(tensors["x"])

    def layer(**leaves):
        return moe.experts(ids=ids, **tensors | leaves, weight_input=weight_input, recompute=recompute)

    assert_same_bits(gradients(layer, {name: tensors[name]}, upstream)[name], gradients(layer, tensors, upstream)[name])


@pytest.mark.parametrize("weight_input", [False, True])
@both_ways
def test_idle_experts_dropped_slots_and_padding_get_exact_zeros(device, weight_input, recompute):
    ids, tensors = layer_problem(device, tokens=60, biases=True)
    ids[ids == 3], upstream = -1, torch.randn_like(tensors["x"])

    def layer(tokens, **keywords):
        return partial(moe.experts, ids=ids[:tokens], weight_input=weight_input, recompute=recompute, **keywords)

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


@both_ways
def test_what_a_layer_saves(device, recompute):
    ids, tensors = layer_problem(device)
    layer = gs.Experts(*(torch.nn.Parameter(tensors[name]) for name in ("gate_up", "down")), recompute=recompute)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.update({tensor.data_ptr(): tensor}), print):
        layer(tensors["x"], ids, tensors["weights"])
    for tensor in (ids, *tensors.values()):
        del saved[tensor.data_ptr()]
    if recompute:
        assert not saved
    else:
        preactivation, *of_the_sort = sorted(saved.values(), key=torch.numel, reverse=True)
        assert preactivation.shape == (ids.numel(), tensors["gate_up"].shape[1]) and preactivation.dtype == BF16
        assert all(each.numel() <= ids.numel() for each in of_the_sort)


@pytest.mark.slow
def test_a_compiled_layer_keeps_its_preactivation_too(device):
    ids, tensors = layer_problem(device)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    layer = torch.compile(lambda x: moe.experts(ids=ids, **tensors | {"x": x}), backend=backend, fullgraph=True)
    layer(tensors["x"].requires_grad_())
    torch.compiler.reset()
    assert "training_experts" in graphs[0]


@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_preactivation_is_freed_before_the_weight_gradients(device, retain_graph, monkeypatch):
    ids, tensors = layer_problem(device)
    y = moe.experts(ids=ids, **{name: each.requires_grad_() for name, each in tensors.items()})
    storage = StorageWeakRef(y.grad_fn.saved_tensors[-len(Kept._fields)].untyped_storage())
    freed, usual = [], experts_gradient.gathered_weight_gradient

    def watched(*arguments, **keywords):
        freed.append(storage.expired())
        return usual(*arguments, **keywords)

    monkeypatch.setattr(experts_gradient, "gathered_weight_gradient", watched)
    y.sum().backward(retain_graph=retain_graph)
    assert freed == [not retain_graph] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
def test_a_layer_of_many_tiles_reads_its_tokens_in_place(transposed, dtype):
    ids, tensors = layer_problem("cuda", 3000, 12, 4, hidden=648, inner=328, dtype=dtype)
    if transposed:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    ids[ids == 3], launched = -1, []
    with settings.change(on_launch=launched.append):
        check_layer(ids, tensors)
    if TARGET.arch == "sm_90a":
        assert sum("k_grouped" in name and "gather" in name for name in launched) == 2
        assert sum("gather_hidden_gradient" in name for name in launched) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_dynamic_schedule_changes_no_bit(precision, monkeypatch):
    ids, tensors = layer_problem("cuda", 6000, 12, 4, hidden=640, inner=768)
    upstream, layer, results = torch.randn_like(tensors["x"]), partial(moe.experts, ids=ids, precision=precision), []
    for draws in (False, True):
        monkeypatch.setattr(plan, "_plans", {})
        monkeypatch.setattr(wgmma_rules, "draws_units", lambda *_, draws=draws: draws)
        results.append({"y": layer(**tensors), **gradients(layer, tensors, upstream)})
    for name, static in results[0].items():
        assert_same_bits(results[1][name], static)


@pytest.mark.parametrize("path", ["decode", "sorted"])
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("form", ["gated", "plain", "interleaved", "transposed", "both", "odd"])
def test_training_gives_the_bits_of_inference_on_every_path(device, form, top_k, path, monkeypatch):
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(experts_plan, "decode_pays", lambda *_: path == "decode")
    inner = 51 if form == "odd" else 56
    ids, tensors = layer_problem(device, 40, top_k=top_k, hidden=80, inner=inner, gated=form != "plain", biases=True)
    if form in ("transposed", "both"):
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    ids[::7, 0], options = -1, {"interleaved": form in ("interleaved", "both"), "weight_input": top_k == 1}
    trained = moe.experts(
        ids=ids, **{name: each.detach().requires_grad_() for name, each in tensors.items()}, **options
    )
    assert_same_bits(trained.detach(), moe.experts(ids=ids, **tensors, **options))
    check_layer(ids, tensors, **options)


@both_ways
def test_a_second_backward_pass_gives_the_same_bits(device, recompute):
    ids, tensors = layer_problem(device, biases=True)
    leaves = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    y = moe.experts(ids=ids, **leaves, recompute=recompute)
    first, second = (torch.autograd.grad(y, list(leaves.values()), y.detach(), retain_graph=True) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_same_bits(*pair)


@both_ways
def test_a_second_derivative_raises(device, recompute):
    ids, tensors = layer_problem(device)
    x, down = tensors["x"].requires_grad_(), tensors["down"].requires_grad_()
    (d_down,) = torch.autograd.grad(moe.experts(ids=ids, **tensors, recompute=recompute).sum(), down, create_graph=True)
    with pytest.raises(RuntimeError, match="experts has no second derivative"):
        torch.autograd.grad(d_down.sum(), x)


@both_ways
def test_training_in_float16_survives_a_row_that_overflows_unweighted(device, recompute):
    w, x, ids, weights = overflowing_layer(600, 2, 49152, device)
    assert (moe.experts(x.requires_grad_(), ids, weights, **w, activation="relu", recompute=recompute) == 24576).all()


def test_recompute_must_be_a_flag():
    ids, tensors = layer_problem("cpu")
    with pytest.raises(TypeError, match="recompute must be True or False"):
        gs.Experts(tensors["gate_up"], tensors["down"], recompute=1)
    with pytest.raises(TypeError, match="recompute must be True or False"):
        moe.experts(ids=ids, **tensors, recompute="no")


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
@both_ways
def test_a_training_step_replays_with_other_routing(recompute):
    ids, tensors = layer_problem("cuda", biases=True)
    upstream = torch.randn_like(tensors["x"])

    def step():
        return gradients(partial(moe.experts, ids=ids, recompute=recompute), tensors, upstream)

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
    options = options_for(activation, alpha=1.3, limit=0.9)
    used, valid = torch.arange(50, device=device)[:, None] < 30, counts([30], device)
    check_gradients(
        lambda gate, up: moe.activate(gate, up, valid_rows=valid, **options),
        lambda gate, up: expected_activation(gate, up, biting=True, **options) * used,
        {name: normal(50, 40, device=device, dtype=F32) for name in ("gate", "up")},
        1e-5,
    )


@pytest.mark.parametrize("names", [("gate", "up"), ("gate",)], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", CLAMPED)
def test_activate_beyond_the_default_limit(device, activation, names):
    check_gradients(
        lambda **tensors: moe.activate(**tensors, activation=activation),
        lambda **tensors: expected_activation(**tensors, activation=activation, biting=True),
        {name: 8 * normal(50, 40, device=device, dtype=F32) for name in names},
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
