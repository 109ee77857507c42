"""What training stacks ask of an operator: FLOP counts, float32 gradients and selective checkpointing."""

from collections import Counter
from functools import partial

import pytest
import torch
from autograd_support import gradients, normal
from moe_support import expert_weights, routed_tokens
from packed_support import packed
from support import BF16, F32, assert_same_bits, counts, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith.compat.torch import grouped_mm

M, N, K = 12, 16, 32
TOKENS, TOP_K, HIDDEN, INNER = 40, 2, 48, 24
PROJECTION = 2 * TOKENS * TOP_K * HIDDEN * INNER  # a gated layer has three


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def layer_problem(device):
    x, ids, weights = routed_tokens(TOKENS, HIDDEN, 4, TOP_K, device)
    return ids, {"x": x, "weights": weights, **expert_weights(4, HIDDEN, INNER, device)}


def products(device):
    x, w, sizes = normal(M, K, device=device), normal(3, N, K, device=device), counts([5, 0, 7], device)
    codes, int4 = gs.quantize_rowwise(w[0], dtype=torch.int8), partial(packed, format="int4", dtype=BF16, device=device)
    return {
        "gemm": partial(gs.gemm, x.view(3, 4, K), w[0]),
        "out": partial(gs.gemm, x, w[0], out=x.new_empty(M, N)),
        "linear": partial(gs.linear, x, *codes),
        "packed": partial(gs.linear, x, int4((N, K))),
        "stacked": partial(gs.grouped_gemm, x, w, group_sizes=sizes),
        "padded": partial(gs.grouped_gemm, x.view(3, 4, K), int4((3, N, K))),
        "wgrad": partial(gs.grouped_gemm_wgrad, x[:, :N], x, group_sizes=sizes),
        "router": partial(moe.route_tokens, x, w[0], 2),
        "grouped_mm": partial(grouped_mm, x, w.mT, sizes.cumsum(0)),
    }


@pytest.mark.parametrize("name", products("cpu"))
def test_a_product_counts_two_flops_for_each_term(name):
    assert flops_of(products("cpu")[name]) == 2 * M * N * K


def test_the_flops_of_a_backward_pass():
    x, w = (normal(rows, K, device="cpu").requires_grad_() for rows in (M, N))
    assert flops_of(lambda: gs.gemm(x, w).sum().backward()) == 3 * 2 * M * N * K
    frozen = packed((N, K), "nvfp4", BF16, "cpu")
    assert flops_of(lambda: gs.linear(x, frozen).sum().backward()) == 2 * 2 * M * N * K


@pytest.mark.parametrize(("recompute", "projections"), [(False, 9), (True, 11)])
def test_the_flops_of_a_layer(recompute, projections):
    ids, tensors = layer_problem("cpu")
    layer = partial(moe.experts, ids=ids, recompute=recompute)
    assert flops_of(partial(layer, **tensors)) == 3 * PROJECTION
    assert flops_of(partial(gradients, layer, tensors, tensors["x"])) == projections * PROJECTION
    frozen = {name: gs.PackedWeight.quantize(tensors.pop(name), "int4") for name in ("gate_up", "down")}
    assert flops_of(partial(layer, **tensors, **frozen)) == 3 * PROJECTION
    assert flops_of(partial(gradients, partial(layer, **frozen), tensors, tensors["x"])) == 8 * PROJECTION


needs_grad_dtype = pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")


def summed_in_float32(step, *weights):
    """The weights' gradients after three steps."""
    leaves = [each.detach().requires_grad_() for each in weights]
    for leaf in leaves:
        leaf.grad_dtype = F32
    for _ in range(3):
        step(*leaves)
    assert all(leaf.grad.dtype == F32 and leaf.grad.stride() == leaf.stride() for leaf in leaves)
    return [leaf.grad for leaf in leaves]


@needs_grad_dtype
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", ["dense", "stacked", "padded"])
def test_a_weight_gradient_reaches_a_float32_buffer_unrounded(device, form, transposed):
    x, dy, w = normal(2, 24, K, device=device), normal(2, 24, N, device=device), normal(2, N, K, device=device)
    w, expected = w.mT.contiguous().mT if transposed else w, 3 * dy.double().mT @ x.double()
    if form == "dense":
        (found,), expected = summed_in_float32(lambda w: gs.gemm(x, w).backward(dy), w[0]), expected.sum(0)
    else:
        x, dy = (x.flatten(0, 1), dy.flatten(0, 1)) if form == "stacked" else (x, dy)
        sizes = counts([24, 24], device)
        (found,) = summed_in_float32(lambda w: gs.grouped_gemm(x, w, group_sizes=sizes).backward(dy), w)
    assert relative_error(found, expected) < 1e-6


@needs_grad_dtype
@pytest.mark.parametrize("recompute", [False, True])
def test_a_layers_gradients_reach_float32_buffers_unrounded(device, recompute):
    ids, tensors = layer_problem(device)
    layer = partial(moe.experts, tensors.pop("x"), ids, tensors.pop("weights"), recompute=recompute)
    upstream = normal(TOKENS, HIDDEN, device=device)
    found = summed_in_float32(lambda *weights: layer(*weights).backward(upstream), *tensors.values())
    for total, rounded in zip(found, gradients(layer, tensors, upstream).values(), strict=True):
        assert 0.001 < relative_error(total / 3, rounded) < 0.002  # which is one rounding to bfloat16


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op] += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("recompute", "name"), [(False, "training_experts"), (True, "experts")])
def test_selective_checkpointing_repeats_only_what_it_does_not_save(device, recompute, name, saved):
    (ids, tensors), op = layer_problem(device), getattr(torch.ops.gemmsmith, name).default
    contexts = partial(create_selective_checkpoint_contexts, [op] * saved)

    def block(x, **others):
        return moe.experts(x.tanh(), ids, **others, recompute=recompute).tanh()

    with Counting() as counting:
        found = gradients(partial(checkpoint, block, use_reentrant=False, context_fn=contexts), tensors, tensors["x"])
    assert counting.calls[op] == (1 if saved else 2)
    for name, expected in gradients(block, tensors, tensors["x"]).items():
        assert_same_bits(found[name], expected)
