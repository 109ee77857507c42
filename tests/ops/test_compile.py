"""The operators under torch.library: opcheck, torch.compile, export, and tensors without memory."""

import copy
import inspect
import io
import subprocess
import sys
from unittest import mock

import pytest
import torch
from moe_support import expert_weights, routed_tokens
from packed_support import I8, int8_operand, packed
from support import BF16, E4M3, E5M2, F32, assert_same_bits, counts, operand, relative_error
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._dispatch import operator


def calls(device):
    """Each operator with its tensors and its other arguments. Those named "trained" have every gradient."""
    x, ids, weights = routed_tokens(12, 32, 4, 2, device)
    (q, scale), (w8, w_scale) = operand((12, 32), E4M3, device), operand((3, 16, 32), E4M3, device)
    w, bias = w8.to(BF16), torch.randn(3, 16, device=device)
    sizes, valid, index = counts([5, 0, 4], device), counts([9], device), ids[:, 0].long()
    routed, integers = {"x": x, "ids": ids, "weights": weights}, int8_operand((16, 32), device)
    gate_up, down = packed((3, 16, 32), "int4", BF16, device, 32), packed((3, 32, 8), "fp8", BF16, device)
    return {
        "packed gemm": (gs.gemm, {"x": x, "bias": bias[0]}, {"w": packed((16, 32), "int8", BF16, device)}),
        "packed stacked": (gs.grouped_gemm, {"x": x, "group_sizes": sizes}, {"w": gate_up}),
        "packed layer": (moe.experts, routed, {"gate_up": gate_up, "down": down}),
        "packed fp4": (gs.gemm, {"x": x}, {"w": packed((16, 32), "nvfp4", BF16, device)}),
        "quantize int8": (gs.quantize_rowwise, {"x": x}, {"dtype": I8}),
        "gemm int8": (gs.gemm, {"x": integers[0], "w": integers[0], "w_scale": integers[1]}, {}),
        "quantize": (gs.quantize_rowwise, {"x": x.view(3, 4, 32)}, {"dtype": E5M2, "scale_ub": 2.0}),
        "quantize blocks": (gs.quantize_blockwise, {"x": x.view(3, 4, 32)}, {"block": (128, 128)}),
        "gemm": (gs.gemm, {"x": q, "w": w8[0], "x_scale": scale, "w_scale": w_scale[0]}, {"out_dtype": F32}),
        "gemm trained": (gs.gemm, {"x": x.view(3, 4, 32), "w": w[0], "bias": bias[0]}, {}),
        "linear": (gs.linear, {"x": x, "w": w8[0], "w_scale": w_scale[0], "input_scale": scale[:1]}, {}),
        "padded": (gs.grouped_gemm, {"x": q.view(3, 4, 32), "w": w8, "w_scale": w_scale, "group_sizes": sizes}, {}),
        "stacked trained": (gs.grouped_gemm, {"x": x, "w": w, "bias": bias, "group_sizes": sizes}, {}),
        "wgrad trained": (gs.grouped_gemm_wgrad, {"dy": x[:, :16].clone(), "x": x, "group_ends": sizes}, {}),
        "route trained": (gs.route, {"logits": x.float(), "valid_tokens": valid}, {"top_k": 2, "method": "sigmoid"}),
        "router trained": (moe.route_tokens, {"x": x, "router_weight": w[0], "logit_bias": bias[0]}, {"top_k": 2}),
        "layer of codes": (
            moe.experts,
            routed | expert_weights(4, 32, 16, device, fp8=True) | {"x": q, "x_scale": scale},
            {"out_dtype": F32},
        ),
        "layer": (moe.experts, routed | expert_weights(4, 32, 16, device, fp8=True), {"activation": "gelu"}),
        "layer trained": (moe.experts, routed | expert_weights(4, 32, 16, device, biases=True), {}),
        "sort": (moe.sort_pairs, {"ids": ids}, {"experts": 3, "first_expert": 1}),
        "sort trained": (moe.sort_pairs, {"ids": ids, "weights": weights, "valid_tokens": valid}, {"experts": 4}),
        "gather": (moe.gather, {"x": x, "index": index}, {"out_dtype": E4M3}),
        "gather trained": (moe.gather, {"x": x, "index": index, "scale": scale, "valid_rows": valid}, {}),
        "activate": (moe.activate, {"gate": x, "scale_ub": scale[:1]}, {"out_dtype": E4M3}),
        "activate trained": (moe.activate, {"gate": x, "up": x.flip(0)}, {}),
        "combine trained": (moe.combine, {"y": x, "positions": ids, "weights": weights}, {}),
        "scatter_add": (moe.scatter_add, {"y": x, "index": index, "out": x.flip(0)}, {}),
    }


