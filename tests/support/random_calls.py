"""Draws a call of any operator, with its format, sizes, counts and options, and works out its answer in float64.

Everything is drawn on the CPU, so one seed gives the same call for every device. Products are of small whole numbers,
which every accumulator sums exactly.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from moe_support import (
    ACTIVATIONS,
    FP8_ERROR,
    HALF_ERROR,
    expected_activation,
    expected_layer,
    expected_row,
    logits_with_ties,
)
from packed_support import GROUP_SIZES, I8, int8_operand, packed
from support import (
    ACCURATE,
    BF16,
    F16,
    F32,
    FAST,
    block_scales,
    expected_blocks,
    expected_grouped,
    expected_quantized,
    expected_wgrad,
    integer_bias,
    integers,
)
from target import SERVED, TARGET

import gemmsmith as gs
from gemmsmith._formats.weights import WEIGHT_ONLY

E4M3, E5M2 = TARGET.fp8
HALVES, FLOATS, INDICES = [BF16, F16], [BF16, F16, F32], [torch.int32, torch.int64]
PACKED = [each.short_name for name, each in WEIGHT_ONLY.items() if name in SERVED]
QUANTIZED = {"fp8_rowwise": E4M3, "fp8_block": E4M3, "int8_rowwise": I8}
FORMATS = ["plain", "plain", *QUANTIZED, *PACKED]


class Answer(NamedTuple):
    values: torch.Tensor
    dtype: torch.dtype
    used: torch.Tensor | None = None  # the rows that are written; by default all
    limit: float = 0  # of the relative error; zero if it is `values` rounded once


class Call(NamedTuple):
    operator: Callable
    arguments: dict
    answers: list[Answer]
    takes_out: bool = True


def maybe(value, chance=0.5):
    return value if random.random() < chance else None


def size(most, least=0):
    """Of any magnitude, and as often as not a multiple that the fast kernels take."""
    if random.random() < 0.04:
        return least
    step = random.choice([1, 1, 1, 8, 16, 64, 128])
    return max(-(-int(most ** random.random() ** 0.5) // step) * step, least)


def indices(count, *shape):
    """A few are out of range."""
    return torch.randint(-1, count + 1, shape, dtype=random.choice(INDICES))


def valid_count(rows):
    """A count, which may be absent, negative or too large, and the rows that it leaves."""
    count = maybe(torch.tensor([random.randint(-2, rows + 2)], dtype=random.choice(INDICES)))
    return count, torch.arange(rows) < (rows if count is None else count)


def group_counts(groups, rows, ends):
    """Some are empty or negative, and together they may have too few rows or too many."""
    sizes = torch.randint(-rows // 8, 2 * rows + 2, (groups,)) * (torch.rand(groups) < 0.8)
    sizes = sizes.to(random.choice(INDICES))
    return {"group_ends": sizes.cumsum(0)} if ends else {"group_sizes": sizes}


def whole(shape, dtype):
    return integers(shape, dtype, "cpu")[0]


def powers_of_two(*shape):
    return torch.randint(-2, 2, shape).exp2().to(random.choice(FLOATS))


def quantized(shape, dtype, block_rows=None, gain=1):
    """Codes, their scales, and the values that they stand for."""
    codes, scale = int8_operand(shape, "cpu", whole=True) if dtype == I8 else integers(shape, dtype, "cpu")
    if block_rows:
        scale = block_scales(codes, block_rows) * gain
        factors = scale.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
    else:
        scale = (scale if random.random() < 0.8 else torch.tensor([1 / 16])) * gain
        factors = scale[..., None]
    return codes, scale, codes.float().double() * factors


def weights(format, shape, half):
    """w, w_scale and the values."""
    if format in PACKED:
        w = packed(shape, format, half, "cpu", random.choice(GROUP_SIZES), whole=True)
        return w, None, w.expected.double()
    if format in QUANTIZED:
        return quantized(shape, QUANTIZED[format], 128 if format == "fp8_block" else None)
    return (w := whole(shape, half)), None, w.double()


def product(rows, w_rows):
    """The arguments that `gemm` and `grouped_gemm` share, and the values of x and of w."""
    format, half, k = random.choice(FORMATS), random.choice(HALVES), size(1200)
    w, w_scale, w_values = weights(format, (*w_rows, k), half)
    if format in QUANTIZED:
        dtype = E5M2 if format == "fp8_rowwise" and random.random() < 0.3 else QUANTIZED[format]
        x, x_scale, x_values = quantized((*rows, k), dtype, 1 if format == "fp8_block" else None)
    else:
        x, x_scale, x_values = weights("plain", (*rows, k), half)
    arguments = {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}
    arguments |= {"bias": maybe(integer_bias(w_rows, "cpu", random.choice(FLOATS))), "out_dtype": random.choice(FLOATS)}
    return arguments | {"fast_accum": random.random() < 0.7, "max_sms": maybe(5, 0.15)}, x_values, w_values


def plus(values, bias):
    return values if bias is None else values + bias


def gemm():
    rows = (size(700),) if random.random() < 0.8 else (random.randint(1, 4), size(60))
    a, x, w = product(rows, (size(700),))
    return Call(gs.gemm, a, [Answer(plus(x @ w.T, a["bias"]), a["out_dtype"])])


def _grouped(rows, groups, given):
    a, x, w = product(rows, (groups, size(300)))
    values, used = expected_grouped(x, w, bias=a["bias"], **given)
    if a["x"].is_floating_point():
        a["x"] = a["x"].float().masked_fill(~used[..., None], torch.nan).to(a["x"].dtype)
    return Call(gs.grouped_gemm, a | given, [Answer(values, a["out_dtype"], used)])


def stacked():
    groups, rows = random.randint(1, 9), size(900)
    return _grouped((rows,), groups, group_counts(groups, rows // groups, ends=random.random() < 0.4))


def padded():
    groups, rows = random.randint(1, 5), size(200)
    return _grouped((groups, rows), groups, maybe(group_counts(groups, rows // 2, ends=False), 0.8) or {})


def wgrad():
    groups, rows, half, dtype = random.randint(1, 6), size(900), random.choice(HALVES), random.choice(FLOATS)
    a = {name: whole((rows, size(300)), half) for name in ("dy", "x")}
    a |= group_counts(groups, rows // groups, ends=random.random() < 0.4)
    return Call(gs.grouped_gemm_wgrad, a | {"out_dtype": dtype}, [Answer(expected_wgrad(**a), dtype)])


def linear():
    """x holds only -1, 0 and 1, which quantizing keeps, so that both paths have the same answer."""
    format, half, n, k = random.choice([*QUANTIZED, *QUANTIZED, *PACKED]), random.choice(HALVES), size(700), size(1200)
    x, (w, w_scale, values) = whole((size(400), k), half).sign(), weights(format, (n, k), half)
    bias = maybe(integer_bias((n,), "cpu", half))
    answer = Answer(plus(x.double() @ values.T, bias), half, limit=FAST)
    return Call(gs.linear, {"x": x, "w": w, "w_scale": w_scale, "bias": bias}, [answer])


def _projection(format, shape, half):
    """Like `weights`, but of a size that keeps values near 1."""
    gain = max(shape[-1], 1) ** -0.5
    if format in PACKED:
        w = packed(shape, format, half, "cpu", random.choice(GROUP_SIZES), gain=gain)
        return w, None, w.expected
    if format in QUANTIZED:
        dtype = QUANTIZED[format]
        return quantized(shape, dtype, 128 if format == "fp8_block" else None, gain / (12 if dtype == I8 else 2))
    return (w := (torch.randn(shape) * gain).to(half)), None, w


def experts():
    format, half, gated = random.choice(FORMATS), random.choice(HALVES), random.random() < 0.8
    tokens, hidden, inner = size(random.choice([6, 400])), size(300), size(200)
    count, top_k = random.randint(1, 9), random.randint(1, 4)
    a = {"x": torch.randn(tokens, hidden).to(half), "ids": indices(count, tokens, top_k)}
    a |= {"weights": torch.rand(tokens, top_k).to(random.choice(FLOATS)), "weight_input": random.random() < 0.2}
    a |= {"activation": random.choice(["silu"] * 4 + ACTIVATIONS), "interleaved": gated and random.random() < 0.3}
    stored, values = {}, {}
    for name, shape in (("gate_up", (count, (1 + gated) * inner, hidden)), ("down", (count, hidden, inner))):
        stored[name], stored[f"{name}_scale"], values[name] = _projection(format, shape, half)
        a[f"{name}_bias"] = maybe(torch.randn(shape[:2]).div(2).to(half))
    (valid, used), dtype = valid_count(tokens), random.choice([half, half, F32])
    answer = Answer(expected_layer(**a, **values), dtype, used, FP8_ERROR if format in QUANTIZED else HALF_ERROR)
    return Call(gs.moe.experts, a | stored | {"valid_tokens": valid, "out_dtype": dtype}, [answer])


def _rows_of_any_size(rows, width):
    return (torch.randn(rows, width) * torch.randint(-24, 9, (rows, 1)).exp2()).to(random.choice(FLOATS))


def quantize_rowwise():
    x, dtype = _rows_of_any_size(size(200), size(5000)), random.choice([E4M3, E5M2, I8])
    a = {"x": x, "dtype": dtype} | (maybe({"scale_ub": 0.3}) or {}) | (maybe({"min_amax": 0}) or {})
    (q, scale), (valid, used) = expected_quantized(**a), valid_count(len(x))
    answers = [Answer(q.float(), dtype, used), Answer(scale, F32, used)]
    return Call(gs.quantize_rowwise, a | {"valid_rows": valid}, answers)


def quantize_blockwise():
    x, rows, floor = _rows_of_any_size(size(300, 1), size(900, 1)), random.choice([1, 128]), random.choice([0, 1 / 512])
    q, scale = expected_blocks(x, rows, E4M3, floor)
    answers = [Answer(q.float(), E4M3), Answer(scale, F32)]
    return Call(gs.quantize_blockwise, {"x": x, "block": (rows, 128), "min_amax": floor}, answers)


def _routed(operator, arguments, logits, methods):
    tokens, count = logits.shape
    options = {"top_k": random.randint(1, min(count, 8)), "method": random.choice(methods)}
    rows, (valid, used) = [expected_row(row, **options) for row in logits.tolist()], valid_count(tokens)
    ids, shares = (torch.tensor([row[i] for row in rows]).view(tokens, options["top_k"]) for i in (0, 1))
    answers = [Answer(ids, torch.int32, used), Answer(shares, F32, used, 1e-5)]
    return Call(operator, arguments | options | {"valid_tokens": valid}, answers)


def route():
    logits = logits_with_ties(size(30), size(300, 1), "cpu", random.choice(FLOATS))
    methods = ["softmax", "topk_softmax", "sigmoid", "grouped_sigmoid", "sparse_mixer"]
    return _routed(gs.route, {"logits": logits}, logits, methods)


def route_tokens():
    half, hidden = random.choice(HALVES), size(1200)
    x, w = whole((size(30), hidden), half), whole((size(200, 1), hidden), half) / 32
    logits = (x.double() @ w.double().T).to(half)
    return _routed(gs.moe.route_tokens, {"x": x, "router_weight": w}, logits, ["softmax", "topk_softmax", "sigmoid"])


def sort_pairs():
    count, tokens, top_k = size(300, 1), size(4000), random.randint(1, 8)
    ids, (valid, used) = indices(count, tokens, top_k), valid_count(tokens)
    kept = ((ids >= 0) & (ids < count) & used[:, None]).flatten()
    order = ids.flatten().where(kept, count).argsort(stable=True)
    fields = [
        Answer(ids.flatten()[kept].bincount(minlength=count), torch.int32),
        Answer(kept.sum()[None], torch.int32),
        Answer(order // top_k, torch.int32, kept[order]),
        Answer(ids.flatten()[order], torch.int32, kept[order]),
        Answer(order.argsort().where(kept, -1).view(ids.shape), torch.int32, used),
    ]
    return Call(gs.moe.sort_pairs, {"ids": ids, "experts": count, "valid_tokens": valid}, fields, takes_out=False)


def _picked(source, index):
    """Zeros where the index is out of range."""
    padded = torch.cat([source.double(), source.new_zeros(1, source.shape[1])])
    return padded[index]


def gather():
    x, rows, dtype = whole((size(300), size(3000)), random.choice(FLOATS)), size(300), random.choice(FLOATS)
    index, scale, (valid, used) = indices(len(x), rows), powers_of_two(rows), valid_count(rows)
    a = {"x": x, "index": index, "scale": scale, "valid_rows": valid, "out_dtype": dtype}
    return Call(gs.moe.gather, a, [Answer(_picked(x, index) * scale[:, None], dtype, used)])


def activate():
    gate, up = torch.randn(2, size(300), size(3000)).mul(3).to(random.choice(FLOATS))
    a, dtype = {"gate": gate, "up": maybe(up, 0.8), "activation": random.choice(ACTIVATIONS)}, random.choice(FLOATS)
    valid, used = valid_count(len(gate))
    answer = Answer(expected_activation(**a), dtype, used, 1e-5 if dtype == F32 else ACCURATE)
    return Call(gs.moe.activate, a | {"valid_rows": valid, "out_dtype": dtype}, [answer])


def combine():
    y, dtype, tokens = whole((size(300), size(2000)), random.choice(HALVES)), random.choice(FLOATS), size(200)
    positions, (valid, used) = indices(len(y), tokens, random.randint(1, 9)), valid_count(tokens)
    shares = powers_of_two(*positions.shape)
    a = {"y": y, "positions": positions, "weights": shares, "valid_tokens": valid, "out_dtype": dtype}
    return Call(gs.moe.combine, a, [Answer((_picked(y, positions) * shares[..., None]).sum(1), dtype, used)])


def scatter_add():
    y = whole((size(600), size(2000)), random.choice(HALVES))
    out = whole((size(200), y.shape[1]), random.choice(FLOATS))
    index, scale, (valid, used) = indices(len(out), len(y)), powers_of_two(len(y)), valid_count(len(y))
    kept = used & (index >= 0) & (index < len(out))
    answer = Answer(out.double().index_add(0, index[kept], (y.double() * scale[:, None])[kept]), out.dtype)
    a = {"y": y, "index": index, "scale": scale, "valid_rows": valid, "out": out}
    return Call(gs.moe.scatter_add, a, [answer], takes_out=False)


PRODUCTS = [gemm, stacked, padded, wgrad, linear, experts]
STAGES = [quantize_rowwise, quantize_blockwise, route, route_tokens, sort_pairs, gather, activate, combine, scatter_add]


def draw(kind, seed):
    random.seed(f"{kind.__name__} {seed}")
    torch.manual_seed(seed)
    return kind()
