"""The one definition of every element type, weight format and activation.

The generator turns these rows into the C++ enums, traits and dispatch in generated/include, and into
generated/vocabulary.json, which the runtime reads. Stored tables, recordings and exported programs hold the names, so a
name that has shipped never changes.
"""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Element:
    """The type of a tensor's elements, as kernels and instance names know it. "e4m3" is `Type::E4M3` in C++."""

    name: str
    bits: int
    dtypes: tuple[str, ...] = ()  # that torch has for it; AMD's MI300 uses the second kind of FP8


@dataclass(frozen=True)
class Packing:
    """What a weight-only format adds to its row. Its codec is templates/formats/<short_name>.cuh."""

    short_name: str  # as `PackedWeight.format` gives it
    bits: int  # of one code
    saved_number: int  # that names the format in a saved `PackedWeight`
    group_size: int = 0  # of a microscaled format, which has a byte of scale for so many codes; else the user chooses


@dataclass(frozen=True)
class Format:
    """A way of storing weights, as users name it."""

    name: str
    element: str  # of the weights. A weight-only format introduces an element type of its own
    inputs: tuple[str, ...]  # the element types of x that a GEMM takes beside it, the usual one first
    aliases: tuple[str, ...] = ()
    blockwise: bool = False  # a scale for each block of 128 x 128
    packing: Packing | None = None


@dataclass(frozen=True)
class Activation:
    """An activation function. Its struct is in templates/common/activation.cuh.

    `alpha` and `limit` are the defaults of the constants that it takes, and None for those that it does not.
    """

    name: str
    alpha: float | None = None
    limit: float | None = None


HALVES = ("bf16", "f16")
FP8 = ("e4m3", "e5m2")

PLAIN_ELEMENTS = (
    Element("f32", 32, ("float32",)),
    Element("bf16", 16, ("bfloat16",)),
    Element("f16", 16, ("float16",)),
    Element("e4m3", 8, ("float8_e4m3fn", "float8_e4m3fnuz")),
    Element("e5m2", 8, ("float8_e5m2", "float8_e5m2fnuz")),
    Element("i32", 32, ("int32",)),
    Element("i64", 64, ("int64",)),
    Element("i8", 8, ("int8",)),
)

FORMATS = (
    Format("bf16", "bf16", ("bf16",)),
    Format("f16", "f16", ("f16",)),
    Format("fp8_rowwise", "e4m3", FP8, aliases=("e4m3", "fp8")),
    Format("fp8_block", "e4m3", ("e4m3",), aliases=("block",), blockwise=True),
    Format("int8", "i8", ("i8",), aliases=("i8",)),
    Format("int4_weights", "pi4", HALVES, aliases=("int4", "packed-int4", "pi4"), packing=Packing("int4", 4, 1)),
    Format("int8_weights", "pi8", HALVES, aliases=("packed-int8", "pi8"), packing=Packing("int8", 8, 2)),
    Format("fp8_weights", "pe4m3", HALVES, aliases=("packed-fp8", "pe4m3"), packing=Packing("fp8", 8, 3)),
    Format("mxfp4_weights", "mxfp4", HALVES, aliases=("mxfp4",), packing=Packing("mxfp4", 4, 4, group_size=32)),
    Format("nvfp4_weights", "nvfp4", HALVES, aliases=("nvfp4",), packing=Packing("nvfp4", 4, 5, group_size=16)),
)

ACTIVATIONS = (
    Activation("silu"),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("relu"),
    Activation("relu2"),
    Activation("swiglu_clamped", alpha=1.702, limit=7.0),
    Activation("silu_clamped", limit=10.0),
)

ELEMENTS = (*PLAIN_ELEMENTS, *(Element(each.element, each.packing.bits) for each in FORMATS if each.packing))
PACKINGS = {each.element: each.packing for each in FORMATS if each.packing}  # of the weight-only formats


def table() -> dict[str, list[dict[str, Any]]]:
    """The content of generated/vocabulary.json."""
    return {
        "elements": list(map(asdict, ELEMENTS)),
        "formats": list(map(asdict, FORMATS)),
        "activations": list(map(asdict, ACTIVATIONS)),
    }
