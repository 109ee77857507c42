"""The three products of a projection that is trained in FP8, from operands that are already quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.device import HOPPER, card
from ..._core.plan import Builder, Plan, Request, call, on_cpu
from ..._core.view import View
from ..quantize.row_blocks import RowBlocks
from ..quantize.two_layouts import Quantized
from ..results import deliver
from . import reference
from .blocked import add_blocked_wgrad
from .plan import plan_dense, plan_grouped

PRECISIONS = ("fp8",)


def check_precision(precision: Any, **excluded: Any) -> None:
    """`excluded` are the arguments that only quantized operands have."""
    checks.choice("precision", precision, PRECISIONS)
    for name, value in excluded.items():
        if value is not None:
            raise ValueError(f'precision="{precision}" quantizes the operands itself, so {name} must be None')


def in_16_bits(x: Any) -> tuple[Any, torch.dtype | None]:
    """The activations as the quantizers read them, and the type of the result if that is not theirs."""
    if not isinstance(x, Tensor) or x.dtype != torch.float32:
        return x, None
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type)), None
    return x.bfloat16(), torch.float32


def has_kernels(place: torch.device) -> bool:
    return place.type != "cuda" or card(place.index).arch == HOPPER


def in_steps(first: View, compute: Callable[..., Any]) -> Plan:
    """A plan that calls other plans, and so serves the CPU and the GPU alike."""
    if not has_kernels(first.device):
        device = card(first.device.index)
        raise RuntimeError(
            f"training in FP8 needs a Hopper GPU ({HOPPER}), and {device.name} runs {device.arch}; "
            "train in 16 bits there, with precision=None"
        )
    return lambda tensors, _: compute(*tensors)


def project(
    x: Quantized,
    w: Quantized,
    dtype: torch.dtype | None,
    *,
    bias: Tensor | None = None,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    out: Tensor | None = None,
    instance: str | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """`x @ w.mT`, for the forward pass or, with transposed weights, for the gradient of the input."""
    factors, options = (x.codes, w.codes, x.scales, w.scales, bias), (dtype, False, instance, max_sms)
    if w.codes.dim() == 2:
        y: Tensor = call(plan_dense, (*factors, out), options)
    else:
        y = call(plan_grouped, (*factors, sizes, ends, out), options)
    return y


def _plan_wgrad(
    request: Request,
    a: View,
    a_scales: View,
    b: View,
    b_scales: View,
    padded_sizes: View | None,
    out: View | None,
    dtype: torch.dtype,
    accumulate: bool,
    instance: str | None,
    max_sms: int | None,
    shared_scales: bool,
) -> Plan:
    shape = (padded_sizes.numel if padded_sizes else 1, a.shape[1], b.shape[1])

    def hand_over(result: Tensor, out: Tensor | None) -> Tensor:
        return deliver(result + out if accumulate and out is not None else result, None, out, dtype)

    if a.device.type == "cpu":
        return on_cpu(lambda *tensors: hand_over(reference.blocked_wgrad(*tensors[:-1]), tensors[-1]))
    if not a.shape[0] or 0 in shape:
        return lambda tensors, _: hand_over(tensors[1].new_zeros(shape), tensors[-1])
    builder = Builder(request)
    out = out or builder.allocate(shape, dtype)
    choice: Any = {"accumulate": accumulate, "follows": False, "max_sms": max_sms, "instance": instance}
    add_blocked_wgrad(builder, a, a_scales, b, b_scales, padded_sizes, out, shared_scales=shared_scales, **choice)
    return builder.finish(out)


def weight_gradient(
    dy: Quantized,
    x: Quantized,
    blocks: RowBlocks,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    transposed: bool = False,
    shared_scales: bool = True,
    out: Tensor | None = None,
    accumulate: bool = False,
    instance: str | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """`[G, N, K]`, or `[G, K, N]` if `transposed`, from operands in blocks of rows. `shape` ends in N and K.

    `shared_scales` says that `x` was quantized as an activation.
    """
    operands = [[part[:, :size] for part in each] for each, size in zip((dy, x), shape[-2:], strict=True)]
    first, second = operands[::-1] if transposed else operands
    options = (dtype, accumulate, instance, max_sms, shared_scales and not transposed)
    dw: Tensor = call(_plan_wgrad, (*first, *second, blocks.padded_sizes, out), options)
    return dw
