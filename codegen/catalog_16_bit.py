"""Hopper's dense products in bfloat16 and float16. catalog.py explains how to read a line."""

from collections.abc import Iterator

from .catalog_hopper import SHARE_W, cooperative, direct, pingpong, split_k, tiles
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

    # These fill the card at middle sizes, and on few columns.
    yield from split_k(tile=[(64, 32), (128, 64)], dtype=HALVES)
    yield from cooperative(tile=[*tiles(64, 80, 96), *tiles(128, 80, 112, 144, 160)], dtype=HALVES)
    yield from cooperative(tile=tiles(128, 208, 224), cluster=SHARE_W, dtype=HALVES)

    # And these gain about half a percent together, which float16 does without.
    yield from direct(tile=(8, 16), unroll=4, dtype="bf16")
    yield from split_k(tile=tiles(128, 80, 128), dtype="bf16")
    yield from split_k(tile=(16, 64), swap=True, max_stages=8, dtype="bf16")
    yield from cooperative(tile=[(32, 64), (64, 128)], swap=True, dtype="bf16")
    yield from cooperative(tile=(128, 128), cluster=SHARE_W, dtype="bf16")
    yield from pingpong(tile=tiles(128, 160, 176), cluster=SHARE_W, dtype="bf16")
