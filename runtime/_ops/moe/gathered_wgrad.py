"""The weight gradient of an expert's projection, one of whose operands is still in the order of the tokens."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, aligned_copy, on_cpu
from ..._core.product import Gather, Product
from ..._core.view import View
from ..._dispatch.operator import Operator
from ..._select.legal import has_kind
from ..gemm import reference as products
from ..gemm.launch import add_product
from ..results import deliver
from . import reference
from .sorted_tokens import add_sorted_copy, can_gather, check_sorted


def _shape(rows: Any, source: Any, sizes: Any, source_first: bool) -> tuple[int, int, int]:
    first, second = (source, rows) if source_first else (rows, source)
    return sizes.shape[0], first.shape[1], second.shape[1]


def _product(rows: View, source: View, sizes: View, out: View, source_first: bool) -> Product:
    x, w = (each.permuted(1, 0).with_leading() for each in ((source, rows) if source_first else (rows, source)))
    return Product("k_grouped", sizes.shape[0], x, w, out, counts=sizes)


def plan(
    request: Request,
    rows: View,
    source: View,
    tokens: View,
    sizes: View,
    total: View,
    source_first: Any,
    out_dtype: Any,
    instance: str | None = None,
) -> Plan:
    """`grouped_gemm_wgrad(rows, source[tokens])`, or with `source_first` the same with its operands swapped.

    `instance`, which the operator lacks, lets tests and sweeps name the kernel.
    """
    checks.required("rows", rows, checks.HALVES, "[R, N]")
    checks.required("source", source, (rows.dtype,), "[T, K]")
    checks.within_limit("rows or source", *rows.shape, *source.shape)
    check_sorted(rows.shape[0], tokens, sizes, total)
    checks.flag("source_first", source_first)
    shape = _shape(rows, source, sizes, source_first)
    dtype = checks.result_dtype(None, out_dtype, shape, rows.dtype)

    if rows.device.type == "cpu":

        def compute(rows: Tensor, source: Tensor, tokens: Tensor, sizes: Tensor, _: Tensor) -> Tensor:
            picked = reference.gather(source, tokens, None).to(rows.dtype)
            operands = (picked, rows) if source_first else (rows, picked)
            return deliver(products.grouped_gemm_wgrad(*operands, sizes, None), None, None, dtype)

        return on_cpu(compute)

    if not rows.runs_along(1):
        return request.after_copying({rows.index: aligned_copy})
    builder = Builder(request)
    out = builder.allocate(shape, dtype)
    product = replace(_product(rows, source, sizes, out, source_first), gather=Gather(tokens, of_w=not source_first))
    if not (can_gather(source, tokens) and has_kind(product.query(True), builder.device)):
        product = _product(rows, add_sorted_copy(builder, source, tokens, total), sizes, out, source_first)
    add_product(builder, product, product.query(True), instance)
    return builder.finish(out)


GATHERED_WGRAD = Operator(
    "gathered_wgrad",
    plan,
    inputs="Tensor rows, Tensor source, Tensor tokens, Tensor sizes, Tensor total",
    options="bool source_first=False, ScalarType? out_dtype=None",
    outputs=(),
    results=lambda a: [(_shape(a.rows, a.source, a.sizes, a.source_first), a.out_dtype or a.rows.dtype)],
)
