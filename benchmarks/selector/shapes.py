"""Random queries of each kind."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial

from gemmsmith._core.query import Query
from gemmsmith._core.vocabulary import BLOCK

MOST_MEGABYTES = 1500  # of an operand or a result
MOST_PRODUCTS = 1e12  # of FP8, which take about a millisecond and a half


def _size(low: int, high: int, step: int = 1) -> int:
    """Log-uniform."""
    return max(round(math.exp(random.uniform(math.log(low), math.log(high))) / step), 1) * step


def _rows(high: int) -> int:
    rows = _size(1, high)
    return random.choice([rows, rows, 2 ** round(math.log2(rows))])


def _dense(dtype: str, w_dtype: str, high: int = 16384, layout: str = "nt") -> Query:
    n = _size(512, 28672, random.choice([64, 128, 256, 1024]))
    k = _size(512, 16384, random.choice([64, 128, 512, 1024]))
    rows = _rows(high)
    return Query("dense", 1, rows + -rows % 8 if layout[0] == "t" else rows, n, k, dtype, w_dtype, layout)


def _stacked(dtype: str, w_dtype: str, layout: str = "nt") -> Query:
    groups, step = random.choice([8, 16, 32, 64, 128, 256]), random.choice([64, 128, 256, 256])
    rows = random.choice([_rows(8192) * random.choice([1, 2, 4, 8]), groups * _size(24, 2048)])
    return Query("stacked", groups, rows, _size(384, 16384, step), _size(256, 8192, step), dtype, w_dtype, layout)


def _padded(dtype: str) -> Query:
    query = _stacked(dtype, dtype)
    return query._replace(groups="padded", m=max(query.m // query.group_count, 1))


def _expert(dtype: str, w_dtype: str) -> Query:
    query = _stacked(dtype, w_dtype)
    return query._replace(n=-(-query.n // 128) * 64, k=max(query.k, 1024), activation="silu", gated=True, gather=True)


def _wgrad() -> Query:
    query = _stacked("bf16", "bf16")
    return Query("k_grouped", query.group_count, query.n, query.k, _size(1024, 65536), "bf16", "bf16", "tn")


def _fp8_wgrad() -> Query:
    """About half add to a float32 result."""
    query = _wgrad()._replace(dtype="e4m3", w_dtype="e4m3", layout="nt", blockwise=True, fast_accum=False)
    groups = random.choice([1, query.group_count, query.group_count])
    query = query._replace(group_count=groups, k=(query.k // BLOCK + groups) * BLOCK)
    return query._replace(tma_store=2 * query.megabytes[2] > MOST_MEGABYTES or random.random() < 0.5)


def _mixed(dtype: str, w_dtype: str) -> Query:
    return random.choice([_dense, _dense, _dense, _stacked, _expert])(dtype, w_dtype)  # type: ignore[operator, no-any-return]


def _block() -> Query:
    return random.choice([_mixed("e4m3", "e4m3")] * 6 + [_dense("bf16", "e4m3", 48)])._replace(blockwise=True)


def _four_bit_type() -> str:
    return random.choice(["pi4", "pi4", "mxfp4", "nvfp4"])


def _four_bit() -> Query:
    """FP4 shares int4's calibration. Most products have the few rows that such weights are made for."""
    kinds: list[Callable[[str, str], Query]] = [_dense, _stacked, _expert]
    query = random.choice(kinds)("bf16", _four_bit_type())
    return query._replace(
        m=_size(1, 4096) if query.groups == "dense" else _size(query.group_count // 4, 256 * query.group_count)
    )


KINDS: dict[str, Callable[[], Query]] = {
    "dense": partial(_dense, "e4m3", "e4m3"),
    "decode": partial(_dense, "e4m3", "e4m3", 32),
    "prefill": lambda: _dense("e4m3", "e4m3")._replace(m=random.choice([_size(96, 2560), 2 ** random.randint(7, 11)])),
    "linear": partial(_dense, "bf16", "e4m3", 192),
    "chained": lambda: _dense("e4m3", "e4m3")._replace(m=_size(8, 2048, 8), follows=True),
    "dense-bf16": lambda: _dense("bf16", "bf16", layout=random.choice(["nt", "nt", "nn", "tn"])),
    "grouped": partial(_stacked, "e4m3", "e4m3"),
    "grouped-bf16": lambda: _stacked("bf16", "bf16", random.choice(["nt", "nt", "nn"])),
    "block": _block,
    "padded": lambda: _padded(random.choice(["e4m3", "bf16"])),
    "wgrad": _wgrad,
    "wgrad-fp8": _fp8_wgrad,
    "experts": lambda: _expert(*[random.choice(["e4m3", "bf16"])] * 2),
    "int8": partial(_mixed, "i8", "i8"),
    "packed": lambda: _mixed("bf16", random.choice(["pi4", "pi4", "pi8", "pe4m3"])),
    "4-bit": _four_bit,
    "4-bit-decode": lambda: _dense("bf16", _four_bit_type(), 32),
}


def queries(kind: str) -> Iterator[Query]:
    while True:
        q = KINDS[kind]()
        products = q.m * q.n * q.k * q.x_bytes * (q.group_count if q.groups == "padded" else 1) * (1 + q.gated)
        if products <= MOST_PRODUCTS and max(q._replace(m=max(q.m, 8 * q.group_count)).megabytes) <= MOST_MEGABYTES:
            yield q
