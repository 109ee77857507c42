"""Hopper's dense products in bfloat16 and float16. catalog.py explains how to read a line."""

from collections.abc import Iterator

from .catalog_hopper import SHARE_W, cooperative, direct, pingpong, split_k
from .catalog_portable import HALVES
from .spec import Instance


def dense_16_bit() -> Iterator[Instance]:
    yield from direct(tile=[(8, 16), (16, 16)], dtype=HALVES)
    yield from split_k(tile=(64, 64), dtype=HALVES, layout=["nt", "nn", "tn"])
    yield from cooperative(tile=[(64, 64), (128, 64)], dtype=HALVES, layout=["nt", "nn", "tn"])
    yield from cooperative(tile=[(64, 32), (128, 96)], dtype=HALVES)
    yield from cooperative(tile=(128, 256), cluster=SHARE_W, dtype=HALVES, layout=["nt", "nn", "tn"])
    yield from pingpong(tile=(128, 128), dtype=HALVES, layout=["nt", "nn", "tn"])
    yield from pingpong(tile=(128, 192), cluster=SHARE_W, dtype=HALVES, layout=["nt", "nn", "tn"])
