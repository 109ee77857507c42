"""Runs the real scheduler on the host, for every tiling in the manifest: each output tile is visited exactly once."""

import ctypes
import random
import subprocess
from pathlib import Path

import pytest
import torch
from raw_manifest import shipped
from support import group_spans

from codegen.spec import enumerator
from gemmsmith._core.query import Query

ROOT = Path(__file__).parents[2]
CAPACITY = 1 << 16

TILINGS = sorted(
    {
        (
            each.groups,
            each.tile[0],
            each.tile_cols,
            each.tile_k,
            *each.cluster,
            each.row_step,
            each.schedule == "split_k",
        )
        for each in shipped().instances.values()
        if each.family == "wgmma"
    }
)


def label(tiling):
    return "_".join(map(str, tiling))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduler")
    names = ("groups", "tile_m", "tile_cols", "tile_k", "cluster_m", "cluster_n", "row_step")
    with (folder / "configs.h").open("w") as header:
        for tiling in TILINGS:
            values = (enumerator("Groups", tiling[0]), *tiling[1:])
            members = "".join(f"static constexpr auto {n} = {v};" for n, v in zip(names, values, strict=False))
            print(f"struct C_{label(tiling)} {{{members}}}; WALKER({label(tiling)}, C_{label(tiling)})", file=header)
    ours = ("tests/support/native/host_warp", "templates", "templates/cuda", "generated/include")
    includes = [*(f"-I{ROOT / path}" for path in ours), f"-I{folder}"]
    command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", *includes, ROOT / "tests/support/native/walk_tiles.cpp"]
    subprocess.run([*command, "-o", folder / "walk.so"], check=True)
    return ctypes.CDLL(folder / "walk.so")


def random_counts(groups, rows):
    """Mostly empty or small groups, now and then a giant or a count that makes no sense."""
    filled = min(1, 6 / groups)
    wild = [-3, rows, 2**31 - 1, -(2**31)] if random.random() < 0.3 else [0]
    return [
        0 if random.random() > filled else random.choice([random.randint(0, rows // 2)] * 8 + [1, random.choice(wild)])
        for _ in range(groups)
    ]


@pytest.mark.parametrize("tiling", TILINGS, ids=label)
def test_every_output_is_covered_once(library, tiling):
    layout, tile_m, tile_cols, tile_k, cluster_m, cluster_n, _, split_k = tiling
    for trial in range(12):
        groups = (
            1
            if layout == "dense"
            else random.choice([1, 3, 8, 255, 257, 600, 4096][: 5 if layout == "k_grouped" else 7])
        )
        most = 1 if groups > 8 and layout == "k_grouped" else 7
        m, n, k = (
            random.randint(1, most * tile_m),
            random.randint(1, min(most, 5) * tile_cols),
            random.randint(0, 9 * tile_k),
        )
        limit, cumulative = k if layout == "k_grouped" else m, layout != "padded" and trial % 3 == 0
        counts = torch.tensor(random_counts(groups, limit))
        counts = (counts.cumsum(0) if cumulative else counts).to(torch.int64 if trial % 2 else torch.int32)
        spans = group_spans(limit, *((None, counts) if cumulative else (counts, None)))
        if layout == "dense":
            spans = [(0, m)]
        elif layout == "padded":
            spans = [(0, size) for size in counts.clamp(0, m).tolist()]

        # A split-K grid is not persistent, so this also proves the host's bound on the number of tiles.
        bound = Query(layout, groups, m, n, k, "", "").most_strips(tile_m * cluster_m) * -(
            -n // (tile_cols * cluster_n)
        )
        clusters, splits = (bound, random.randint(1, 3 if groups > 8 else 8)) if split_k else (random.randint(1, 7), 0)
        tiles = torch.empty(CAPACITY, 8, dtype=torch.int32)
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (counts, tiles)]
        band_strips, band_columns = random.randint(1, 5), random.randint(1, 4)
        arguments = (m, n, k, groups, pointers[0], trial % 2, cumulative, band_strips, band_columns, clusters, splits)
        found = library[label(tiling)](*arguments, pointers[1], CAPACITY)
        assert 0 <= found < CAPACITY

        pieces = {}
        for group, row, rows, col, k_begin, k_size, _, _ in tiles[:found].tolist():
            assert rows <= tile_m and col % tile_cols == 0
            if rows and col < n:
                pieces.setdefault((group, col), {}).setdefault((row, row + rows), []).append(
                    (k_begin, k_begin + k_size)
                )
        wanted = [g for g, (begin, end) in enumerate(spans) if begin < end or layout == "k_grouped"]
        assert sorted(pieces) == [(group, col) for group in wanted for col in range(0, n, tile_cols)]
        for (group, _), strips in pieces.items():
            row_span, k_span = ((0, m), spans[group]) if layout == "k_grouped" else (spans[group], (0, k))
            assert_partition(strips, row_span)
            for k_ranges in strips.values():
                assert len(k_ranges) == max(splits, 1)
                assert_partition(k_ranges, k_span)


def assert_partition(parts, whole):
    begins, ends = zip(*sorted(parts), strict=True)
    assert [*begins, whole[1]] == [whole[0], *ends]
