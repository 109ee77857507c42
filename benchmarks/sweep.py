"""Times every plausible instance on varied shapes, as data for `python -m benchmarks.fit`."""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import gemmsmith
from gemmsmith._core.device import card
from gemmsmith._core.manifest import TYPE_NAMES
from gemmsmith._core.plan import Builder, Plan, call
from gemmsmith._core.view import View
from gemmsmith._kernels import chain
from gemmsmith._kernels.layer import Layer, Projection
from gemmsmith._kernels.product import BLOCK
from gemmsmith._ops import linear
from gemmsmith._ops.checks import block_shape
from gemmsmith._select.query import Query
from gemmsmith._select.rank import candidates

ROUNDS = 5
GRAPH_MICROS = 150
# With more rows than this the tensor cores reach the power cap, as in a real prefill, but only after a while.
HOT_ROWS, HOT_GRAPH_MICROS, HEATING_MICROS = 128, 400, 60_000
POOL_BYTES = 2**32
DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}

Call = Callable[[], Any]


@cache
def _pool(dtype: torch.dtype) -> torch.Tensor:
    """Normal values, of which every operand is a view."""
    part = torch.randn(2**26, device="cuda").mul_(100 if dtype.itemsize == 1 else 1).clamp_(-448, 448).to(dtype)
    return part.view(torch.uint8).repeat(POOL_BYTES // part.nbytes).view(dtype)


def _operand(shape: tuple[int, ...], dtype: str, k_major: bool, turn: int) -> torch.Tensor:
    """Each turn gets other memory, as far as the pool goes."""
    pool, size = _pool(DTYPES[dtype]), math.prod(shape)
    step = size + -size % 256
    flat = pool[turn % (len(pool) // step) * step :][:size]
    return flat.view(shape) if k_major else flat.view(*shape[:-2], shape[-1], shape[-2]).mT


def _sizes(rows: int, groups: int) -> torch.Tensor:
    """Mildly skewed, as a trained router's are."""
    popularity = (0.5 * torch.randn(groups)).softmax(0)
    return torch.multinomial(popularity, rows, replacement=rows > groups // 4).bincount(minlength=groups).cuda()


def _plan_first_gemm(x: View, ones: View, w: View, sizes: View, tokens: View, out: View, instance: str) -> Plan:
    """An expert's first GEMM is no operator, so it is planned here, alone."""
    builder = Builder(card(0), (x, ones, w, sizes, tokens, out), _plan_first_gemm, (instance,))
    fp8, (experts, rows, hidden) = w.dtype.itemsize == 1, w.shape
    gate_up = Projection(w, ones.reshaped(w.shape[:2], (0, 1)) if fp8 else None, None)
    down = Projection(w.reshaped((experts, hidden, rows // 2), w.strides), None, None)
    layer = Layer(x, tokens, ones, gate_up, down, out)
    chain.first_gemm(builder, layer, (x, ones if fp8 else None), sizes, tokens, None, out, instance)
    return builder.finish(out)


def _first_gemm(q: Query, turn: int, ones: torch.Tensor, out: torch.Tensor) -> Callable[..., Any]:
    x = _operand((max(q.m // 4, 1), q.k), q.dtype, True, -1)
    w = _operand((q.group_count, 2 * q.n, q.k), q.dtype, q.layout[1] == "t", turn)
    tensors = (
        x,
        ones,
        w,
        _sizes(q.m, q.group_count),
        torch.randint(len(x), (q.m,), dtype=torch.int32, device="cuda"),
        out,
    )
    return lambda instance: call(_plan_first_gemm, tensors, (instance,))


def calls(q: Query, launches: int) -> list[Callable[..., Any]]:
    """Calls that take `instance=`, each on other weights and counts."""
    ones = torch.ones(2 * q.group_count * max(q.m, q.n), device="cuda")
    out_dtype = torch.bfloat16 if q.dtype in ("e4m3", "e5m2") else DTYPES[q.dtype]
    batch = (q.group_count,) if q.groups in ("padded", "k_grouped") else ()
    out = torch.empty(*batch, q.m, q.n, device="cuda", dtype=out_dtype)
    if q.groups == "k_grouped":
        dy, x = (_operand((q.k, width), q.dtype, True, -1 - i) for i, width in enumerate((q.m, q.n)))
        wgrad = partial(gemmsmith.grouped_gemm_wgrad, dy, x, out=out)
        return [partial(wgrad, group_sizes=_sizes(q.k, q.group_count)) for _ in range(launches)]
    if q.activation != "none":
        return [_first_gemm(q, turn, ones, out) for turn in range(launches)]
    x = _operand((*batch, q.m, q.k), q.dtype, q.layout[0] == "n", -1).clone()
    w_shape = (q.n, q.k) if q.groups == "dense" else (q.group_count, q.n, q.k)
    x_scale, w_scale = (ones[: math.prod(shape[:-1])].view(shape[:-1]) for shape in (x.shape, w_shape))
    if q.blockwise:
        x_scale, w_scale = (torch.ones(block_shape(*each), device="cuda") for each in ((x.shape, 1), (w_shape, BLOCK)))
    weights = [_operand(w_shape, q.w_dtype, q.layout[1] == "t", turn) for turn in range(launches)]
    if x.dtype.itemsize > weights[0].dtype.itemsize:

        def fused(w: torch.Tensor, instance: str | None = None) -> Any:
            return call(linear.plan, (x, w, w_scale, None, None, None, out), (None, True, instance))

        return [partial(fused, w) for w in weights]
    scales = (x_scale, w_scale) if x.dtype.itemsize == 1 else (None, None)
    if q.groups == "dense":
        return [partial(gemmsmith.gemm, x, w, *scales, out=out) for w in weights]
    grouped = partial(gemmsmith.grouped_gemm, x, out=out)
    return [partial(grouped, w, *scales, group_sizes=None if batch else _sizes(q.m, q.group_count)) for w in weights]


def race(entrants: dict[str, list[Call]], untimed_rounds: int) -> dict[str, float]:
    """Microseconds a call. Each entrant's calls form a short graph, replayed on a cold cache in shuffled turns."""
    cell, cold = torch.zeros(1, device="cuda"), _pool(torch.bfloat16)[-(2**26) :].view(torch.int64)
    launches = len(next(iter(entrants.values())))
    graphs = {}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, steps in {**entrants, "": [lambda: None] * launches}.items():
            graphs[name] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            for step in steps:
                step()
                cell.add_(1)  # keeps calls from overlapping; the nameless entrant measures it
            graph.capture_end()
    spans: dict[str, list[tuple[Any, Any]]] = {name: [] for name in graphs}
    for _ in range(untimed_rounds + ROUNDS):
        for name in random.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            cold.sum()
            start.record()
            graphs[name].replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    micros = {
        name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs[-ROUNDS:]) for name, pairs in spans.items()
    }
    return {name: round((micros[name] - micros[""]) / launches, 2) for name in entrants}


def sweep(query: Query, margin: float) -> dict[str, float]:
    """Leaves out what the present model puts more than `margin` times behind the best."""
    choices = candidates(query, card(0))
    if not choices:
        return {}
    hot = query.rows_per_group > HOT_ROWS
    launches = min(max(round((HOT_GRAPH_MICROS if hot else GRAPH_MICROS) / choices[0].micros), 2), 24)
    steps = calls(query, launches)
    names = [f"{each.instance.name}/{each.splits}" for each in choices if each.micros < margin * choices[0].micros + 1]
    untimed = (
        math.ceil(HEATING_MICROS / (len(names) * max(launches * choices[0].micros, HOT_GRAPH_MICROS))) if hot else 1
    )
    return race({name: [partial(step, instance=name) for step in steps] for name in names}, untimed)


def _size(low: int, high: int, step: int = 1) -> int:
    """Log-uniform."""
    return max(round(math.exp(random.uniform(math.log(low), math.log(high))) / step), 1) * step


def _rows(high: int) -> int:
    rows = _size(2, high)
    return random.choice([rows, 2 ** round(math.log2(rows))])


def _dense(dtype: str, w_dtype: str, high: int = 16384, layout: str = "nt") -> Query:
    n, k = _size(512, 28672, random.choice([128, 256, 1024])), _size(512, 16384, random.choice([128, 512, 1024]))
    rows = _rows(high)
    return Query("dense", 1, rows + -rows % 8 if layout[0] == "t" else rows, n, k, dtype, w_dtype, layout)


def _stacked(dtype: str, layout: str = "nt") -> Query:
    groups = random.choice([8, 16, 32, 64, 128, 256])
    rows = random.choice([_rows(8192) * random.choice([1, 2, 4, 8]), groups * _size(24, 2048)])
    return Query("stacked", groups, rows, _size(384, 16384, 256), _size(256, 8192, 256), dtype, dtype, layout)


def _padded(dtype: str) -> Query:
    query = _stacked(dtype)
    return query._replace(groups="padded", m=max(query.m // query.group_count, 1))


def _expert(dtype: str) -> Query:
    query = _stacked(dtype)
    return query._replace(n=query.n // 2, k=max(query.k, 1024), activation="silu", gated=True)


def _wgrad() -> Query:
    query = _stacked("bf16")
    return Query("k_grouped", query.group_count, query.n, query.k, _size(1024, 65536), "bf16", "bf16", "tn")


KINDS: dict[str, Callable[[], Query]] = {
    "dense": partial(_dense, "e4m3", "e4m3"),
    "linear": partial(_dense, "bf16", "e4m3", 48),
    "dense-bf16": lambda: _dense("bf16", "bf16", layout=random.choice(["nt", "nt", "nn", "tn"])),
    "grouped": partial(_stacked, "e4m3"),
    "grouped-bf16": lambda: _stacked("bf16", random.choice(["nt", "nt", "nn"])),
    "block": lambda: random.choice([_dense("e4m3", "e4m3")] * 2 + [_stacked("e4m3")])._replace(blockwise=True),
    "padded": lambda: _padded(random.choice(["e4m3", "bf16"])),
    "wgrad": _wgrad,
    "experts": lambda: _expert(random.choice(["e4m3", "bf16"])),
}


def queries(kind: str) -> Iterator[Query]:
    """Random shapes that fit the pool and take no more than about two milliseconds."""
    while True:
        q = KINDS[kind]()
        weights = q.group_count * q.n * (q.m if q.groups == "k_grouped" else q.k) * q.w_bytes * (1 + q.gated)
        work = q.m * q.n * q.k * q.w_bytes * (q.group_count if q.groups == "padded" else 1)
        if weights <= POOL_BYTES // 2 and work <= 1.5e12 and q.m * max(q.k, q.n) * q.w_bytes <= POOL_BYTES // 4:
            yield q


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--output", type=Path, required=True, help="JSON lines, appended")
    parser.add_argument("--seconds", type=float, default=30, help="for each kind")
    parser.add_argument("--margin", type=float, default=1.6, help="skip instances predicted this many times slower")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    with arguments.output.open("a") as output:
        for kind in arguments.kinds:
            deadline = time.monotonic() + arguments.seconds
            for query in queries(kind):
                if time.monotonic() > deadline:
                    break
                print(json.dumps({"query": query, "micros": sweep(query, arguments.margin)}), file=output, flush=True)


if __name__ == "__main__":
    main()
