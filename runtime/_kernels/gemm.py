"""Hands a product to the family of its chosen instance."""

from .._core.device import Device
from .._core.plan import Launch
from .._select.choose import Choice
from .._select.query import Query
from . import direct, wgmma
from .product import Product


def launch(product: Product, query: Query, choice: Choice, device: Device) -> Launch:
    if choice.instance.family == "direct":
        return direct.launch(product, query, choice)
    return wgmma.launch(product, query, choice, device)
