"""The last steps of every GEMM plan: make the operands readable, choose an instance, launch it."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._core.device import Device, card, profile
from ..._core.plan import Builder, Copies, aligned_copy
from ..._core.product import Product
from ..._core.query import Query
from ..._core.view import View
from ..._families.gemm import Choice
from ..._select.choose import choose
from ..._select.legal import has_kind


def device_of(view: View) -> Device:
    """CPU tensors are planned as for an H100, so that `instance=` is checked for them too."""
    return card(view.device.index) if view.device.type == "cuda" else profile("h100")


def copies_for(product: Product, query: Query, device: Device) -> Copies:
    """The operands that must be copied before any instance can read them. A copy of x is tried first."""
    native = "tn" if product.groups == "k_grouped" else "nt"
    if query.layout == native or has_kind(query, device):
        return {}
    if query.layout[1] == native[1] or has_kind(query._replace(layout=native[0] + query.layout[1]), device):
        return {product.x.index: aligned_copy}
    return {product.w.index: aligned_copy}


def float32_scales(*scales: View | None) -> Copies:
    """Kernels read block scales, and those of gathered tokens, in float32."""
    return {view.index: Tensor.float for view in scales if view and view.dtype != torch.float32}


def add_product(builder: Builder, product: Product, query: Query, instance: str | None = None) -> None:
    """Adds the product's launch, unless there is nothing to write."""
    if product.out.numel:
        add_choice(builder, product, query, choose(query, builder.device, instance))


def add_choice(builder: Builder, product: Product, query: Query, choice: Choice) -> None:
    if choice.instance.wants_counter(query, builder.device):
        product = replace(product, drawn_units=builder.counter())
    builder.launches.append(choice.instance.launch(product, query, choice, builder.device))
