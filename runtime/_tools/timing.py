"""Times GPU work in CUDA graphs, for the tuner, the demo and the benchmarks."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

Call = Callable[[], Any]
Key = TypeVar("Key", bound=Hashable)

ROUNDS = 12
GRAPH_US = 2000
COLD_BYTES = 200e6  # four times the L2 cache of an H100
MAX_COPIES = 64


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


def cold_copies(size: float, cold_bytes: float = COLD_BYTES) -> int:
    """How many operands of `size` bytes must take turns for each to have left the cache when its turn comes."""
    return max(1, min(MAX_COPIES, math.ceil(cold_bytes / size)))


def launch_count(flops: float, moved_bytes: float, copies: int) -> int:
    """Whole turns through `copies` inputs that last GRAPH_US at about the peak rates of an H100."""
    estimate_us = max(flops / 1.4e9, moved_bytes / 3e6, 10)
    return copies * math.ceil(GRAPH_US / estimate_us / copies)


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(
    calls: Sequence[Call], launches: int, between: Spacer = NO_SPACER, pool: Any = None
) -> torch.cuda.CUDAGraph:
    """A graph of `launches` calls, taken from `calls` in turn. Keep `calls` alive: the graph holds no tensor.

    Graphs of one `pool` share their scratch memory.
    """
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # torch.cuda.graph would also empty the allocator, which is slow.
    with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        graph.capture_begin(pool)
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
    """Call before a capture, which cannot free the pools of dead graphs when it runs short."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties("cuda").total_memory / 3:
        torch.cuda.empty_cache()
