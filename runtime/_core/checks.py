"""Argument checks that several operators share. Each names the argument, what came and what is needed."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from .view import View, ceil_div
from .vocabulary import BLOCK

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3S, E5M2S = (E4M3, torch.float8_e4m3fnuz), (E5M2, torch.float8_e5m2fnuz)  # a GPU takes one of each
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INTEGERS = (torch.int32, torch.int64)
QUANTIZED = (*E4M3S, torch.int8)  # weights whose inputs are quantized to the same type
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes

MAX_SIZE = 2**31 - 2**16  # of one dimension; kernels count rows and columns in 32 bits
MAX_GROUPS = 65536
MAX_INT8_K = 2**17 - 1  # so that no sum overflows 32 bits
MIN_AMAX = 1 / 512  # the usual floor under the maximum of a row that is quantized


def dtype_in(name: str, dtype: Any, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {dtype!r}")


def required(name: str, view: View | None, dtypes: Collection[torch.dtype], dims: str) -> View:
    """`dims` spells the shape, as in "[N, K]" or "[..., K]"."""
    if view is None:
        raise TypeError(f"{name} must be a tensor, not None")
    dtype_in(name, view.dtype, dtypes)
    rank = dims.count(",") + 1
    if len(view.shape) < rank - 1 if "..." in dims else len(view.shape) != rank:
        raise ValueError(f"{name} must be shaped {dims}, not {list(view.shape)}")
    return view


def shaped(name: str, view: View, shape: tuple[int, ...]) -> None:
    if view.shape != shape:
        raise ValueError(f"{name} must be shaped {list(shape)}, not {list(view.shape)}")


def within_limit(name: str, *sizes: int) -> None:
    if max(sizes) > MAX_SIZE:
        raise ValueError(f"{name} has a dimension of {max(sizes)}, and the limit is {MAX_SIZE}")


def summable(name: str, w: View) -> None:
    if w.dtype == torch.int8 and w.shape[-1] > MAX_INT8_K:
        raise ValueError(f"{name} has K = {w.shape[-1]}, and the limit for exact sums of int8 is {MAX_INT8_K}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def choice(name: str, value: Any, allowed: Collection[str]) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a float, not {value!r}")
    if not abs(value) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return float(value)


def only_for(takers: Sequence[str], chosen: str, **options: Any) -> None:
    """Refuses the options of another method or activation."""
    for name, value in options.items():
        if value is not None and chosen not in takers:
            raise ValueError(f"{name} applies only to {' and '.join(takers)}, not to {chosen}")


def gemm_options(fast_accum: Any, instance: Any, max_sms: Any) -> None:
    flag("fast_accum", fast_accum)
    if instance is not None and not isinstance(instance, str):
        raise TypeError(f"instance must be an instance's name, not {instance!r}")
    if max_sms is not None:
        whole("max_sms", max_sms, 1)


def output(name: str, out: View, shape: tuple[int, ...], dtypes: Collection[torch.dtype]) -> None:
    dtype_in(name, out.dtype, dtypes)
    shaped(name, out, shape)
    if out.overlaps_itself:
        raise ValueError(f"{name} must not overlap itself, as strides {list(out.strides)} make it")


def result_dtype(out: View | None, out_dtype: Any, shape: tuple[int, ...], default: torch.dtype) -> torch.dtype:
    if out_dtype is not None:
        dtype_in("out_dtype", out_dtype, FLOATS)
    if out is None:
        return out_dtype or default
    output("out", out, shape, FLOATS)
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    return out.dtype


def scale(
    name: str, view: View | None, rows: tuple[int, ...], per_group: bool = False, others: str = ""
) -> View | None:
    """A scale for each of `rows`, for each group or for the whole tensor, as a view shaped `rows`."""
    if view is None:
        return None
    dtype_in(name, view.dtype, FLOATS)
    if view.shape in (rows, (*rows, 1)):
        return view.reshaped(rows, view.strides[: len(rows)])
    if view.numel == 1:
        return view.reshaped(rows, (0,) * len(rows))
    if per_group and view.shape in (rows[:1], (rows[0], 1), (rows[0], 1, 1)):
        return view.reshaped(rows, (view.strides[0], 0))
    grouped = f", {list(rows[:1])}" if per_group else ""
    raise ValueError(
        f"{name} must be shaped {list(rows)}, {[*rows, 1]}{grouped}{others} or hold one element, not {list(view.shape)}"
    )


def block_shape(shape: Sequence[int], block_rows: int) -> tuple[int, ...]:
    """The shape of a tensor's scales, for blocks of 1 or 128 rows."""
    rows = tuple(shape[:-1]) if block_rows == 1 else (*shape[:-2], ceil_div(shape[-2], BLOCK))
    return (*rows, ceil_div(shape[-1], BLOCK))


