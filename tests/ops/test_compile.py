"""The operators under torch.compile, export and the other tracers, and on tensors without memory."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from moe_support import expert_weights
from operator_calls import CASES, Recorder, assert_same_results, blank, calls
from support import BF16, F32, assert_same_bits, operand, relative_error
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


@pytest.mark.slow
def test_every_operator_compiles_into_one_graph(device):
    def everything(problems, outs):
        results = {case: function(**tensors, **options) for case, (function, tensors, options) in problems.items()}
        for case, out in outs.items():
            function, tensors, options = problems[case]
            results[f"{case} out"] = function(**tensors, **options, out=out)
        return results

    problems = calls(device)
    results = everything(tree_map_only(torch.Tensor, torch.clone, problems), {})
    del results["scatter_add"]
    expected = everything(tree_map_only(torch.Tensor, torch.clone, problems), blank(results))
    outs = blank(results)
    found = torch.compile(everything, fullgraph=True)(tree_map_only(torch.Tensor, torch.clone, problems), outs)
    for case, wanted in expected.items():
        assert_same_results(found[case], wanted)
    for case, out in outs.items():
        assert_same_results(out, expected[f"{case} out"])


@pytest.mark.parametrize("case", CASES)
def test_tensors_without_memory(device, case):
    function, tensors, options = calls(device)[case]
    mode = FakeTensorMode(allow_non_fake_inputs="packed" in case)
    expected = [(t.shape, t.stride(), t.dtype) for t in tree_leaves(function(**tensors, **options)) if t is not None]
    for convert, place in ((lambda t: t.to("meta"), "meta"), (mode.from_tensor, device)):
        moved = tree_map_only(gs.PackedWeight, lambda w, place=place: copy.deepcopy(w).to(place), options)
        results = tree_leaves(function(**tree_map_only(torch.Tensor, convert, tensors), **moved))
        assert [(t.shape, t.stride(), t.dtype) for t in results if t is not None] == expected
        assert results[0].device.type == place


def test_wrong_arguments_are_named_while_tracing():
    x = torch.empty(4, 8, dtype=BF16, device="meta")
    with pytest.raises(ValueError, match="must have the same K"):
        gs.gemm(x, x.T)
    with pytest.raises(RuntimeError, match="must have the same K"):
        torch.compile(lambda x: gs.gemm(x, x.T), fullgraph=True, dynamic=True)(torch.ones(4, 8, dtype=BF16))


def test_a_layer_is_built_on_the_meta_device():
    with torch.device("meta"):
        block = Block("meta", fp8=False)
        block(tokens(5, "meta")).sum().backward()
    assert block.experts.down.grad.shape == block.experts.down.shape


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_records_the_operator(device):
    x, other = tokens(4, device), tokens(9, device)
    assert_same_bits(torch.jit.trace(lambda x: gs.gemm(x, x), x)(other), gs.gemm(other, other))


def test_functorch_gradients_raise(device):
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: gs.gemm(x, x).sum())(tokens(4, device))


@pytest.mark.slow
def test_a_model_with_graph_breaks(device):
    def broken(x):
        y = block(x)
        torch._dynamo.graph_break()
        return block(y) if y.sum().isfinite() else y

    block, x = Block(device, fp8=False), tokens(5, device)
    assert_same_results(torch.compile(broken, backend="aot_eager")(x), broken(x))


def test_vmap(device):
    x, w = operand((3, 4, 32), BF16, device)[0], operand((16, 32), BF16, device)[0]
    assert_same_bits(torch.vmap(lambda rows: gs.gemm(rows, w))(x), torch.stack([gs.gemm(rows, w) for rows in x]))


class Block(torch.nn.Module):
    def __init__(self, device, fp8):
        super().__init__()
        weights = expert_weights(8, 128, 64, device, fp8=fp8)
        self.router = torch.nn.Parameter(torch.randn(8, 128, device=device).div(8).to(BF16))
        self.experts = gs.Experts(**weights if fp8 else tree_map_only(torch.Tensor, torch.nn.Parameter, weights))

    def forward(self, x):
        return self.experts(x, *gs.route(gs.gemm(x, self.router, out_dtype=F32), 2))


def tokens(count, device):
    return torch.randn(count, 128, device=device).to(BF16)


formats = pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])


@pytest.mark.slow
@formats
def test_one_graph_serves_every_token_count(device, fp8):
    block = Block(device, fp8)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for count in (5, 2, 33, 700, 0, 1):
        x, compiles = tokens(count, device), count in (5, 0, 1)  # torch always treats 0 and 1 apart
        with torch.no_grad(), torch.compiler.set_stance("default" if compiles else "fail_on_recompile"):
            assert_same_bits(compiled(x), block(x))


@pytest.mark.slow
@pytest.mark.gpu
@formats
def test_reduce_overhead(fp8):
    block = Block("cuda", fp8)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, mode="reduce-overhead")
    with torch.no_grad():
        for count in (4, 300) * 4:
            x = tokens(count, "cuda")
            assert_same_bits(compiled(x), block(x))
        with Recorder() as recorder:
            block(x)
        assert len(recorder.calls) == 3
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x)
    assert not [event for event in profile.events() if "gemmsmith" in event.name], "it was not replayed from a graph"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "keywords"),
    [
        ("cpu", {"backend": "aot_eager"}),  # inductor would spend its time in the C++ compiler
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("layer", ["kept", "recomputed", "fp8"])
def test_compiled_training(device, keywords, layer):
    block = Block(device, fp8=layer == "fp8")
    block.experts.recompute = layer == "recomputed"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, **keywords)
    for step, count in enumerate((40, 300, 40, 40)):
        x, upstream = tokens(count, device).requires_grad_(), tokens(count, device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = torch.autograd.grad(compiled(x), [x, *block.parameters()], upstream)
        for ours, eager in zip(found, torch.autograd.grad(block(x), [x, *block.parameters()], upstream), strict=True):
            assert relative_error(ours, eager) < 0.005  # fused elementwise steps skip some roundings


@pytest.mark.slow
def test_compiled_autograd_after_an_eager_forward_pass():
    block, x = Block("cpu", fp8=False), tokens(40, "cpu")
    expected, y = torch.autograd.grad(block(x), list(block.parameters()), x), block(x)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: y.backward(x), backend="eager")()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"]
    for parameter, gradient in zip(block.parameters(), expected, strict=True):
        assert relative_error(parameter.grad, gradient) < 0.005


@pytest.mark.slow
def test_a_compiled_model_without_gradients_raises_only_in_backward(device):
    block, x = Block(device, fp8=True), tokens(5, device)
    block.experts.down_scale.requires_grad_()
    y = torch.compile(block, backend="aot_eager", fullgraph=True)(x)
    assert_same_bits(y.detach(), block(x).detach())
    with pytest.raises(RuntimeError, match="experts has no gradient for down_scale"):
        y.sum().backward()


@pytest.mark.slow
def test_compiled_autocast(device):
    block, x = Block(device, fp8=False), tokens(5, device)
    expected = block(x)
    with torch.autocast(device, BF16):
        assert_same_results(torch.compile(block.float(), backend="aot_eager", fullgraph=True)(x.float()), expected)


def test_a_row_count_that_depends_on_data(device):
    def chosen_rows(x, mask, w):
        return gs.gemm(x[mask], w)

    x, mask = tokens(9, device), torch.arange(9, device=device) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = torch.compile(chosen_rows, backend="aot_eager", fullgraph=True)(x, mask, x)
    assert_same_bits(found, chosen_rows(x, mask, x))


@pytest.mark.slow
@formats
@pytest.mark.parametrize("strict", [False, True])
def test_export(device, fp8, strict):
    block, stored = Block(device, fp8), io.BytesIO()
    shapes = {"x": {0: torch.export.Dim("tokens")}}
    torch.export.save(torch.export.export(block, (tokens(5, device),), dynamic_shapes=shapes, strict=strict), stored)
    loaded = torch.export.load(stored).run_decompositions().module()
    assert torch.ops.gemmsmith.experts.default in {node.target for node in loaded.graph.nodes}
    for count in (1, 70):
        x = tokens(count, device)
        assert_same_results(loaded(x), block(x))


@pytest.mark.slow
def test_eager_calls_load_no_compiler():
    code = """if True:
        import sys, torch, gemmsmith
        x = torch.ones(8, 8, dtype=torch.bfloat16, requires_grad=True)
        gemmsmith.gemm(x, x).sum().backward()
        assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
