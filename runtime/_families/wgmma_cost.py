"""What a wgmma instance costs."""

from .gemm import Limits

_BETWEEN_TILES = {
    "waves serial": 0.3,
    "later_rounds width tile_n serial store": 2.5e-5,
    "later_rounds split_k": 1.5,  # each of its tiles is a new block
    "later_rounds width tile_n split_k": 1.5e-4,
}
HOPPER_LIMITS: Limits = {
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
}