CASES = list(calls("cpu"))
TRAINING_ONLY = {"training_experts", "hidden_gradient", "down_gradient", "gathered_wgrad", "dequantized_gemm"}


@pytest.fixture(autouse=True)
def _no_compiled_code():
    yield
    torch.compiler.reset()


def blank(results):
    return tree_map_only(torch.Tensor, torch.zeros_like, results)


def assert_same_results(actual, expected):
    assert type(actual) is type(expected)
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if wanted is not None:
            assert_same_bits(found.detach(), wanted.detach())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gemmsmith":
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def training_calls(device):
    """The operators that only a training step uses."""
    with Recorder() as recorder:
        for case in ("layer trained", "packed gemm", "layer"):
            function, tensors, options = calls(device)[case]
            for name in ("x", "down") if case == "layer trained" else ("x",):
                tensors[name].requires_grad_()
            function(**tensors, **options).sum().backward()
    return [each for each in recorder.calls if each[0].name().removeprefix("gemmsmith::") in TRAINING_ONLY]


def fp8_training_calls():
    """The operators behind `precision="fp8"`: for a new result, for `out=` and for a backward pass."""
    with Recorder() as recorder:
        for case in ("gemm trained", "stacked trained", "wgrad trained", "layer trained"):
            function, tensors, _ = calls("cpu")[case]
            function(**tensors, precision="fp8", out=blank(function(**tensors)))
            trained = {name: each.detach().requires_grad_(each.is_floating_point()) for name, each in tensors.items()}
            function(**trained, precision="fp8").sum().backward()
    return [each for each in recorder.calls if each[0].name().startswith("gemmsmith::fp8_")]


def registered_calls(case, device):
    """What the public function hands to torch.ops, for a new result and for `out=`."""
    function, tensors, options = calls(device)[case]
    with Recorder() as recorder:
        result = function(**tensors, **options)
        if "out" not in tensors:
            function(**tensors, **options, out=blank(result))
    return recorder.calls


def tracing_rounds_silu_backward():
    """torch 2.8 traces its own operator as steps that each round to bfloat16, and so fails its own check."""
    x, backward = torch.linspace(-4, 4, 256, dtype=BF16), torch.ops.aten.silu_backward
    return not torch.equal(torch.compile(lambda x: backward(x, x), backend="aot_eager")(x), backward(x, x))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_opcheck(device, case, monkeypatch):
    if case in ("layer trained", "activate trained") and tracing_rounds_silu_backward():
        pytest.skip("this torch's silu_backward gives other bits when it is traced")
    allclose = torch.allclose  # opcheck looks for changed inputs with it, and it does not take FP8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **keywords: allclose(a.double(), b.double(), **keywords))
    for op, arguments, keywords in registered_calls(case, device):
        trained = "trained" in case and not op._schema.is_mutable
        arguments = tree_map_only(
            torch.Tensor,
            lambda t, trained=trained: t.clone().requires_grad_(trained and t.is_floating_point()),
            arguments,
        )
        assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_opcheck_of_what_only_training_uses(device, monkeypatch):
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **keywords: allclose(a.double(), b.double(), **keywords))
    for op, arguments, keywords in training_calls(device) + fp8_training_calls() * (device == "cpu"):
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CASES)
def test_a_call_that_skips_the_dispatcher_gives_the_same(device, case):
    """Inductor passes optional tensors by name."""
    for op, arguments, keywords in registered_calls(case, device):
        names = [each.name for each in op._schema.arguments]
        for count in (len(arguments), 1):
            direct, watched = (tree_map_only(torch.Tensor, torch.clone, arguments) for _ in range(2))
            with mock.patch.object(torch._ops.OpOverload, "redispatch", side_effect=AssertionError):
                result = op(*direct[:count], **dict(zip(names[count:], direct[count:], strict=False)), **keywords)
            with Recorder() as recorder:
                assert_same_results((result, direct), (op(*watched, **keywords), watched))
            assert len(recorder.calls) == 1


def test_the_dispatcher_still_serves_what_only_it_can():
    op, x = torch.ops.gemmsmith.gemm.default, torch.ones(2, 8, dtype=BF16)
    assert op(x.to("meta"), x.to("meta")).is_meta
    assert op(x.clone().requires_grad_(), x).grad_fn
    for wrong in ({"x": x}, {"unknown": 1}):
        with pytest.raises(RuntimeError, match="gemmsmith::gemm"):
            op(x, x, **wrong)
    with torch.profiler.profile() as profile:
        op(x, x)
    assert "gemmsmith::gemm" in [event.name for event in profile.events()]


