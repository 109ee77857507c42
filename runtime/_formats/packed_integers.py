"""Integer weights as AWQ, GPTQ and compressed-tensors store them: several unsigned codes in each int32.

Each reader takes one matrix or a stack of them, on any device. `group_size` is None or -1 for a scale per channel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.view import ceil_div
from . import layout, sources
from .packed_weight import PackedWeight
from .sources import check_tensor
from .weights import weight_only_named

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its eight columns


class Integers(NamedTuple):
    """`(code - zero_point) * scale`, with a row of each tensor for each output, so that they stack and slice."""

    codes: Tensor  # [..., N, ceil(K * bits / 8)] in uint8, the even code in the low half
    scale: Tensor  # [..., N, groups]
    zero_point: Tensor  # [..., N, groups] in int16
    bits: int
    k: int
    group_size: int | None

    def pack(self, dtype: torch.dtype | None = None) -> PackedWeight:
        """`dtype` is that of the activations."""
        size, scale, zero_point = kernel_group_size(self.group_size), self.scale, self.zero_point
        if size and self.group_size and size < self.group_size:
            scale, zero_point = (
                each.repeat_interleave(self.group_size // size, -1)[..., : ceil_div(self.k, size)]
                for each in (scale, zero_point)
            )
        scheme = sources.scheme_of(weight_only_named("bits", f"int{self.bits}"), self.k, size)
        middle = 1 << self.bits - 1

        def read(index: layout.Index) -> tuple[Tensor, Tensor]:
            signed = (_split(self.codes[index], self.bits, self.k) - middle).view(torch.int8)
            return signed, zero_point[index].float() - middle

        return PackedWeight._blank()._take(sources._scaled(self.codes.shape[:-1], scheme, scale, dtype, read))


def kernel_group_size(group_size: int | None) -> int | None:
    """The largest group of the kernels that divides this one."""
    if group_size is None:
        return None
    if not (sizes := [each for each in (32, 64, 128) if group_size > 0 and group_size % each == 0]):
        raise ValueError(f"the group size must be a multiple of 32, not {group_size}")
    return sizes[-1]


def _group_size(group_size: int | None, k: int) -> int | None:
    size = None if group_size is None or group_size == -1 or group_size >= k else group_size
    kernel_group_size(size)
    return size


def _check_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"integer weights must have 4 or 8 bits, not {bits}")


def _bytes(words: Tensor) -> Tensor:
    return words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def _split(packed: Tensor, bits: int, count: int) -> Tensor:
    return (layout.split_nibbles(packed) if bits == 4 else packed)[..., :count]


def _join(codes: Tensor, bits: int) -> Tensor:
    return layout.join_nibbles(codes) if bits == 4 else codes


def _middle(scale: Tensor, bits: int) -> Tensor:
    """The zero points of symmetric weights."""
    return torch.full_like(scale, 1 << bits - 1, dtype=torch.int16)


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> Integers:
    """`qweight` is `[..., K, N / 8]`, `scales` `[..., groups, N]` and `qzeros` `[..., groups, N / 8]`."""
    sources.check_tensors(qweight=qweight, scales=scales, qzeros=qzeros)
    checks.dtype_in("qweight", qweight.dtype, (torch.int32,))
    *stack, k, words = qweight.shape
    size = _group_size(group_size, k)
    groups = ceil_div(k, size or k)
    check_tensor("scales", scales, checks.FLOATS, (*stack, groups, 8 * words))
    check_tensor("qzeros", qzeros, (torch.int32,), (*stack, groups, words))

    def by_row(packed: Tensor) -> Tensor:
        return torch.unflatten(layout.split_nibbles(_bytes(packed)), -1, (words, 8))[..., AWQ_PLACES].flatten(-2).mT

    codes = qweight.new_empty((*stack, 8 * words, ceil_div(k, 2)), dtype=torch.uint8)
    for target, matrix in zip(codes, qweight, strict=True) if stack else [(codes, qweight)]:  # bounds the temporaries
        target.copy_(layout.join_nibbles(by_row(matrix)))
    return Integers(codes, scales.mT, by_row(qzeros).to(torch.int16), 4, k, size)


def from_gptq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor | None, bits: int, group_size: int | None, *, v2: bool = False
) -> Integers:
    """`qweight` is `[..., K * bits / 32, N]`, `scales` `[..., groups, N]` and `qzeros` `[..., groups, N * bits / 32]`.

    Args:
        qzeros: None for symmetric weights.
        v2: the checkpoint_format "gptq_v2". The first format stores each zero point less one.
    """
    sources.check_tensors(("qzeros",), qweight=qweight, scales=scales, qzeros=qzeros)
    checks.dtype_in("qweight", qweight.dtype, (torch.int32,))
    _check_bits(bits)
    *stack, words, n = qweight.shape
    k = words * 32 // bits
    size = _group_size(group_size, k)
    groups = ceil_div(k, size or k)
    check_tensor("scales", scales, checks.FLOATS, (*stack, groups, n))
    if qzeros is None:
        zero_point = _middle(scales, bits)
    else:
        check_tensor("qzeros", qzeros, (torch.int32,), (*stack, groups, ceil_div(n * bits, 32)))
        zero_point = (_split(_bytes(qzeros), bits, n).to(torch.int16) + (not v2)) % (1 << bits)
    return Integers(_bytes(qweight.mT), scales.mT, zero_point.mT, bits, k, size)


def from_compressed_tensors(
    weight_packed: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int, k: int, group_size: int | None
) -> Integers:
    """The format "pack-quantized". `weight_packed` is `[..., N, K * bits / 32]` and `scale` `[..., N, groups]`.

    Args:
        zero_point: `[..., N * bits / 32, groups]` in int32, or like `scale` in int8. None for symmetric weights.
    """
    sources.check_tensors(("zero_point",), weight_packed=weight_packed, weight_scale=scale, zero_point=zero_point)
    _check_bits(bits)
    *stack, n, _ = weight_packed.shape
    size = _group_size(group_size, k)
    groups = ceil_div(k, size or k)
    check_tensor("weight_packed", weight_packed, (torch.int32,), (*stack, n, ceil_div(k * bits, 32)))
    check_tensor("weight_scale", scale, checks.FLOATS, (*stack, n, groups))
    if zero_point is None:
        zero_point = _middle(scale, bits)
    elif zero_point.dtype == torch.int8:
        check_tensor("weight_zero_point", zero_point, (torch.int8,), scale.shape)
        zero_point = _middle(scale, bits) + zero_point
    else:
        check_tensor("weight_zero_point", zero_point, (torch.int32,), (*stack, ceil_div(n * bits, 32), groups))
        zero_point = _split(_bytes(zero_point.mT), bits, n).mT.to(torch.int16)
    return Integers(_bytes(weight_packed)[..., : ceil_div(k * bits, 8)], scale, zero_point, bits, k, size)


def activation_order(g_idx: Tensor | None, k: int, group_size: int | None) -> Tensor | None:
    """The order of inputs that makes each group a run, given each input's group. None if they are runs already."""
    size = _group_size(group_size, k)
    if g_idx is None or size is None or not g_idx.numel():
        return None
    check_tensor("g_idx", g_idx, checks.INTEGERS, (k,))
    groups, order = g_idx.sort(stable=True)
    places = torch.arange(k, device=g_idx.device)
    if not torch.equal(groups.long(), places // size):
        raise ValueError(f"g_idx must give {size} inputs to each group")
    return None if torch.equal(order, places) else order


def reordered(weights: Integers, order: Tensor) -> Integers:
    """The weights that multiply `x[..., order]`."""
    return weights._replace(codes=_join(_split(weights.codes, weights.bits, weights.k)[..., order], weights.bits))
