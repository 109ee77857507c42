"""The names by which `explain` and `tune` are told the types of a product."""

from typing import NamedTuple

import torch

DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
}
HALVES = ("bf16", "f16")


class Format(NamedTuple):
    w_dtype: str  # as a Query has it
    inputs: tuple[str, ...]  # the types of x that `gemm` takes beside it, the usual one first
    blockwise: bool = False

    @property
    def quantizes(self) -> bool:
        """Whether `linear` and `Experts` may quantize their 16-bit x for it."""
        return self.inputs[0] not in HALVES


WEIGHTS = {
    "e4m3": Format("e4m3", ("e4m3", "e5m2")),
    "block": Format("e4m3", ("e4m3",), blockwise=True),
    "int8": Format("i8", ("int8",)),
    "packed-int4": Format("pi4", HALVES),
    "packed-int8": Format("pi8", HALVES),
    "packed-e4m3": Format("pe4m3", HALVES),
    "bf16": Format("bf16", ("bf16",)),
    "f16": Format("f16", ("f16",)),
}


def dtype_name(dtype: torch.dtype) -> str:
    """AMD's FP8 goes by the same names."""
    return next(name for name, each in DTYPES.items() if str(dtype).startswith(str(each)))


def plain_weights(dtype: str) -> str:
    return "e4m3" if dtype == "e5m2" else dtype
