"""The factors whose products load each part of a Hopper GPU. Each family's `hopper_limits` lists those products.

A factor belongs to the card, the instance, the query, or how the instance tiles the query. A flag is 0 or 1.
"""

import math

import numpy as np

from .._core.device import Device
from .._core.instance import families
from .._core.profiles import PROFILES
from .._core.query import Query
from .._core.vocabulary import PACKED
from .._families.gemm import Array, GemmInstance, HopperTraits
from .._families.l2 import BAND_ROWS, L2_MEGABYTES, streams_weights
from .tiling import Candidates, Tiling

SOME = 0.03  # keeps a factor that is no flag above zero, so that its logarithm is smooth
UNSEEN = ("byte_time", "sm_share")  # by the hidden units

FAMILIES = [each for each in families() if issubclass(each, GemmInstance) and each.hopper_limits]


def card_factors(device: Device) -> dict[str, float]:
    """Each is 1 on an H100 SXM."""
    h100, h200 = PROFILES["h100"], PROFILES["h200"]
    return {
        "byte_time": h100.terabytes / device.terabytes,
        "sm_share": h100.sms / device.sms,  # of the work that all SMs divide
        # The hidden units read this once a second card is swept, and then never beyond the cards that can be.
        "bandwidth": min(max(device.terabytes, h100.terabytes), h200.terabytes) / h100.terabytes,
    }


def instance_factors(candidates: Candidates) -> dict[str, Array]:
    column, x_bytes, w_bytes = candidates.column, candidates.x_bytes, candidates.w_bytes
    traits = dict(zip(HopperTraits._fields, column(lambda each: each.hopper_traits()).T, strict=True))
    warps = traits.pop("resident_warps")
    return {
        **{each.family: np.array([type(own) is each for own, _ in candidates.each]) for each in FAMILIES},
        "tile_m": candidates.tile_m,
        "tile_n": candidates.tile_n,
        "x_row": candidates.tile_k * x_bytes / 128,  # what a step reads of a row
        "w_row": candidates.tile_k * w_bytes / 128,
        "splits": candidates.splits,
        "split_k": candidates.split_k,
        "cluster_m": candidates.cluster_m,
        "cluster_n": candidates.cluster_n,
        "clustered": candidates.cluster_m * candidates.cluster_n > 1,
        "resident": np.clip(
            warps // np.where(candidates.split_k, 1, candidates.splits), 1, 32
        ),  # blocks that share an SM
        **traits,
        "blockwise": column(lambda each: each.blockwise),
        "packed": column(lambda each: each.w_dtype in PACKED),
        "widens": w_bytes < x_bytes,
        "integer": column(lambda each: each.dtype == "i8"),
        "x_bytes": x_bytes,
        **{name: np.full(len(x_bytes), value) for name, value in card_factors(candidates.device).items()},
    }


def _straddles(pitch: float) -> float:
    """Rows that start between the lines of L2 take more requests, and more still between its sectors."""
    return 0 if pitch % 128 == 0 else 0.5 if pitch % 32 == 0 else 1


def query_factors(query: Query) -> dict[str, float]:
    x, w, out = query.megabytes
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
        "gather": query.gather,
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


def tiling_factors(candidates: Candidates, resident: Array, tiling: Tiling, query: Query) -> dict[str, Array]:
    if query.groups == "stacked":
        width = np.minimum(np.maximum(tiling.rows + candidates.row_step / 2, candidates.row_step), candidates.tile_m)
    else:
        width = np.ceil(tiling.rows / candidates.row_step) * candidates.row_step
    rounds = np.ceil(tiling.waves / resident)
    length = np.minimum(tiling.steps * candidates.tile_m * candidates.tile_n / 3e6, 1.3)  # of a tile's time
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