def is_blockwise(scale: Any, w: Any) -> bool:
    """Takes views or tensors. One block for a whole matrix is a scale for the tensor, and none is one for each row."""
    return (
        scale is not None
        and w.dtype in E4M3S
        and tuple(scale.shape) == block_shape(w.shape, BLOCK)
        and tuple(scale.shape[-2:]) not in ((1, 1), (0, 1))
    )


def weight_scale(name: str, view: View | None, w: View) -> View | None:
    """Shaped as the rows of `w`, or with one more dimension if it holds block scales."""
    if view and is_blockwise(view, w):
        dtype_in(name, view.dtype, FLOATS)
        return view
    in_blocks = f", {list(block_shape(w.shape, BLOCK))} for blocks of {BLOCK}" if w.dtype in E4M3S else ""
    return scale(name, view, w.shape[:-1], len(w.shape) == 3, in_blocks)


def x_scale(view: View | None, x: View, blockwise: bool, w_scale: str = "w_scale") -> View | None:
    if not blockwise:
        return scale("x_scale", view, x.shape[:-1])
    dtype_in("x beside block scales", x.dtype, E4M3S)
    if view is None or view.shape != block_shape(x.shape, 1):
        raise ValueError(
            f"{w_scale} holds block scales, so x_scale must be shaped {list(block_shape(x.shape, 1))}, "
            f"not {view and list(view.shape)}"
        )
    dtype_in("x_scale", view.dtype, FLOATS)
    return view


def floats(name: str, view: View | None, shape: tuple[int, ...]) -> None:
    if view is not None:
        dtype_in(name, view.dtype, FLOATS)
        shaped(name, view, shape)


def _one_element(name: str, view: View, dtypes: Collection[torch.dtype]) -> None:
    dtype_in(name, view.dtype, dtypes)
    if view.numel != 1:
        raise ValueError(f"{name} must hold one element, not {list(view.shape)}")


def one_count(name: str, view: View | None) -> None:
    if view is not None:
        _one_element(name, view, INTEGERS)


def input_scale(name: str, view: View | None, w: View, w_scale: View | None) -> None:
    if view is not None:
        if is_blockwise(w_scale, w):
            raise ValueError(f"{name} is one scale for all inputs, but beside block scales each block has its own")
        _one_element(name, view, FLOATS)
        if w.dtype.itemsize != 1:
            raise ValueError(f"{name} needs FP8 or int8 weights, because inputs to {w.dtype} weights are not quantized")


def pair(out: Any, names: str = "(q, scale)") -> tuple[Any, Any]:
    """The two tensors of `out=`, or None twice."""
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2 or not all(isinstance(each, torch.Tensor) for each in out):
        raise TypeError(f"out must be a pair of tensors {names}, not {type(out).__name__}")
    return out[0], out[1]


def split_limit(scale_ub: Any) -> tuple[Any, Any]:
    """scale_ub as a tensor argument and as an option; one of them is None."""
    return (scale_ub, None) if isinstance(scale_ub, torch.Tensor) else (None, scale_ub)


def amax_limit(tensor: View | None, number: Any) -> dict[str, Any]:
    """Checks scale_ub, and returns the row kernels' parameters for it."""
    if tensor is not None:
        _one_element("scale_ub", tensor, FLOATS)
        return {"amax_limit_tensor": {"data": tensor.address, "type": tensor.dtype}}
    if number is None:
        return {"amax_limit": math.inf}
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise TypeError(f"scale_ub must be a float or a tensor, not {number!r}")
    if not number > 0:
        raise ValueError(f"scale_ub must be above zero, not {number}")
    return {"amax_limit": number if number <= torch.finfo(torch.float32).max else math.inf}


def largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else 127


def amax_floor(min_amax: Any, dtype: torch.dtype) -> float:
    """Checks min_amax, and raises it so far that the scale is a normal number, which has a finite reciprocal."""
    if number("min_amax", min_amax) < 0:
        raise ValueError(f"min_amax must not be negative, as {min_amax} is")
    return max(float(min_amax), torch.finfo(torch.float32).tiny * largest(dtype))
