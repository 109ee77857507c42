"""Training in FP8 under torch's compiler, CUDA graphs, checkpointing and counters."""

from functools import partial

import pytest
import torch
from autograd_support import gradients
from fp8_support import every_form, experts, layer_problem, only_with_kernels, problem  # noqa: F401
from support import E4M3, F32, assert_same_bits, counts
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs
from gemmsmith.compat.torch import scaled_grouped_mm

OPERATORS = {"dense": "fp8_gemm", "stacked": "fp8_grouped_gemm", "layer": "fp8_experts"}


@pytest.fixture(autouse=True)
def new_compiler():
    torch.compiler.reset()


def assert_same_step(function, expected, tensors):
    upstream = torch.randn_like(y := expected(**tensors))
    found = gradients(function, tensors, upstream)
    for name, gradient in gradients(expected, tensors, upstream).items():
        assert_same_bits(found[name], gradient)
    with torch.no_grad():
        assert_same_bits(function(**tensors), y)


@every_form
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_follows_the_weights(device, form, backend):
    function, tensors = problem(form, device)
    compiled = torch.compile(lambda **given: function(**given), fullgraph=True, backend=backend)
    for _ in range(2):
        assert_same_step(compiled, function, tensors)
        tensors["down" if form == "layer" else "w"].data.normal_()


@every_form
def test_one_compiled_graph_serves_all_token_counts(form):
    function, tensors = problem(form, "cpu")
    tensors, ids = dict(tensors), getattr(function, "keywords", {}).get("ids")
    compiled = torch.compile(lambda **given: function(**given), fullgraph=True, backend="aot_eager", dynamic=True)
    for index, rows in enumerate((140, 9, 129)):
        some = tensors | {name: tensors[name][:rows].clone() for name in ("x", "weights") if name in tensors}
        routing = {} if ids is None else {"ids": ids[:rows].clone()}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_step(partial(compiled, **routing), partial(function, **routing), some)


def test_the_weight_gradients_compile(device):
    a, b, ends = torch.randn(64, 300, device=device), torch.randn(300, 48, device=device), counts([130, 300], device)

    def both():
        scaled = scaled_grouped_mm(a.to(E4M3), b.to(E4M3), a.new_ones(128), a.new_ones(96), ends, out_dtype=F32)
        return scaled + gs.grouped_gemm_wgrad(a.T, b, group_ends=ends, precision="fp8")

    assert_same_bits(torch.compile(both, fullgraph=True, backend="aot_eager")(), both())


@pytest.mark.gpu
@pytest.mark.slow
def test_the_compilers_own_graphs_follow_the_weights():
    function, tensors = problem("layer", "cuda")
    leaves = {name: torch.nn.Parameter(each) for name, each in tensors.items()}
    compiled = torch.compile(lambda: function(**leaves), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        found = torch.autograd.grad(compiled(), list(leaves.values()), tensors["x"])
        copies = {name: each.clone() for name, each in tensors.items()}
        for gradient, expected in zip(found, gradients(function, copies, tensors["x"]).values(), strict=True):
            assert_same_bits(gradient, expected)
        tensors["down"].mul_(-1.25)


@pytest.mark.gpu
@pytest.mark.parametrize("biases", [False, True])
def test_a_step_replays_with_other_routing_and_weights(biases):
    ids, tensors = layer_problem("cuda", biases=biases)
    step, graph = partial(gradients, partial(experts, ids=ids), tensors, tensors["x"]), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(2):
        ids.random_(0, 5)
        tensors["gate_up"].mul_(-1.25)
        graph.replay()
        for name, expected in step().items():
            assert_same_bits(found[name], expected)


@every_form
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_activation_checkpointing(device, form, kind):
    function, tensors = problem(form, device)
    saving = partial(create_selective_checkpoint_contexts, [getattr(torch.ops.gemmsmith, OPERATORS[form]).default])
    options = {"use_reentrant": kind == "reentrant"} | ({"context_fn": saving} if kind == "selective" else {})
    leaves = [each.detach().requires_grad_() for each in tensors.values()]
    y = checkpoint(lambda *given: function(**dict(zip(tensors, given, strict=True))).tanh(), *leaves, **options)
    y.backward(upstream := torch.randn_like(y))
    expected = gradients(lambda **given: function(**given).tanh(), tensors, upstream)
    for leaf, gradient in zip(leaves, expected.values(), strict=True):
        assert_same_bits(leaf.grad, gradient)


@every_form
def test_an_exported_program_trains(form):
    function, tensors = problem(form, "cpu")

    class Layer(torch.nn.Module):
        def forward(self, **given):
            return function(**given)

    assert_same_step(torch.export.export(Layer(), (), tensors).module(), function, tensors)


@every_form
def test_the_flops_are_those_of_16_bits(form):
    function, tensors = problem(form, "cpu")
    upstream, found = function(**tensors), []
    for each in (function, partial(function, precision=None)):
        with FlopCounterMode(display=False) as counter:
            gradients(each, tensors, upstream)
        found.append(counter.get_total_flops())
    assert found[0] == found[1] > 0


@every_form
def test_meta_tensors_give_the_shapes(form):
    function, tensors = problem(form, "cpu")
    on_meta = {name: each.to("meta") for name, each in function.keywords.items() if torch.is_tensor(each)}
    found = function(**{name: each.to("meta") for name, each in tensors.items()}, **on_meta)
    assert found.is_meta and found.shape == function(**tensors).shape


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
@every_form
def test_a_weight_gradient_reaches_a_float32_buffer_unrounded(device, form):
    function, tensors = problem(form, device)
    w = tensors["down" if form == "layer" else "w"].requires_grad_()
    w.grad_dtype = F32
    function(**tensors).sum().backward()
    assert w.grad.dtype == F32 and (w.grad != w.grad.bfloat16()).any()