def test_functionalized_tensors_are_unwrapped_before_a_launch(device, monkeypatch):
    """Their own address is null."""
    addresses, call = [], operator.call

    def record(planner, tensors, options):
        addresses.append(tensors[0].data_ptr())
        return call(planner, tensors, options)

    monkeypatch.setattr(operator, "call", record)
    x = torch.ones(2, 8, dtype=BF16, device=device)
    assert torch.func.functionalize(torch.ops.gemmsmith.gemm.default)(x, x).eq(8).all()
    assert addresses == [x.data_ptr()]


def test_the_cases_cover_every_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gemmsmith::")}
    covered = {op.name() for case in CASES for op, *_ in registered_calls(case, "cpu")}
    covered |= {op.name() for op, *_ in training_calls("cpu") + fp8_training_calls()}
    assert registered == covered | {"gemmsmith::no_gradient"}  # which only raises
    public = {getattr(module, name) for module in (gs, moe) for name in module.__all__}
    operators = {each for each in public if inspect.isfunction(each) and "out" in inspect.signature(each).parameters}
    assert operators == {function for function, *_ in calls("cpu").values()}


@pytest.mark.parametrize("case", CASES)
def test_registered_arguments_have_the_public_names(case):
    """A schema is written apart from its planner, and two optional tensors could change places unnoticed."""
    _, tensors, options = calls("cpu")[case]
    options = {name: value for name, value in options.items() if not isinstance(value, gs.PackedWeight)}
    if "block" in options:
        options = {"block_rows": options["block"][0]}
    for op, arguments, keywords in registered_calls(case, "cpu"):
        named = dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False))
        assert all(named[name].shape == tensor.shape for name, tensor in tensors.items())
        assert all(keywords.get(name, keywords.get(f"{name}_number")) == value for name, value in options.items())


# Exported programs hold the tensors by position, and the options, after the star, by name.
STORED_ARGUMENTS = {
    "quantize_rowwise": "x scale_ub valid_rows * dtype scale_ub_number",
    "quantize_blockwise": "x * block_rows",
    "gemm": "x w x_scale w_scale bias * out_dtype fast_accum instance max_sms",
    "linear": "x w w_scale bias scale_ub input_scale * scale_ub_number fast_accum",
    "grouped_gemm": "x w x_scale w_scale bias group_sizes group_ends * out_dtype fast_accum instance max_sms",
    "grouped_gemm_wgrad": "dy x group_sizes group_ends * out_dtype accumulate instance max_sms",
    "route": "logits bias valid_tokens * top_k method renormalize groups top_groups scale jitter_eps",
    "experts": "x ids weights gate_up down gate_up_scale down_scale gate_up_bias down_bias gate_up_input_scale "
    "down_input_scale expert_map valid_tokens * activation interleaved weight_input alpha limit first_expert "
    "fast_accum",
    "packed_gemm": "x w pairs row_scale bias * out_dtype fast_accum instance max_sms packing k group_size",
    "packed_grouped_gemm": "x w pairs row_scale bias group_sizes group_ends * out_dtype fast_accum instance max_sms "
    "packing k group_size",
    "packed_experts": "x ids weights gate_up gate_up_pairs gate_up_row_scale down down_pairs down_row_scale "
    "gate_up_bias down_bias expert_map valid_tokens * activation interleaved weight_input alpha limit first_expert "
    "fast_accum gate_up_packing gate_up_k gate_up_group_size down_packing down_k down_group_size",
    "sort_pairs": "ids weights expert_map valid_tokens * experts first_expert",
    "gather": "x index scale scale_ub valid_rows * out_dtype scale_ub_number",
    "activate": "gate up scale_ub valid_rows * out_dtype scale_ub_number activation alpha limit",
    "combine": "y positions weights valid_tokens * out_dtype",
    "scatter_add_out": "out y index scale valid_rows *",
}


@pytest.mark.parametrize("name", STORED_ARGUMENTS)
def test_exported_programs_still_fit_the_schemas(name):
    tensors, options = map(str.split, STORED_ARGUMENTS[name].split("*"))
    arguments = getattr(torch.ops.gemmsmith, name).default._schema.arguments
    assert [each.name for each in arguments[: len(tensors)]] == tensors
    assert {each.name for each in arguments if each.kwarg_only} >= set(options)
    assert all(each.has_default_value() for each in arguments if each.name not in tensors + options)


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
