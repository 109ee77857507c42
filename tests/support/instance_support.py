"""Operands and calls for any instance of the manifest."""

import random

import pytest
from packed_support import FP4_GROUPS, GROUP_SIZES, I8, int8_operand, packed
from support import (
    block_scales,
    guarded,
    integers,
    operand,
)
from target import INSTANCES, TARGET

from gemmsmith._core import vocabulary
from gemmsmith._core.plan import Builder, call
from gemmsmith._core.product import Product
from gemmsmith._families.decode import Decode
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._formats.weights import WEIGHT_ONLY
from gemmsmith._ops.gemm import linear
from gemmsmith._ops.gemm.launch import add_product

DTYPES = vocabulary.DTYPES | dict(zip(("e4m3", "e5m2"), TARGET.fp8, strict=True))
PACKED = {name: each.short_name for name, each in WEIGHT_ONLY.items()}
LONG_K = 128256  # a vocabulary


def instances(wanted):
    found = [each for each in INSTANCES if wanted(each)]
    return pytest.mark.parametrize("instance", found, ids=lambda each: each.name)


def laid_out(values, k_major):
    """A copy with the instance's contiguous dimension, in aligned rows with NaN between them."""
    stored = values if k_major else values.mT
    copy = guarded(stored.shape, stored.dtype, "cuda", pad=16 + -stored.shape[-1] % 16)[0].copy_(stored)
    return copy if k_major else copy.mT


def is_quantized(instance):
    """In any way but FP8 with a scale for each row."""
    return instance.blockwise or instance.w_dtype in ("i8", *PACKED)


def group_sizes(instance):
    return GROUP_SIZES if instance.w_dtype in PACKED and instance.w_dtype not in FP4_GROUPS else [None]


def scaled(shape, dtype, whole, positive=False):
    if dtype == I8:
        return int8_operand(shape, "cuda", whole, positive)
    return integers(shape, dtype, "cuda") if whole else operand(shape, dtype, "cuda", positive)


def weights_for(instance, shape, group_size, whole=False, positive=False, gain=1):
    """w and w_scale."""
    if instance.w_dtype in PACKED:
        how = {"whole": whole, "positive": positive, "gain": gain}
        return packed(shape, PACKED[instance.w_dtype], DTYPES[instance.dtype], "cuda", group_size, **how), None
    w, scale = scaled(shape, DTYPES[instance.w_dtype], whole, positive)
    scale = block_scales(w, 128) if instance.blockwise else scale
    return laid_out(w, isinstance(instance, Decode) or instance.layout[1] == "t"), scale * gain


def operands(instance, x_shape, w_shape, group_size=None, whole=True, positive=False, gain=1):
    """x, w and their scales. `whole` ones have an exact product."""
    x, x_scale = scaled(x_shape, DTYPES[instance.dtype], whole, positive)
    x_scale = block_scales(x, 1) if instance.blockwise else None if instance.w_dtype in PACKED else x_scale
    w, w_scale = weights_for(instance, w_shape, group_size, whole, positive, gain)
    return laid_out(x, instance.layout[0] == "n"), w, x_scale, w_scale


def size_patterns(groups, rows):
    """Empty groups first, last and everywhere; one giant; multiples of nothing; too few and too many rows."""
    ragged = [random.randrange(1, 2 * rows // groups) | 1 for _ in range(groups)]
    return [
        [0, *ragged[1:-1], 0],
        [0] * groups,
        [0, 0, rows, *[0] * (groups - 3)],
        [size * (i % 2) // 2 for i, size in enumerate(ragged)],
        [rows // 2 + 1, -5, *[rows // 3 + 2] * (groups - 2)],
        [1, 15, 17, 33, *ragged[4:]],
    ]


def gemms(*groups, only=lambda _: True):
    def wanted(each):
        return isinstance(each, GemmInstance) and each.groups in groups and each.activation == "none"

    return instances(lambda each: wanted(each) and only(each))


def variants(instance):
    """Its name with the ways of sharing out K, and the keywords that make each block take many tiles."""
    if instance.family == "direct":
        return [{"instance": f"{instance.name}/{warps}"} for warps in (1, 3, 16)]
    if instance.splits_across_blocks:
        return [{"instance": f"{instance.name}/{blocks}"} for blocks in (1, 3, 8)]
    return [{"instance": instance.name}, {"instance": instance.name, "max_sms": 4}]


def fuses_quantizing(instance):
    return instance.w_dtype in ("e4m3", "i8") and instance.dtype in ("bf16", "f16")


def plan_on_few_sms(request, x, w, w_scale, bias, out, name, max_sms):
    """The one kernel of `linear`, which has no such keyword."""
    builder = Builder(request)
    product = Product("dense", 1, *(view and view.with_leading() for view in (x, w, out, None, w_scale, bias)))
    add_product(builder, product, product.query(True, max_sms), name)
    return builder.finish(out)


def run_fused(x, w, w_scale, bias, out, instance, max_sms=None):
    if max_sms:
        return call(plan_on_few_sms, (x, w, w_scale, bias, out), (instance, max_sms))
    return call(linear.plan, (x, w, w_scale, bias, None, None, out), (None, True, instance))
