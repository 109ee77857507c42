"""Trained weights are quantized once for each change, never served stale, and their codes are freed with them."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from autograd_support import gradients, normal
from fp8_support import every_form, gemm, only_with_kernels, problem  # noqa: F401
from support import BF16, assert_same_bits

import gemmsmith as gs
from gemmsmith._ops.quantize import weight_cache, weight_tiles


def step(layer, x):
    """The result and the gradient of x, which need one orientation of the codes each."""
    y = layer(x := x.detach().requires_grad_())
    y.backward(torch.ones_like(y))
    return y.detach(), x.grad


def assert_fresh(layer, x, found=None):
    for result, expected in zip(
        found or step(layer, x), step(lambda x: gemm(x, layer.weight.detach().clone()), x), strict=True
    ):
        assert_same_bits(result, expected)


def linear(device):
    return gs.nn.FP8Linear(256, 136, bias=False, device=device, dtype=BF16)


def kept_codes(w):
    return [entry.buffers.codes for entry in weight_cache._entries.get(w.untyped_storage(), {}).values()]


CHANGES = {
    "fused optimizer": lambda layer: torch.optim.AdamW(layer.parameters(), 0.01, fused=True).step(),
    "foreach optimizer": lambda layer: torch.optim.SGD(layer.parameters(), 0.01, foreach=True).step(),
    "data": lambda layer: layer.weight.data.mul_(-1),
    "one element": lambda layer: layer.weight.data[135, 200].fill_(9),
    "signs": lambda layer: layer.weight.data[:, 3:8:2].neg_(),
    "swapped rows": lambda layer: layer.weight.data[:2].copy_(layer.weight.data[:2].flip(0)),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "state": lambda layer: layer.load_state_dict({"weight": torch.randn_like(layer.weight)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen(device, change):
    layer, x = linear(device), normal(40, 256, device=device)
    before, _ = step(layer, x)
    CHANGES[change](layer)
    assert_fresh(layer, x)
    assert not torch.equal(layer(x), before)


@every_form
def test_the_micro_batches_of_a_step_share_one_quantization(form):
    function, tensors = problem(form, "cpu")
    weights = [each for name, each in tensors.items() if name not in ("x", "weights")]
    with mock.patch.object(weight_tiles, "quantize_blockwise", wraps=weight_tiles.quantize_blockwise) as quantize:
        for steps in (1, 2):
            for _ in range(3):
                gradients(function, tensors, function(**tensors))
            assert quantize.call_count == steps * len(weights)
            for each in weights:
                each.data.mul_(1.5)


@pytest.mark.gpu
def test_the_kernel_leaves_the_codes_of_unchanged_weights():
    layer, x = linear("cuda"), normal(40, 256, device="cuda")
    layer(x)
    kept_codes(layer.weight)[0].view(torch.uint8).zero_()
    assert not layer(x).any()


def test_a_backward_pass_notices_that_other_weights_have_had_the_memory(device):
    """As under FSDP, or where a compiler reuses a buffer."""
    layer, x = linear(device), normal(40, 256, device=device).requires_grad_()
    y, own = layer(x), layer.weight.detach().clone()
    layer.weight.data.normal_()
    layer(x)
    layer.weight.data.copy_(own)
    y.backward(torch.ones_like(y))
    assert_fresh(layer, x, (y.detach(), x.grad))


def test_the_codes_are_freed_with_the_weights(device):
    layer = linear(device)
    step(layer, normal(40, 256, device=device))
    (codes,) = map(weakref.ref, kept_codes(layer.weight))
    del layer
    gc.collect()
    assert codes() is None


def test_the_codes_of_a_resharded_parameter_go_when_the_next_layer_runs(device):
    first, second, x = linear(device), linear(device), normal(40, 256, device=device)
    first(x)
    first.weight.untyped_storage().resize_(0)
    second(x)
    assert not kept_codes(first.weight) and kept_codes(second.weight)


def test_they_also_go_while_every_other_layer_finds_its_codes():
    first, second, x = linear("cpu"), linear("cpu"), normal(4, 256, device="cpu")
    second(x), first(x)
    first.weight.untyped_storage().resize_(0)
    for _ in range(weight_cache.SWEEP_EVERY):
        second(x)
    assert not kept_codes(first.weight)


def test_overlapping_views_do_not_pile_up_but_disjoint_ones_all_stay():
    w, x = normal(64, 256, device="cpu"), normal(4, 256, device="cpu")
    for n in range(1, 65):
        gemm(x, w[:n])
        assert sum(each.numel() for each in kept_codes(w)) <= w.numel()
    for part in w.chunk(4):
        gemm(x, part)
    assert len(kept_codes(w)) == 4


def test_training_may_follow_inference_mode(device):
    layer, x = linear(device), normal(40, 256, device=device)
    with torch.inference_mode():
        layer(x)
    CHANGES["data"](layer)
    assert_fresh(layer, x)


@pytest.mark.gpu
def test_another_stream_may_use_the_codes():
    layer, x, side = linear("cuda"), normal(40, 256, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            layer(x)
        assert_same_bits(layer(x), gemm(x, layer.weight.clone()))


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_and_eager_calls_see_each_others_changes(warm):
    layer, x, graph = linear("cuda"), normal(40, 256, device="cuda"), torch.cuda.CUDAGraph()
    step(layer.requires_grad_(False) if warm else linear("cuda"), x)
    layer.requires_grad_(False)
    with torch.cuda.graph(graph):
        layer.weight.data.mul_(-1.25)
        found = step(layer, x)
    for _ in range(3):
        graph.replay()
        assert_fresh(layer, x, found)
        assert_fresh(layer, x)
        CHANGES["one element"](layer)
