"""What every kernel instance declares, and the vocabulary of the catalog's axes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any, ClassVar, Self

from . import vocabulary
from .platforms import PLATFORMS

BITS = {element.name: element.bits for element in vocabulary.ELEMENTS}
PACKED_BITS = {element: BITS[element] for element in vocabulary.PACKINGS}  # of the weight-only formats
MICROSCALED = {element: each.group_size for element, each in vocabulary.PACKINGS.items() if each.group_size}
INPUT_TYPES = tuple(dict.fromkeys(dtype for each in vocabulary.FORMATS for dtype in each.inputs))  # of a GEMM's x
ACTIVATIONS = tuple(activation.name for activation in vocabulary.ACTIVATIONS)
GROUP_LAYOUTS = ("dense", "stacked", "padded", "k_grouped")
SCALE_BLOCK = 128  # elements of K that share a block scale
MIN_GROUP_SIZE = 32  # the fewest elements of packed weights that share a scale

# The plain weights that each type of x is multiplied by.
_PLAIN_WEIGHTS = {dtype: each.element for each in vocabulary.FORMATS if not each.packing for dtype in each.inputs}


class IllegalInstanceError(ValueError):
    """The axes describe a kernel that cannot exist."""


class Cpp(str):
    """Text that goes into the source as it is, where a plain string would be quoted."""


class CppType(Cpp):
    """The name of a type, which a config holds as an alias."""


def member(value: str, enum: str) -> str:
    """How a C++ enum spells an axis value: "k_grouped" is KGrouped, and the Type "e4m3" is E4M3."""
    return value.upper() if enum == "Type" else value.title().replace("_", "")


def enumerator(enum: str, value: str) -> Cpp:
    """The qualified C++ name of an axis value: ("Groups", "k_grouped") gives Groups::KGrouped."""
    return Cpp(f"{enum}::{member(value, enum)}")


def weight_type(dtype: str, weights: str = "plain") -> str:
    """The element type of w. Plain weights are of x's type, except that FP8 ones are always e4m3."""
    return _PLAIN_WEIGHTS[dtype] if weights == "plain" else weights


def packed_with(bits: int) -> list[str]:
    """The weight-only formats whose codes have so many bits."""
    return [element for element, own in PACKED_BITS.items() if own == bits]


def per_scale_word(w_dtype: str) -> int:
    """The fewest packed weights that share a word of scales. A microscaled format has four scales in each."""
    return 4 * MICROSCALED[w_dtype] if w_dtype in MICROSCALED else MIN_GROUP_SIZE


def one_of(axis: str, value: object, allowed: Collection[object]) -> Iterator[str]:
    """An objection, unless `value` is allowed."""
    if value not in allowed:
        yield f"{axis} must be one of {', '.join(map(str, allowed))}, not {value}"


@dataclass(frozen=True, kw_only=True)
class Instance(ABC):
    """One kernel. A family subclasses it with a field for each axis; an illegal one cannot be constructed."""

    family: ClassVar[str]  # its name, and its folder under templates/
    params: ClassVar[str]  # the struct that it takes
    platforms: ClassVar[tuple[str, ...]] = ("sm90",)  # that the family is written for
    inherited_by: ClassVar[tuple[str, ...]] = ()  # the platforms that ship Hopper's instances of it as their own
    general_on: ClassVar[tuple[str, ...]] = ()  # the platforms where it takes every product; each has one such family
    header_templates: ClassVar[Mapping[str, str]] = {}  # by the file of generated/include that each is rendered to

    platform: str = "sm90"

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        """The instance that a command line with these axis values asks for."""
        return cls(**flags)

    def __post_init__(self) -> None:
        # Later rules may rely on earlier ones, so only the first objection is asked for.
        if reason := next(self._all_objections(), None):
            axes = ", ".join(f"{axis}={value}" for axis, value in asdict(self).items())
            raise IllegalInstanceError(f"illegal {self.family} instance: {reason} ({axes})")

    def _all_objections(self) -> Iterator[str]:
        yield from one_of("platform", self.platform, self.platforms)
        yield from self.objections()
        if not self.archs:
            yield f"no {self.platform} GPU has {self.shared_bytes} bytes of shared memory for a block"

    @abstractmethod
    def objections(self) -> Iterator[str]:
        """The legality rules that this instance breaks."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Its symbol, which spells its axes. Tuned tables hold it, so one that has shipped never changes."""

    @property
    @abstractmethod
    def threads(self) -> int:
        """The most threads that a block may have."""

    @property
    def shared_bytes(self) -> int:
        """The most dynamic shared memory that a block uses."""
        return 0

    @property
    def min_blocks(self) -> int:
        """How many blocks the compiler must leave registers for on one SM."""
        return 1

    @property
    def packed(self) -> bool:
        """Whether its weights are in a weight-only format."""
        return False

    @property
    def vendor(self) -> str:
        return PLATFORMS[self.platform].vendor

    @property
    def warp(self) -> int:
        return PLATFORMS[self.platform].warp

    @property
    def archs(self) -> list[str]:
        """The architectures of its platform whose shared memory it fits."""
        return [arch for arch, limit in PLATFORMS[self.platform].archs.items() if self.shared_bytes <= limit]

    @property
    def header(self) -> str:
        """The file under templates/ that defines `entry`."""
        return f"{self.family}/kernel.cuh"

    @property
    def entry(self) -> str:
        """The device function that is the kernel's body."""
        return f"{self.family}::run"

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The constants that `entry` is instantiated with, as the family's config.h documents them."""

    def macros(self) -> dict[str, str]:
        """The string literals that `header` needs before it is included."""
        return {}

    def derived(self) -> dict[str, Any]:
        """What the runtime needs to know beyond the axes."""
        return {}

    def record(self) -> dict[str, Any]:
        """Its entry in the manifest."""
        return {
            "name": self.name,
            "family": self.family,
            "file": f"{self.family}/{self.name}{PLATFORMS[self.platform].suffix}",
            "archs": self.archs,
            "params": self.params,
            "threads": self.threads,
            "shared_bytes": self.shared_bytes,
            **asdict(self),
            **self.derived(),
        }


def each(family: type[Instance], **axes: Any) -> Iterator[Instance]:
    """An instance for every combination of the axes: a list gives several values, anything else one."""
    for values in product(*(value if isinstance(value, list) else [value] for value in axes.values())):
        yield family(**dict(zip(axes, values, strict=True)))
