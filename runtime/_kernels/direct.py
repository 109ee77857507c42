"""Launches templates/direct."""

from .._core.device import Device
from .._core.plan import Launch
from .._core.view import ceil_div
from .._select.query import Query
from .._select.rank import Choice
from .product import Product, operand


def launch(product: Product, query: Query, choice: Choice, device: Device) -> Launch:
    instance, warps = choice.instance, choice.splits
    rows, cols = instance.tile
    return Launch(
        instance,
        grid=(ceil_div(product.n, cols), query.most_strips(rows) + product.zero_rest, 1),
        threads=device.warp * warps,
        shared_bytes=warps * instance.warp_shared_bytes,
        params={
            "x": operand(product.x),
            "w": operand(product.w),
            "problem": product.params(),
            "blocks": product.block_params,
        },
    )
