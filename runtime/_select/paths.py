"""Chooses between the sequences of kernels that can serve one call."""

from .._core.device import Device
from .choose import best, choose
from .query import Query


def quantize_micros(m: int, k: int) -> float:
    """What quantizing adds to a GEMM that starts beside it."""
    return 1.7 + 3 * m * k / 3e6


def fusing_pays(fused: Query, chained: Query, device: Device) -> bool:
    """Whether a linear layer is faster multiplying x as it is, or quantizing it first."""
    alone = best(fused, device)
    return alone is not None and alone.micros <= choose(chained, device).micros + quantize_micros(fused.m, fused.k)


def decode_pays(tokens: int, top_k: int, experts: int, expert_bytes: int) -> bool:
    """Whether an expert layer is faster in two launches that read weights once a pair, or sorted, once an expert."""
    distinct = experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
    once, again = distinct * expert_bytes / 3e6, (tokens * top_k - distinct) * expert_bytes / 6e6
    return 1.04 * once + again < once + 12
