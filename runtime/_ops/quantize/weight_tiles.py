"""Quantizes trained weights in tiles of 128 x 128, in both orientations, and skips the tiles that have not changed."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, call, on_cpu
from ..._core.view import ALIGNMENT, View, round_up
from ..._core.vocabulary import BLOCK
from ..._families import block_operands
from ..._families.rows import PACK
from .reference import quantize_blockwise
from .two_layouts import LEAST_AMAX, in_packs


class Buffers(NamedTuple):
    """For weights `[G, N, K]`. The rows of codes are padded to 16 bytes."""

    codes: Any  # [G, N, K], or None
    transposed: Any  # [G, K, N], or None
    scales: Tensor  # [G, N / 128, K / 128]
    held: Any  # the fingerprint of each tile that the codes were made from, or zero; None if they serve only once

    @staticmethod
    def of(w: Tensor, *, codes: bool = True, transposed: bool = True) -> "Buffers":
        """With both orientations they are to be used again."""
        groups, n, k = w.shape
        scales = w.new_empty(checks.block_shape(w.shape, BLOCK), dtype=torch.float32)
        return Buffers(
            w.new_empty(groups, n, round_up(k, ALIGNMENT), dtype=checks.E4M3) if codes else None,
            w.new_empty(groups, round_up(k, PACK), round_up(n, ALIGNMENT), dtype=checks.E4M3) if transposed else None,
            scales,
            w.new_zeros(scales.numel(), dtype=torch.int64) if codes and transposed else None,
        )


def _fingerprints(w: Tensor) -> Tensor:
    """They need not be those of the kernel, since only one device ever sees them."""
    tiles = (tile for matrix in w for band in matrix.split(BLOCK) for tile in band.split(BLOCK, 1) if tile.numel())
    digests = (hashlib.blake2b(tile.float().contiguous().numpy(), digest_size=8).digest() for tile in tiles)
    return torch.tensor([int.from_bytes(digest, "little", signed=True) | 1 for digest in digests], dtype=torch.int64)


def _reference(w: Tensor, codes: Any, transposed: Any, scales: Tensor, held: Any, expected: Tensor | None) -> Tensor:
    if held is not None and expected is not None and torch.equal(held, expected):
        return expected
    found = _fingerprints(w.detach())
    if held is None or not torch.equal(held, found):
        made, scales[...] = quantize_blockwise(w, checks.E4M3, BLOCK, min_amax=LEAST_AMAX)
        for buffer, values in ((codes, made), (transposed, made.mT)):
            if buffer is not None:
                buffer[..., : values.shape[-1]] = values
        if held is not None:
            held.copy_(found)
    return found


def _plan(
    request: Request,
    w: View,
    codes: View | None,
    transposed: View | None,
    scales: View,
    held: View | None,
    expected: View | None,
) -> Plan:
    if w.device.type == "cpu":
        return on_cpu(_reference)
    builder = Builder(request)
    found = builder.allocate((scales.numel,), torch.int64)
    if w.numel:
        others = {"codes": codes, "transposed": transposed, "held": held, "expected": expected, "found": found}
        builder.launches.append(block_operands.weights(builder.device, w, scales, **others))
    return builder.finish(found)


def refresh(w: Tensor, buffers: Buffers, expected: Tensor | None = None) -> Tensor:
    """Brings the buffers up to date with `w`, and returns its fingerprints.

    If those are known as `expected`, a tile that the buffers hold is not even read, and the result means nothing.
    """
    found: Tensor = call(_plan, (in_packs(w), *buffers, None if buffers.held is None else expected), ())
    return found
