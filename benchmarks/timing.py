"""What an eager call costs the host and the allocator, beside the package's own graph timing."""

import statistics
import time
from typing import Any

import torch

from gemmsmith._tools.timing import NO_SPACER, ROUNDS, Call, Spacer, capture, launch_count, race, reclaim_memory, spacer

__all__ = ["NO_SPACER", "ROUNDS", "Call", "Spacer", "capture", "launch_count", "race", "reclaim_memory", "spacer"]


def host_us(call: Call, repeats: int) -> float:
    """The median time for which an eager call holds the CPU."""
    torch.cuda.synchronize()
    spans = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans) * 1e6


def result_tensors(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, tuple | list) else [result]


def extra_bytes(call: Call) -> int:
    """The most memory that one call holds beyond its inputs and its result."""
    torch.cuda.reset_peak_memory_stats()
    before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = sum(tensor.nbytes for tensor in result_tensors(call()))
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return max(0, peak - before - result)
