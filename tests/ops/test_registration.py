"""The operators as torch.library knows them: opcheck, the dispatcher and their schemas."""

import inspect
from unittest import mock

import pytest
import torch
from operator_calls import CASES, Recorder, assert_same_results, blank, calls
from support import BF16
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._dispatch import operator

TRAINING_ONLY = {"training_experts", "hidden_gradient", "down_gradient", "gathered_wgrad", "dequantized_gemm"}

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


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
