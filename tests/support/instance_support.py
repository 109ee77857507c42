"""Parametrizes tests by the instances of the manifest. Their operands and drivers are those of the `check` command."""

import pytest
from target import INSTANCES, TARGET

from gemmsmith._core import vocabulary
from gemmsmith._families.gemm import GemmInstance

DTYPES = vocabulary.DTYPES | dict(zip(("e4m3", "e5m2"), TARGET.fp8, strict=True))
LONG_K = 128256  # a vocabulary


def instances(wanted):
    found = [each for each in INSTANCES if wanted(each)]
    return pytest.mark.parametrize("instance", found, ids=lambda each: each.name)


def is_quantized(instance):
    """In any way but FP8 with a scale for each row."""
    return instance.blockwise or instance.w_dtype in ("i8", *vocabulary.PACKED)


def serves_an_operator(instance):
    """Whether it is a GEMM that a public operator can be told to use."""
    if not isinstance(instance, GemmInstance):
        return False
    return not (
        instance.gather or instance.activation != "none" or (instance.groups == "k_grouped" and instance.blockwise)
    )


def is_first_gemm(instance):
    """Of an expert, with a result of 16 bits."""
    return isinstance(instance, GemmInstance) and instance.activation != "none" and instance.epilogue == "store"


def gemms(*groups, only=lambda _: True):
    def wanted(each):
        return serves_an_operator(each) and each.groups in groups

    return instances(lambda each: wanted(each) and only(each))
