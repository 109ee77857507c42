"""The work that a Hopper kernel gives each part of the chip, as sums of products of a few factors.

A factor belongs to the instance, to the query, or to how the one tiles the other. A flag is a factor of 0 or 1.
"""

import math

import numpy as np

from .query import PACKED, Query
from .ways import Array, Tiling, Ways, megabytes

L2_MEGABYTES = 24  # that one operand can count on
BAND_ROWS = 2048  # of x, that stay in L2 while the weights pass
STRIP_ROWS = 128  # of a usual tile
SOME = 0.03  # keeps a factor that is no flag above zero, so that its logarithm is smooth

# By family and limit: the products, and a first guess at the microseconds that each costs, where the fit starts.
# A time is the fixed part plus a soft maximum of the other limits.
_BETWEEN_TILES = {
    "waves serial": 0.3,
    "later_rounds width tile_n serial store": 2.5e-5,
    "later_rounds split_k": 1.5,  # each of its tiles is a new block
    "later_rounds width tile_n split_k": 1.5e-4,
}
LIMITS: dict[str, dict[str, dict[str, float]]] = {
    "wgmma": {
        "fixed": {
            "start": 2.4,
            "width tile_n last_store": 2e-5,
            "width tile_n split_k": 1.6e-4,
            "splits split_k": 0.1,
            "clustered": 0.5,
            "grouped": 1.5,
            "quantized": 0.1,
        },
        "multipliers": {
            "speed waves steps width tile_n x_row": 1.7e-5,
            "speed waves steps width tile_n promoting": 4e-6,
            "speed waves steps tile_n widens": 1e-3,
            **_BETWEEN_TILES,
        },
        "issue": {
            "speed waves steps": 0.11,
            "speed waves steps turns": 0.035,
            "speed waves steps tile_n widens": 1e-3,
            "speed waves steps tile_n packed": 3e-4,
            **_BETWEEN_TILES,
        },
        "fill": {
            "speed waves steps fetched x_row": 8e-4,
            "speed waves steps tile_n w_row": 8e-4,
            "speed waves steps width x_row gather": 2e-3,
            "waves steps tile_m x_straddles": 5e-4,
            "waves steps tile_n w_straddles": 5e-4,
            "waves steps past_edge / strips": 0.3,
            **_BETWEEN_TILES,
        },
        "latency": {"speed waves steps / ahead": 0.9, **_BETWEEN_TILES},
        "epilogue": {"speed waves width tile_n pingpong store": 5.5e-5, **_BETWEEN_TILES},
        "l2": {
            "strips columns splits steps fetched x_row cluster_m": 9e-6,
            "strips columns splits steps tile_n w_row cluster_n": 9e-6,
            # Neighbouring SMs that ask for the same line are served together, but those of a split-K cluster never do.
            "strips columns splits steps fetched split_k": 7e-6,
            "strips columns splits steps tile_n split_k": 7e-6,
        },
        "memory": {
            "x": 0.31,
            "w": 0.31,
            "out": 0.37,
            "w w_again": 0.1,
            "x columns x_again": 0.02,
            # Groups make tiles unequal, so those that share an operand drift apart, and no longer meet in L2.
            "w later_strips groups drift / strips strips": 0.3,
            "x later_columns groups drift / columns strips": 0.3,
            "w later_strips groups wander grouped / strips strips": 0.1,
            # Too few SMs are left in the last wave to keep memory busy.
            "idle steps tile_n w_row": 2e-4,
        },
        "power": {
            "speed load steps width tile_n x_row": 7.5e-6,
            "strips columns splits steps fetched x_row cluster_m": 1e-6,
            "strips columns splits steps tile_n w_row cluster_n": 1e-6,
            "x": 0.17,
            "w": 0.17,
            "out": 0.2,
            "w later_strips groups drift / strips strips": 0.15,
        },
    },
    "direct": {
        "fixed": {"start": 1.6, "splits": 0.05, "grouped": 1.1, "late": 2.0, "quantized": 2.0},
        "latency": {
            "speed rounds steps": 0.4,
            "speed waves steps / resident": 0.4,
            "speed rounds steps blockwise": 0.1,
            "speed rounds steps x_row tile_m": 0.005,
            "speed rounds": 0.25,
            "rounds rows tile_n / splits": 0.003,
            "most_strips columns grouped windows / resident": 1e-3,
        },
        "issue": {
            "waves steps splits w_row tile_n": 1.5e-3,
            "waves steps splits x_row tile_m": 1e-3,
            "waves steps splits x_row tile_n widens": 5e-4,
            "most_strips columns splits": 7e-5,
            "most_strips columns splits grouped": 1.4e-4,
        },
        "fill": {
            "waves steps splits w_row tile_n": 1.8e-3,
            "waves steps splits x_row rows": 2.7e-4,
            "waves steps splits w_row tile_n w_straddles": 5e-4,
        },
        "l2": {"w strips / groups": 0.12, "x columns": 0.01},
        "memory": {
            "x": 0.3,
            "w": 0.3,
            "out": 0.3,
            "w / splits splits w_row w_row": 0.06,  # memory likes long runs of a row
            "idle steps / resident": 0.1,
            "steps later_rounds / rounds": 0.03,
        },
    },
}

