"""A mixture-of-experts layer, from tokens and their routing to the combined output."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from .._core.device import Device, card
from .._core.plan import Builder, Plan, after_copying, aligned_copy, on_cpu
from .._core.view import View
from .._kernels import chain, decode
from .._kernels.layer import Layer, Projection
from .._library.operator import Operator
from .._select.paths import decode_pays
from . import checks, moe_checks, moe_reference, reference
from .experts_reference import run_experts
from .product import Copies, widened

MAX_EXPERTS = 4096
MAX_ROW_BYTES = 2**32  # of x, for the gathering loader
OPTIONS = ("activation", "interleaved", "weight_input", "alpha", "limit", "first_expert", "fast_accum")


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    interleaved: bool = False,
    weight_input: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    expert_map: Tensor | None = None,
    first_expert: int = 0,
    valid_tokens: Tensor | None = None,
    fast_accum: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `sum_j weights[t, j] * down_e(activation(gate_e(x[t])) * up_e(x[t]))`, with `e = ids[t, j]`.

    A slot whose expert is not among these weights adds zero.

    Args:
        x: `[T, H]` in bfloat16 or float16.
        ids: `[T, k]` expert ids.
        weights: `[T, k]` routing weights.
        gate_up: `[E, 2I, H]` with the gate rows first, or `[E, I, H]` without gating; e4m3 or of x's type.
        down: `[E, H, I]` of the same type.
        gate_up_scale, down_scale: one for each row, for each block of 128 x 128, for each expert, or one in all.
        activation: silu, gelu, gelu_tanh, relu, relu2 or swiglu_clamped (gpt-oss).
        gate_up_bias, down_bias: one for each row of each expert.
        gate_up_input_scale, down_input_scale: static scales of one element, as `input_scale` is for `linear`.
        interleaved: the gate is in the even rows of `gate_up` and the up projection in the odd ones.
        weight_input: the routing weight scales the expert's input, as in Llama 4, and not its output.
        alpha, limit: the constants of swiglu_clamped; by default 1.702 and 7.
        expert_map: for each id, the index of its weights here, or -1.
        first_expert: without a map, the id of the first expert here.
        valid_tokens: how many tokens count, on the device. The rest are zero in a new result and untouched in `out`.
        fast_accum: as for `gemm`.
    """
    y: Tensor = EXPERTS.run(
        (
            x,
            ids,
            weights,
            gate_up,
            down,
            gate_up_scale,
            down_scale,
            gate_up_bias,
            down_bias,
            gate_up_input_scale,
            down_input_scale,
            expert_map,
            valid_tokens,
            out,
        ),
        (activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum),
    )
    return y


def check_weights(
    gate_up: View,
    down: View,
    gate_up_scale: View | None,
    down_scale: View | None,
    gate_up_bias: View | None,
    down_bias: View | None,
    gate_up_input_scale: View | None,
    down_input_scale: View | None,
    expert_map: View | None,
    *options: Any,
) -> dict[str, Any]:
    """Checks all that does not depend on the tokens, and returns those fields of a Layer."""
    activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum = options
    checks.required("gate_up", gate_up, (*checks.E4M3S, *checks.HALVES), "[E, 2I, H]")
    checks.required("down", down, (gate_up.dtype,), "[E, H, I]")
    count, hidden, inner = down.shape
    if gate_up.shape not in ((count, 2 * inner, hidden), (count, inner, hidden)):
        raise ValueError(
            f"down is {list(down.shape)}, so gate_up must be {[count, 2 * inner, hidden]}, or "
            f"{[count, inner, hidden]} without gating, not {list(gate_up.shape)}"
        )
    if count > MAX_EXPERTS:
        raise ValueError(f"gate_up has {count} experts, and the limit is {MAX_EXPERTS}")
    checks.within_limit("gate_up", 2 * hidden, 2 * inner)
    gated = gate_up.shape[1] == 2 * inner
    for name, value in (("interleaved", interleaved), ("weight_input", weight_input), ("fast_accum", fast_accum)):
        checks.flag(name, value)
    if interleaved and not gated:
        raise ValueError(f"interleaved needs gate and up rows, but gate_up {list(gate_up.shape)} has only one kind")
    alpha, limit = moe_checks.activation(activation, alpha, limit)
    moe_checks.local_experts(expert_map, first_expert)

    def projection(name: str, w: View, scale: View | None, bias: View | None, input_scale: View | None) -> Projection:
        checks.input_scale(f"{name}_input_scale", input_scale, w, scale)
        checks.floats(f"{name}_bias", bias, w.shape[:2])
        return Projection(w, checks.weight_scale(f"{name}_scale", scale, w), bias, input_scale)

    return {
        "gate_up": projection("gate_up", gate_up, gate_up_scale, gate_up_bias, gate_up_input_scale),
        "down": projection("down", down, down_scale, down_bias, down_input_scale),
        "expert_map": expert_map,
        "first_expert": first_expert,
        "activation": activation,
        "clamp": {"alpha": alpha, "limit": limit},
        "gated": gated,
        "interleaved": interleaved,
        "weight_input": weight_input,
        "fast_accum": fast_accum,
    }


