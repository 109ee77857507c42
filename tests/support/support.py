"""Operands, float64 answers and checks for the tests: those of the `check` command, and a few more."""

import inspect
import os
from pathlib import Path

import pytest
import torch

from gemmsmith._tools.check.answers import (
    dequantize,
    expected_blocks,
    expected_gemm,
    expected_grouped,
    expected_quantized,
    expected_wgrad,
    group_spans,
)
from gemmsmith._tools.check.compare import ACCURATE, FAST, assert_close, assert_exact, assert_same_bits, relative_error
from gemmsmith._tools.check.memory import GUARD_ELEMENTS, bits, guarded, poison, untouched
from gemmsmith._tools.check.operands import block_scales, counts, integer_bias, integers, operand

SAMPLES = Path(__file__).with_name("samples")  # files as users hold them, which therefore never change

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INPUT_DTYPES = [(E4M3, E4M3), (E5M2, E4M3), (BF16, BF16), (F16, F16)]  # x and w

MIB = 1 << 20


def label(value):
    """A readable test id for a dtype or a shape."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple) and all(isinstance(size, int) for size in value):
        return "x".join(map(str, value))
    return None


def tolerance(dtype, fast_accum=True):
    return FAST if fast_accum and dtype.itemsize == 1 and dtype.is_floating_point else ACCURATE


# Memory


def caches_memory():
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"


def poison_freed_memory(device):
    """Make the allocator's next blocks hold NaN, rather than zeros or an earlier answer."""
    if torch.device(device).type != "cuda" or not caches_memory():
        return
    spare = [torch.empty(size, dtype=torch.int8, device=device) for size in (32 * MIB, *[MIB] * 4)]
    del spare
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == 0 and tuple(segment["segment_pool_id"]) == (0, 0):
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                # A request above 1 MiB is never served from a small segment.
                sizes += [MIB, size - MIB] if segment["segment_type"] == "small" and size > MIB else [size]
    sizes.sort(reverse=True)  # largest first, so that each request meets a block of its size and the pool does not grow
    held = [torch.empty(size, dtype=torch.int8, device=device) for size in sizes]
    for block in held:
        poison(block)


def _placed(tensor, pad=0, offset=0):
    return guarded(tensor.shape, tensor.dtype, tensor.device, pad, offset)[0].copy_(tensor)


def _every_other(tensor):
    return guarded((*tensor.shape, 1), tensor.dtype, tensor.device, pad=1)[0][..., 0].copy_(tensor)


# The same values at other strides and addresses, with NaN in the gaps.
VIEWS = {
    "transposed": lambda tensor: _placed(tensor.mT).mT if tensor.dim() > 1 else tensor,
    "aligned-pitch": lambda tensor: _placed(tensor, pad=16),
    "odd-pitch": lambda tensor: _placed(tensor, pad=3),
    "odd-address": lambda tensor: _placed(tensor, offset=1),
    "every-other": _every_other,
}


def capture(call):
    """A CUDA graph of `call`, and the result that each replay rewrites."""
    require_caching_allocator()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would also collect garbage, which is slow
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph, result


def require_caching_allocator():
    if not caches_memory():
        pytest.skip("needs the caching allocator")


def require_torchs_grouped_mm(device):
    if device == "cpu" and torch.__version__ < "2.9":
        pytest.skip("this torch has no grouped GEMM for the CPU")


# Checks


def assert_refused(operator, arguments, changes, error, name):
    """`changes` turn a good call into `error`, whose message names the argument.

    The good call goes first, so that a remembered plan cannot skip the checks. A change that is a function gets the
    good arguments and returns the bad value.
    """
    operator(**arguments)
    changed = {key: value(arguments) if inspect.isfunction(value) else value for key, value in changes.items()}
    with pytest.raises(error, match=rf"\b({name})\b"):
        operator(**arguments | changed)
