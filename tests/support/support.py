"""Operands, float64 answers and checks for the tests. Nothing here uses the package under test."""

import inspect
import itertools
import math
import os
from pathlib import Path

import pytest
import torch

SAMPLES = Path(__file__).with_name("samples")  # files as users hold them, which therefore never change

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INPUT_DTYPES = [(E4M3, E4M3), (E5M2, E4M3), (BF16, BF16), (F16, F16)]  # x and w

ACCURATE = 0.003  # relative error with float32 accumulation
FAST = 0.005  # and with the narrow FP8 accumulator, on normal inputs

MIB = 1 << 20
GUARD_ELEMENTS = 4096


def label(value):
    """A readable test id for a dtype or a shape."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple) and all(isinstance(size, int) for size in value):
        return "x".join(map(str, value))
    return None


# Operands


def operand(shape, dtype, device, positive=False):
    """Normal values, and a float32 scale for each row."""
    values = torch.randn(shape, device=device)
    return (values.abs() if positive else values).to(dtype), torch.rand(shape[:-1], device=device) + 0.5


def integers(shape, dtype, device):
    """Small whole values and power-of-two scales: every accumulator sums them exactly, so each bit can be checked."""
    values = torch.randint(-2, 3, shape, dtype=F32).to(dtype)
    return values.to(device), torch.randint(-2, 2, shape[:-1], dtype=F32).exp2().to(device)


def block_scales(values, rows):
    """A power of two for each block of `rows` x 128."""
    *leading, height, width = values.shape
    return torch.randint(-2, 2, (*leading, -(-height // rows), -(-width // 128)), dtype=F32).exp2().to(values.device)


def integer_bias(shape, device, dtype=F32):
    """A bias that keeps a product of `integers` exact in float32."""
    return torch.randint(-60, 61, shape, dtype=F32).div(4).to(dtype).to(device)


def counts(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def tolerance(dtype, fast_accum=True):
    return FAST if fast_accum and dtype.itemsize == 1 and dtype.is_floating_point else ACCURATE


# Memory


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])


def poison(tensor):
    """Set every bit, which is a NaN in each floating type."""
    bits(tensor).fill_(-1)
    return tensor


def untouched(tensor):
    return bool((bits(tensor) == -1).all())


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


def guarded(shape, dtype, device, pad=0, offset=0):
    """A poisoned output between guard bands, and a function that asserts that the bands are intact.

    `pad` adds that many guard elements after each row; `offset` moves the output off its aligned address.
    """
    *leading, width = shape
    start, size = GUARD_ELEMENTS + offset, math.prod(leading) * (width + pad)
    buffer = poison(torch.empty(start + size + GUARD_ELEMENTS, dtype=dtype, device=device))
    rows = buffer[start : start + size].view(*leading, width + pad)

    def check_guards():
        bands = {"before": buffer[:start], "after": buffer[start + size :], "between the rows of": rows[..., width:]}
        intact = torch.stack([(bits(band) == -1).all() for band in bands.values()]).tolist()  # in one wait for the GPU
        for place, is_intact in zip(bands, intact, strict=True):
            assert is_intact, f"written {place} the output"

    return rows[..., :width], check_guards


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


# Answers


def dequantize(values, scale=None):
    values = values.float().double()
    if scale is None:
        return values
    if scale.dim() == values.dim() and scale.numel() > 1 and scale.shape != (*values.shape[:-1], 1):  # of blocks
        rows = scale if scale.shape[-2] == values.shape[-2] else scale.repeat_interleave(128, -2)
        return values * rows.repeat_interleave(128, -1)[..., : values.shape[-2], : values.shape[-1]].double()
    return values * scale.double().reshape(() if scale.numel() == 1 else (*values.shape[:-1], 1))


def expected_gemm(x, w, x_scale=None, w_scale=None, bias=None):
    product = dequantize(x, x_scale) @ dequantize(w, w_scale).T
    return product if bias is None else product + bias.double()


def group_spans(rows, group_sizes=None, group_ends=None):
    """Each group's first row and end, after clamping."""
    if group_sizes is not None:
        ends = itertools.accumulate(max(size, 0) for size in group_sizes.tolist())
    else:
        ends = itertools.accumulate((max(end, 0) for end in group_ends.tolist()), max)
    return list(itertools.pairwise([0, *(min(end, rows) for end in ends)]))