def _copies(layer: Layer) -> Copies:
    """The inputs that no kernel can read as they lie. 16-bit weights may be transposed; FP8 ones may not."""
    unfit = [
        w
        for w in (layer.gate_up.w, layer.down.w)
        if not (w.runs_along(2) or (w.dtype.itemsize == 2 and w.runs_along(1)))
    ]
    if not layer.x.runs_along(1) or layer.x.byte_stride(0) >= MAX_ROW_BYTES:
        unfit.append(layer.x)
    block_scales = (each.scale for each in (layer.gate_up, layer.down) if each.blockwise)
    return {view.index: aligned_copy for view in unfit} | widened(*block_scales)


def _decodes(layer: Layer, device: Device) -> bool:
    if not layer.ids.numel or not layer.experts:
        return True  # it writes the zeros without reading any weights
    return decode.serves(layer) and decode_pays(layer, device)


def plan(
    x: View,
    ids: View,
    weights: View,
    gate_up: View,
    down: View,
    gate_up_scale: View | None,
    down_scale: View | None,
    gate_up_bias: View | None,
    down_bias: View | None,
    gate_up_input_scale: View | None,
    down_input_scale: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    out: View | None,
    *options: Any,
) -> Plan:
    """One more option than the operator has, for tests and sweeps, may force the "decode" or the "chain" path."""
    settings, path = options[: len(OPTIONS)], (*options, None)[len(OPTIONS)]
    input_scales = (gate_up_input_scale, down_input_scale)
    stored = (gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, *input_scales, expert_map)
    fields = check_weights(*stored, *settings)
    checks.required("x", x, checks.HALVES if down.dtype in checks.E4M3S else (down.dtype,), "[T, H]")
    checks.shaped("x", x, (x.shape[0], down.shape[1]))
    checks.required("ids", ids, checks.INTEGERS, "[T, k]")
    checks.shaped("ids", ids, (x.shape[0], ids.shape[1]))
    checks.within_limit("ids", ids.numel, x.shape[0])
    checks.shaped("weights", checks.required("weights", weights, checks.FLOATS, "[T, k]"), ids.shape)
    checks.one_count("valid_tokens", valid_tokens)
    dtype = checks.result_dtype(out, None, x.shape, x.dtype)
    layer = Layer(x, ids, weights, out=out or x, zero_rest=out is None, valid_tokens=valid_tokens, **fields)

    if x.device.type == "cpu":

        def compute(*tensors: Any) -> Tensor:
            used = moe_reference.used_rows(x.shape[0], tensors[-2])
            return reference.deliver(run_experts(layer, *tensors[:-1]), used, tensors[-1], dtype)

        return on_cpu(compute)

    builder = Builder(card(x.device.index), (x, ids, weights, *stored, valid_tokens, out), plan, options)
    layer = replace(layer, out=out or builder.allocate(x.shape, dtype))
    for name, projection in (("gate_up_scale", layer.gate_up), ("down_scale", layer.down)):
        if projection.blockwise:
            builder.device.check_blockwise(name)
    if x.numel:
        if copies := _copies(layer):
            return after_copying(plan, options, copies)
        decodes = _decodes(layer, builder.device) if path is None else path == "decode"
        (decode if decodes else chain).plan(builder, layer)
    return builder.finish(layer.out)


EXPERTS = Operator(
    "experts",
    plan,
    inputs="Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_scale=None, "
    "Tensor? down_scale=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? gate_up_input_scale=None, "
    "Tensor? down_input_scale=None, Tensor? expert_map=None, Tensor? valid_tokens=None",
    options='str activation="silu", bool interleaved=False, bool weight_input=False, float? alpha=None, '
    "float? limit=None, int first_expert=0, bool fast_accum=True",
    results=lambda a: [(a.x.shape, a.x.dtype)],
    operands=("x", "gate_up", "down"),
)
