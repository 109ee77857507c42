"""The stages that make a GEMM's input, a row at a time: gather and activate. Both may quantize it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Launch, Plan, Request, on_cpu
from ..._core.public import public
from ..._core.view import View
from ..._dispatch.operator import Layout, Operator
from ..._families import rows
from ..._formats.activations import checked_activation
from ..quantize.reference import quantize_rowwise
from ..results import deliver, used_rows
from . import reference

OUTPUTS = (*checks.FLOATS, *checks.QUANTIZED)


@public("gemmsmith.moe")
def gather(
    x: Tensor,
    index: Tensor,
    scale: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    scale_ub: Tensor | float | None = None,
    min_amax: float | None = None,
    valid_rows: Tensor | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Any:
    """Returns `x[index] * scale[:, None]`, rounded once. An index out of range gives a row of zeros.

    Args:
        x: `[T, H]` in bfloat16, float16 or float32.
        index: `[R]` in int32 or int64.
        scale: `[R]`.
        out_dtype: x's by default. With e4m3 or int8 the result is `(q, scale)`, as from `quantize_rowwise`.
        scale_ub: if quantizing, a cap on each row's largest magnitude.
        min_amax: if quantizing, a floor under it; 1/512 by default.
        valid_rows: how many rows count, on the device. The others are zero in a new result and untouched in `out`.
        out: a tensor, or a `(q, scale)` pair, to write to.
    """
    limit, number = checks.split_limit(scale_ub)
    return GATHER.run((x, index, scale, limit, valid_rows, *_outputs(out)), (out_dtype, number, min_amax))


@public("gemmsmith.moe")
def activate(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    scale_ub: Tensor | float | None = None,
    min_amax: float | None = None,
    valid_rows: Tensor | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Any:
    """Returns `activation(gate) * up`, computed in float32. The last five arguments are those of `gather`.

    Args:
        gate: `[R, I]` in bfloat16, float16 or float32.
        up: like `gate`; the two may be views of one tensor.
        activation: `silu`, `gelu`, `gelu_tanh`, `relu`, `relu2`, or one that clamps. With `g = min(gate, limit)` and
            `u = clamp(up, -limit, limit)`, gpt-oss's `swiglu_clamped` is `g * sigmoid(alpha * g) * (u + 1)`, and
            DeepSeek-V4's `silu_clamped` is `silu(g) * u`.
        alpha: for `swiglu_clamped`; 1.702 by default.
        limit: by default 7 for `swiglu_clamped` and 10 for `silu_clamped`.
    """
    bound, number = checks.split_limit(scale_ub)
    options = (out_dtype, number, activation, alpha, limit, min_amax)
    return ACTIVATE.run((gate, up, bound, valid_rows, *_outputs(out)), options)


def _outputs(out: Any) -> tuple[Tensor | None, Tensor | None]:
    if out is None or isinstance(out, Tensor):
        return out, None
    return checks.pair(out, "(q, scale), or one tensor")


@dataclass
class _Sink:
    """The arguments that say what becomes of the computed rows."""

    shape: tuple[int, ...]
    default: torch.dtype
    scale_ub: View | None
    valid_rows: View | None
    out: View | None
    out_scale: View | None
    out_dtype: Any
    scale_ub_number: Any
    min_amax: Any

    def __post_init__(self) -> None:
        if self.out_dtype is not None:
            checks.dtype_in("out_dtype", self.out_dtype, OUTPUTS)
        if self.out and self.out_scale:
            checks.output("out[0]", self.out, self.shape, checks.QUANTIZED)
            checks.output("out[1]", self.out_scale, self.shape[:1], (torch.float32,))
        elif self.out:
            checks.output("out", self.out, self.shape, checks.FLOATS)
        if self.out and self.out_dtype not in (None, self.out.dtype):
            raise ValueError(f"out_dtype is {self.out_dtype}, but out is {self.out.dtype}")
        self.dtype = self.out.dtype if self.out else self.out_dtype or self.default
        self.limit = checks.amax_limit(self.scale_ub, self.scale_ub_number)
        if self.dtype in checks.QUANTIZED:
            floor = checks.MIN_AMAX if self.min_amax is None else self.min_amax
            self.limit["min_amax"] = checks.amax_floor(floor, self.dtype)
        else:
            quantizing = {"scale_ub": self.scale_ub or self.scale_ub_number, "min_amax": self.min_amax}
            checks.only_for(["a result in e4m3 or int8"], f"one in {self.dtype}", **quantizing)
        checks.one_count("valid_rows", self.valid_rows)

    def cpu_plan(self, source: Callable[..., Tensor]) -> Plan:
        def compute(*tensors: Any) -> Any:
            *inputs, limit, valid, out, out_scale = tensors
            values, used = source(*inputs), used_rows(self.shape[0], valid)
            if self.dtype not in checks.QUANTIZED:
                return deliver(values, used, out, self.dtype)
            scale_ub = self.scale_ub_number if limit is None else limit
            q, scale = quantize_rowwise(values, self.dtype, scale_ub, self.limit["min_amax"])
            return deliver(q, used, out, self.dtype), deliver(scale, used, out_scale, torch.float32)

        return on_cpu(compute)

    def gpu_plan(self, builder: Builder, launch: Callable[..., Launch]) -> Plan:
        results = [self.out or builder.allocate(self.shape, self.dtype)]
        if self.dtype in checks.QUANTIZED:
            results.append(self.out_scale or builder.allocate(self.shape[:1], torch.float32))
        if self.shape[0]:
            builder.launches.append(
                launch(*results, limit=self.limit, valid_rows=self.valid_rows, zero_rest=not self.out)
            )
        return builder.finish(*results)


def plan_gather(
    request: Request,
    x: View,
    index: View,
    scale: View | None,
    scale_ub: View | None,
    valid_rows: View | None,
    out: View | None,
    out_scale: View | None,
    out_dtype: Any,
    scale_ub_number: Any,
    min_amax: Any,
) -> Plan:
    checks.required("x", x, checks.FLOATS, "[T, H]")
    checks.within_limit("x", 2 * x.shape[1])
    checks.required("index", index, checks.INTEGERS, "[R]")
    checks.floats("scale", scale, index.shape)
    shape = (index.numel, x.shape[1])
    sink = _Sink(shape, x.dtype, scale_ub, valid_rows, out, out_scale, out_dtype, scale_ub_number, min_amax)
    if x.device.type == "cpu":
        return sink.cpu_plan(reference.gather)
    builder = Builder(request)
    return sink.gpu_plan(builder, partial(rows.gather, builder.device, x, index, factor=scale))


def plan_activate(
    request: Request,
    gate: View,
    up: View | None,
    scale_ub: View | None,
    valid_rows: View | None,
    out: View | None,
    out_scale: View | None,
    out_dtype: Any,
    scale_ub_number: Any,
    activation: Any,
    alpha: Any,
    limit: Any,
    min_amax: Any,
) -> Plan:
    checks.required("gate", gate, checks.FLOATS, "[R, I]")
    checks.within_limit("gate", 2 * gate.shape[1])
    if up:
        checks.dtype_in("up", up.dtype, (gate.dtype,))
        checks.shaped("up", up, gate.shape)
    checked = checked_activation(activation, alpha, limit)
    sink = _Sink(gate.shape, gate.dtype, scale_ub, valid_rows, out, out_scale, out_dtype, scale_ub_number, min_amax)
    if gate.device.type == "cpu":
        return sink.cpu_plan(partial(reference.activate, activation=checked))
    builder = Builder(request)
    launch = partial(rows.activate, builder.device, gate, up, activation=checked)
    return sink.gpu_plan(builder, launch)


def _results(shape: tuple[int, ...], dtype: torch.dtype) -> list[Layout]:
    return [(shape, dtype), (shape[:1], torch.float32)] if dtype.itemsize == 1 else [(shape, dtype)]


_SINK = "ScalarType? out_dtype=None, float? scale_ub_number=None"
GATHER = Operator(
    "gather",
    plan_gather,
    inputs="Tensor x, Tensor index, Tensor? scale=None, Tensor? scale_ub=None, Tensor? valid_rows=None",
    options=f"{_SINK}, float? min_amax=None",
    outputs=("out", "out_scale"),
    results=lambda a: _results((a.index.shape[0], a.x.shape[1]), a.out_dtype or a.x.dtype),
    returns="Tensor[]",
)
ACTIVATE = Operator(
    "activate",
    plan_activate,
    inputs="Tensor gate, Tensor? up=None, Tensor? scale_ub=None, Tensor? valid_rows=None",
    options=f'{_SINK}, str activation="silu", float? alpha=None, float? limit=None, float? min_amax=None',
    outputs=("out", "out_scale"),
    results=lambda a: _results(a.gate.shape, a.out_dtype or a.gate.dtype),
    returns="Tensor[]",
)
