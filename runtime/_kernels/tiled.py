"""Launches templates/tiled."""

from typing import Any

from .._core.device import Device
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .._select.query import Query
from .._select.rank import Choice
from .product import Product, operand

BAND_ROWS = 1024  # of x, that stay in L2 while the weights pass


def _operand(view: View, k_major: bool) -> dict[str, Any]:
    return operand(view if k_major else view.permuted(0, 2, 1))


def _expert(product: Product, query: Query, device: Device) -> dict[str, Any]:
    gather = product.extra["gather"]
    return {
        "tokens": gather["tokens"],
        "weights": gather["weights"],
        "up_bytes": product.up.address - product.w.address if product.up else 0,
        "gating": product.extra["gating"],
        "activation": device.manifest.enumerator("Activation", query.activation),
        "clamp": product.extra["clamp"],
        "blocks": product.extra["blocks"],
    }


def launch(product: Product, query: Query, choice: Choice, device: Device) -> Launch:
    instance, rows = choice.instance, choice.instance.tile[0]
    units, strips = query.most_strips(rows) * ceil_div(product.n, instance.tile_cols), ceil_div(product.m, rows)
    blocks = min(units, query.max_sms if query.max_sms and query.max_sms < device.sms else device.max_blocks)
    # With counts, the last units may be empty, and a die that was given those would idle.
    by_die = device.like.die_sms and blocks == units and not (product.counts and product.layout != "k_grouped")
    params = {
        "x": _operand(product.x, instance.layout[0] == "n"),
        "w": _operand(product.w, instance.layout[1] == "t"),
        "problem": product.params(),
        "blocks": product.block_params,
        "units": units,
        "band": ceil_div(strips, ceil_div(strips * rows, BAND_ROWS)),
        "dies": ceil_div(device.sms, device.like.die_sms) if by_die else 1,
        **(_expert(product, query, device) if query.activation != "none" else {}),
    }
    return Launch(instance, (blocks, 1, 1), instance.threads, instance.shared_bytes, params)