def expected_grouped(x, w, x_scale=None, w_scale=None, *, group_sizes=None, group_ends=None, bias=None):
    """The product of a stacked or padded x, zero in the rows of no group, and a mask of the rows of some group."""
    rows = x.shape[-2]
    if x.dim() == 2:
        parts = [slice(*span) for span in group_spans(rows, group_sizes, group_ends)]
    else:
        valid = [rows] * len(w) if group_sizes is None else group_sizes.tolist()
        parts = [(group, slice(0, min(max(size, 0), rows))) for group, size in enumerate(valid)]
    x = dequantize(x, x_scale)
    answer = x.new_zeros(*x.shape[:-1], w.shape[1])
    used = torch.zeros(x.shape[:-1], dtype=torch.bool, device=x.device)
    for group, part in enumerate(parts):
        if isinstance(part, tuple) or part.start < part.stop:
            own = [None if tensor is None else tensor[group] for tensor in (w_scale, bias)]
            answer[part] = expected_gemm(x[part], w[group], None, *own)
            used[part] = True
    return answer, used


def expected_wgrad(dy, x, *, group_sizes=None, group_ends=None):
    spans = group_spans(len(x), group_sizes, group_ends)
    dy, x = dy.double(), x.double()
    answer = x.new_zeros(len(spans), dy.shape[1], x.shape[1])
    for group, (start, end) in enumerate(spans):
        if start < end:
            answer[group] = dy[start:end].T @ x[start:end]
    return answer


def expected_quantized(x, dtype=E4M3, scale_ub=math.inf, min_amax=1 / 512):
    """The documented formula. It runs on the CPU, where a division is never a product with a reciprocal."""
    values, largest = x.cpu().float(), 127 if dtype == torch.int8 else torch.finfo(dtype).max
    amax = values.abs().amax(-1) if x.shape[-1] else values.new_zeros(x.shape[:-1])
    scale = (amax.clamp(max=float(scale_ub)).clamp(min=min_amax) / torch.full_like(amax, largest)).clamp(min=2**-126)
    q = (values / scale[..., None]).clamp(-largest, largest)
    return (q.round().nan_to_num(0) if dtype == torch.int8 else q).to(dtype).to(x.device), scale.to(x.device)


def expected_blocks(x, rows, **options):
    """The same formula for each block of `rows` x 128."""
    q, scale = torch.empty(x.shape, dtype=E4M3), torch.empty(block_scales(x, rows).shape)
    for band in [slice(None)] if rows == 1 else range(scale.shape[-2]):
        for block in range(scale.shape[-1]):
            part = (
                ...,
                band if rows == 1 else slice(rows * band, rows * (band + 1)),
                slice(128 * block, 128 * (block + 1)),
            )
            values = x[part].cpu()
            codes, scale[..., band, block] = expected_quantized(values if rows == 1 else values.flatten(-2), **options)
            q[part] = codes.view(values.shape)
    return q.to(x.device), scale.to(x.device)


# Checks


def relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`. NaN, which is below no limit, if either holds one."""
    assert actual.shape == expected.shape
    difference, size = float((actual.double() - expected.double()).norm()), float(expected.double().norm())
    if size == 0:
        return math.inf if difference else 0.0
    return difference / size


def assert_close(actual, expected, limit):
    """For results of a few hundred elements or more; check smaller ones with `integers` and `assert_exact`."""
    assert relative_error(actual, expected) < limit
    worst = float((actual.double() - expected).abs().max())  # a norm would hide one wrong element among millions
    assert worst <= 4 * limit * float(expected.abs().max())


def assert_exact(actual, expected):
    """`actual` is `expected`, rounded once."""
    assert actual.shape == expected.shape
    _assert_nowhere(actual != expected.to(actual.dtype), actual, expected)


def assert_same_bits(actual, expected):
    """Any NaN equals any other."""
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
    both_nan = actual.float().isnan() & expected.float().isnan()
    _assert_nowhere((bits(actual) != bits(expected)) & ~both_nan, actual, expected)


def _assert_nowhere(wrong, actual, expected):
    if wrong.any():
        places = wrong.nonzero()
        first, last = tuple(places[0].tolist()), tuple(places[-1].tolist())
        pytest.fail(
            f"{len(places)} elements of {list(wrong.shape)} differ, from {first} to {last}; "
            f"the first is {actual[first].float().item()}, not {expected[first].float().item()}"
        )


def assert_refused(operator, arguments, changes, error, name):
    """`changes` turn a good call into `error`, whose message names the argument.

    The good call goes first, so that a remembered plan cannot skip the checks. A change that is a function gets the
    good arguments and returns the bad value.
    """
    operator(**arguments)
    changed = {key: value(arguments) if inspect.isfunction(value) else value for key, value in changes.items()}
    with pytest.raises(error, match=rf"\b({name})\b"):
        operator(**arguments | changed)
