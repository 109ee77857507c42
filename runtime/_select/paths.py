"""Chooses between the sequences of kernels that can serve one call."""

import math
from collections.abc import Callable
from functools import partial

from .._core import settings
from .._core.device import Device
from .._core.layer import Layer
from .._core.product import Product
from .._core.query import Query
from .._core.vocabulary import BYTES, TYPE_NAMES
from .._families.router import Split
from . import decision
from .choose import best
from .table import Problem, problem_of

# The first of each pair serves any M, so the batch-invariant mode takes it.
QUANTIZED, FUSED = "quantized", "fused"
SORTED, DECODE = "sorted", "decode"

MEMORY_SHARE = 0.9  # of the peak, that a kernel gets
SM_BYTES = 45_000  # that an SM reads from L2 in a microsecond
SM_WIDENED_BYTES = 22_000  # of 4-bit weights, that it widens in a microsecond

Paths = Callable[[int], dict[str, float]]  # the predicted time of each path that can serve so many rows


def _take(problem: Callable[[], Problem], m: int, paths: Paths, device: Device) -> tuple[str, str]:
    """The path, and who chose it."""
    now, times = settings.active(), paths(m)
    if now.batch_invariant:
        return next(iter(times)), decision.MODE
    if now.table and (entry := decision.tuned(problem(), m, device)):
        if entry.choice in times:
            return entry.choice, decision.table_name()
        decision.skip(entry, f"there is no path {entry.choice!r} for this call")
    return min(times, key=times.__getitem__), decision.MODEL


def _choose(problem: Callable[[], Problem], m: int, paths: Paths, device: Device) -> str:
    path, decider = _take(problem, m, paths, device)
    if decision.is_heard():
        rivals = paths if decider != decision.MODE else lambda rows: {path: paths(rows)[path]}
        decision.announce(decision.Decision(problem(), m, path, rivals), decider)
    return path


def _streaming_micros(size: float, device: Device) -> float:
    return size / (MEMORY_SHARE * device.terabytes * 1e6)


def quantize_micros(m: int, k: int, device: Device) -> float:
    """What quantizing adds to a GEMM that starts beside it."""
    return 1.7 + _streaming_micros(3 * m * k, device)


def _linear(fused: Query, quantized: Query, device: Device) -> tuple[Callable[[], Problem], int, Paths]:
    def paths(m: int) -> dict[str, float]:
        after, alone = (best(each._replace(m=m), device) for each in (quantized, fused))
        times = {QUANTIZED: after.micros + quantize_micros(m, fused.k, device)} if after else {}
        times |= {FUSED: alone.micros} if alone else {}
        return times or {QUANTIZED: math.inf}  # which then says what is missing

    return partial(decision.describe, fused, kind="linear"), fused.m, paths


def linear_path(fused: Query, quantized: Query, device: Device) -> tuple[str, str]:
    return _take(*_linear(fused, quantized, device), device)


def fusing_pays(fused: Query, quantized: Query, device: Device) -> bool:
    """Whether a linear layer is faster multiplying x as it is, or quantizing it first."""
    return _choose(*_linear(fused, quantized, device), device) == FUSED


def _expert_bytes(layer: Layer) -> int:
    return (layer.gate_up.w.numel + layer.down.w.numel) // layer.experts * layer.down.w.dtype.itemsize


def _layer_paths(layer: Layer, device: Device, tokens: int) -> dict[str, float]:
    top_k, experts, size = layer.ids.shape[1], layer.experts, _expert_bytes(layer)
    distinct = experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
    once = _streaming_micros(distinct * size, device)
    again = (tokens * top_k - distinct) * size / (SM_BYTES * device.sms)
    # The decode path widens an expert's weights anew for each of its pairs.
    widening = tokens * top_k * size / (SM_WIDENED_BYTES * device.sms) if BYTES[layer.down.w_dtype] < 1 else 0
    return {SORTED: once + (18 if layer.down.packing else 12), DECODE: max(1.04 * once + again, widening) + 6}


def _describe_layer(layer: Layer) -> Problem:
    return problem_of(
        {
            "kind": "experts",
            "groups": layer.experts,
            "top_k": layer.ids.shape[1],
            "n": layer.inner,
            "k": layer.hidden,
            "x": TYPE_NAMES[layer.x.dtype],
            "w": layer.down.w_dtype,
            "blockwise": layer.gate_up.blockwise,
            "activation": layer.activation.name,
            "gated": layer.gated,
            "accurate": not layer.fast_accum,
            "batch_invariant": settings.active().batch_invariant,
        }
    )


def decode_pays(layer: Layer, device: Device) -> bool:
    """Whether an expert layer is faster in two launches that read weights once a pair, or sorted, once an expert."""
    problem, paths = partial(_describe_layer, layer), partial(_layer_paths, layer, device)
    return _choose(problem, layer.ids.shape[0], paths, device) == DECODE


def one_launch_pays(product: Product, split: Split, device: Device) -> bool:
    """Whether a router is faster in one kernel, where each cluster reads all the weights, or in two."""
    if settings.active().batch_invariant:
        return False
    megabytes, blocks = 2e-6 * product.n * product.k, math.ceil(product.m / split.instance.tile[0]) * split.blocks
    waves = math.ceil(blocks / (8 * device.clusters[8]))
    # Microseconds on an H100. A cluster is limited by what each of its SMs can load, and by their shared way to L2.
    one, two = 1.8 + waves * (0.8 + (0.7 + 10.4 / split.blocks) * megabytes), 4.5 + 0.7 * megabytes
    return one < two
