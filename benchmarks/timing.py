"""CUDA-graph timing, and what an eager call costs the host and the allocator."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

Call = Callable[[], Any]
Key = TypeVar("Key", bound=Hashable)

ROUNDS = 12
GRAPH_US = 2000


class Spacer(NamedTuple):
    """What runs after each timed call, and how long it takes."""

    call: Call
    us: float


NO_SPACER = Spacer(lambda: None, 0.0)


@functools.cache
def spacer() -> Spacer:
    """A one-element kernel. Like a model's other layers, it keeps neighbouring calls from overlapping."""
    call, launches = functools.partial(torch.zeros(1, device="cuda").add_, 1), 500
    call()
    return Spacer(call, race({"spacer": capture([call], launches)}, launches)["spacer"])


def launch_count(flops: float, moved_bytes: float, copies: int) -> int:
    """Whole turns through `copies` inputs that last GRAPH_US at about the peak rates of an H100."""
    estimate_us = max(flops / 1.4e9, moved_bytes / 3e6, 10)
    return copies * math.ceil(GRAPH_US / estimate_us / copies)


def capture(calls: Sequence[Call], launches: int, between: Spacer = NO_SPACER) -> torch.cuda.CUDAGraph:
    """A graph of `launches` calls, taken from `calls` in turn. Keep `calls` alive: the graph holds no tensor."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would also empty the allocator, which is slow
        graph.capture_begin()
        try:
            for launch in range(launches):
                calls[launch % len(calls)]()
                between.call()
        finally:
            graph.capture_end()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    """The time of one replay, queued behind another so that the GPU never waits for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def race(
    graphs: Mapping[Key, torch.cuda.CUDAGraph], launches: int, between: Spacer = NO_SPACER, rounds: int = ROUNDS
) -> dict[Key, float]:
    """Each graph's median microseconds per call. Turns are shuffled: a kernel inherits its forerunner's clocks."""
    samples: dict[Key, list[float]] = {key: [] for key in graphs}
    for _ in range(rounds):
        for key in random.sample(list(graphs), len(graphs)):
            samples[key].append(replay_us(graphs[key]))
    return {key: statistics.median(times) / launches - between.us for key, times in samples.items()}


def reclaim_memory() -> None:
    """Call between problems. Dead graphs keep their pools, and a capture that runs short cannot free them."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties("cuda").total_memory / 3:
        torch.cuda.empty_cache()


def host_us(call: Call, repeats: int = 20) -> float:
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