# Warps that an SM takes of the direct kernels that need fewer registers than their launch bounds allow, by nvcc 13.
RESIDENT_WARPS = {
    "sm90_dense_e4m3_nt_t16x16x128_direct": 28,
    "sm90_dense_e4m3_nt_t8x16x128_direct_blockwise": 28,
    "sm90_dense_e4m3_nt_t8x16x256_direct": 24,
    "sm90_dense_bf16_nt_t16x16x64_direct": 28,
    "sm90_dense_bf16_e4m3_nt_t16x16x128_direct": 20,
    "sm90_dense_bf16_e4m3_nt_t8x16x128_direct_blockwise": 20,
    "sm90_stacked_e4m3_nt_t8x16x128_direct_blockwise": 20,
    "sm90_stacked_e4m3_nt_t8x16x256_direct": 20,
    "sm90_stacked_bf16_nt_t8x16x128_direct": 20,
}


def twin(name: str) -> str:
    """Instances that differ only in a type of the same width run alike, and share their calibration."""
    return name.replace("_f16_", "_bf16_").replace("_e5m2_", "_e4m3_").replace("_i8_", "_e4m3_")


def instance_factors(ways: Ways) -> dict[str, Array]:
    column, wgmma = ways.column, ~ways.direct
    pingpong = column("schedule", "") == "pingpong"
    consumers, promote, swap = column("consumers", 1), column("promote", False), column("swap", False)
    take_turns = (consumers == 2) & ~pingpong  # so that one promotes while the other multiplies
    warps = np.array([RESIDENT_WARPS.get(twin(each.name), getattr(each, "resident_warps", 1)) for each, _ in ways.each])
    return {
        "wgmma": wgmma,
        "direct": ways.direct,
        "tile_m": ways.tile_m,
        "tile_n": ways.tile_n,
        "x_row": ways.tile_k * ways.x_bytes / 128,  # what a step reads of a row
        "w_row": ways.tile_k * ways.w_bytes / 128,
        "splits": ways.splits,
        "cluster_m": ways.cluster_m,
        "cluster_n": ways.cluster_n,
        "clustered": ways.cluster_m * ways.cluster_n > 1,
        "resident": np.clip(warps // ways.splits, 1, 32),  # blocks that share an SM
        "ahead": column("stages", 2) - 1,
        "consumers": consumers,
        "swapped": swap,
        "pingpong": pingpong,
        "split_k": ways.split_k,
        "serial": wgmma & ~pingpong,  # stores a tile before it starts the next
        "last_store": wgmma * ~ways.split_k * np.where(take_turns, 1, 2),
        "promoting": promote * np.where(take_turns, 1, 3),
        "turns": promote * np.where(swap, ways.tile_n, ways.tile_m) / np.where(take_turns, 128, 64),
        "blockwise": column("blockwise", False),
        "packed": np.isin(column("w_dtype", ""), PACKED),
        "widens": ways.w_bytes < ways.x_bytes,
        "integer": column("dtype", "") == "i8",
        "x_bytes": ways.x_bytes,
    }


def _straddles(pitch: float) -> float:
    """Rows that start between the lines of L2 take more requests, and more still between its sectors."""
    return 0 if pitch % 128 == 0 else 0.5 if pitch % 32 == 0 else 1


def streams_weights(query: Query) -> bool:
    """Whether the weights should leave L2 first, which pays only while x and the result fit there.

    The strips of one band read them almost at once. Beside more traffic they would be gone before a later strip came.
    """
    x, _, out = megabytes(query)
    if query.activation != "none" and query.rows_per_group <= STRIP_ROWS:
        x = 0  # it is gathered from far fewer tokens, or else no second strip comes
    return query.groups != "k_grouped" and query.rows_per_group <= BAND_ROWS and x + out <= L2_MEGABYTES


def query_factors(query: Query) -> dict[str, float]:
    x, w, out = megabytes(query)
    groups, rows = query.active_groups, query.rows_per_group
    x_along_k, w_along_k = query.layout[0] == "n", query.layout[1] == "t"
    bands = math.ceil(rows / BAND_ROWS)
    return {
        "x": x + 1e-3,
        "w": w + 1e-3,
        "out": out + 1e-3,
        "groups": groups,
        "windows": math.ceil(query.group_count / 256),  # of counts, that a search reads
        "w_again": (bands - 1) * min(w / groups / L2_MEGABYTES, 1) + SOME,
        "x_again": min(x / groups / bands / L2_MEGABYTES, 1.5) ** 2 + SOME,
        "grouped": query.groups != "dense",
        "stacked": query.groups == "stacked",
        "k_grouped": query.groups == "k_grouped",
        "gather": query.activation != "none",
        "streamed": streams_weights(query),
        "late": query.follows and query.groups != "dense",  # a direct kernel cannot start beside the one before
        "quantized": query.follows and query.groups == "dense",  # by the kernel before, as in a linear layer
        "store": 1 if query.tma_store else 5,
        "x_transposed": not x_along_k,
        "w_transposed": not w_along_k,
        "past_edge": 0 if x_along_k else -query.m % 64 / 64,  # TMA is slow to fill a box with zeros
        "x_straddles": _straddles((query.k if x_along_k else query.m) * query.x_bytes),
        "w_straddles": _straddles((query.k if w_along_k else query.n) * query.w_bytes),
    }


def tiling_factors(ways: Ways, resident: Array, tiling: Tiling, query: Query) -> dict[str, Array]:
    if query.groups == "stacked":
        width = np.minimum(np.maximum(tiling.rows + ways.row_step / 2, ways.row_step), ways.tile_m)
    else:
        width = np.ceil(tiling.rows / ways.row_step) * ways.row_step
    rounds = np.ceil(tiling.waves / resident)
    length = np.minimum(tiling.steps * ways.tile_m * ways.tile_n / 3e6, 1.3)  # of a tile's time
    later_rounds = rounds - (1 - SOME)
    return {
        "strips": tiling.strips,
        "most_strips": tiling.most_strips,
        "columns": tiling.columns,
        "load": tiling.load,
        "waves": tiling.waves,
        "rounds": rounds,  # of blocks that share an SM
        "steps": tiling.steps,
        "rows": tiling.rows,
        "width": width,  # of x, that a tile multiplies
        "fetched": tiling.rows if query.groups == "dense" else width,
        "idle": np.abs(rounds * resident - tiling.load) + SOME,
        "later_rounds": later_rounds,
        "later_strips": tiling.strips - (1 - SOME) * query.active_groups,
        "later_columns": tiling.columns - (1 - SOME),
        "drift": length * length * later_rounds / rounds,
        "wander": np.minimum(length * length * later_rounds, 1.0),  # short tiles drift too, as in a random walk
        # Only the hidden units read these, and they do best with the values themselves, not their logarithms.
        "busy": np.exp(tiling.load / tiling.waves),
        "first_rounds": np.exp(np.minimum(tiling.load / resident, 3.0)),
        "first_strips": np.exp(np.minimum(tiling.strips / float(query.active_groups), 4.0)),
    }
