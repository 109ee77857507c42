"""Hands a product to the family of its chosen instance."""

from .._core.device import Device
from .._core.plan import Launch
from .._select.query import Query
from .._select.rank import Choice
from . import direct, tiled, wgmma
from .product import Product

LAUNCHERS = {"direct": direct.launch, "tiled": tiled.launch, "wgmma": wgmma.launch}


def launch(product: Product, query: Query, choice: Choice, device: Device) -> Launch:
    return LAUNCHERS[choice.instance.family](product, query, choice, device)
