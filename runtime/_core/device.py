"""What selection knows about a GPU, from the card itself or from a profile."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from . import settings
from .installation import PACKAGE
from .instance import Instance
from .manifest import Manifest, shipped
from .memo import once
from .profiles import PROFILES, Profile

if TYPE_CHECKING:
    from .._binding import Library

MAX_CLUSTER = 8
MAX_CARDS = 128  # as many as torch can index
HOPPER = "sm_90a"
TEGRA = ("sm_87", "sm_101")  # Jetson's GPUs, which the code for the rest of their generation does not serve
MEMORY_KILOHERTZ, MEMORY_BITS = 36, 37  # attributes of a card, as NVIDIA's driver numbers them

# For tests and benchmarks: the "arch" that cards run, and the most "shared_bytes" that they offer. Set it before the
# first call. A plan sets "plain_maps" when the driver has refused a clipped tensor map.
held: dict[str, Any] = {}

Family = TypeVar("Family", bound=Instance)


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    arch: str  # of the code that it runs; sm_80@sm_90 is an A100's code on an H100
    sms: int
    shared_bytes: int  # that one block may use
    clusters: tuple[int, ...]  # by size: how many run at once, at one block an SM
    terabytes: float  # a second, from memory
    manifest: Manifest
    like: Profile  # whose SMs are taken to be as fast as its own
    index: int = -1  # of the card; a profile has none
    plain_maps: bool = False  # its driver takes only the tensor maps that NVIDIA documents

    @functools.cached_property
    def instances(self) -> list[Instance]:
        """The instances that were built for it, fit it and are meant for its driver."""
        return [
            instance
            for instance in self.manifest.instances.values()
            if self.arch in instance.archs and instance.shared_bytes <= self.shared_bytes
            if instance.suits(clips=self.clips)
        ]

    def built(self, family: type[Family], suits: Callable[[Family], bool], purpose: str) -> list[Family]:
        """Its instances of a family that suit a purpose. There is at least one, or the error names the purpose."""
        found = [instance for instance in self.instances if isinstance(instance, family) and suits(instance)]
        if not found:
            raise RuntimeError(f"this build has no {family.family} kernel for {purpose}; a full build has one")
        return [instance for instance in found if instance.name == settings.active().preferred] or found

    @property
    def source_arch(self) -> str:
        """The architecture that its code was written for, which for a stand-in is not the card's own."""
        return self.arch.partition("@")[0]

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def warp(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def max_blocks(self) -> int:
        """The most blocks along a grid's x. HIP counts threads there, in 32 bits."""
        return 2**22 - 1 if self.is_amd else 2**31 - 1

    @property
    def starts_early(self) -> bool:
        """Whether its kernels are built to start while the one before runs."""
        return self.arch == HOPPER

    @property
    def clips(self) -> bool:
        """Whether its kernels may use clipped tensor maps, which templates/wgmma/tma.cuh explains."""
        return self.arch == HOPPER and not self.plain_maps

    @property
    def fp8(self) -> tuple[torch.dtype, torch.dtype]:
        """Its e4m3 and its e5m2."""
        if self.arch == "gfx942":
            return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
        return torch.float8_e4m3fn, torch.float8_e5m2

    def check_format(self, name: str, dtype: torch.dtype) -> None:
        if dtype.is_floating_point and dtype.itemsize == 1 and dtype not in self.fp8:
            raise TypeError(
                f"{name} is {dtype}, but FP8 on {self.name} is {self.fp8[0]} or {self.fp8[1]}; "
                "gemmsmith.fp8.convert converts e4m3 weights"
            )


def own_e4m3(place: torch.device) -> torch.dtype:
    if place.type != "cuda" or not torch.version.hip:
        return torch.float8_e4m3fn
    return card(torch.cuda.current_device() if place.index is None else place.index).fp8[0]


def open_library(path: Path) -> "Library":
    try:
        from .._binding import Library
    except ImportError as error:
        raise RuntimeError("gemmsmith is not built for this Python; run `pip install .` in its checkout") from error
    return Library(str(path))


@once(1)
def library() -> "Library":
    """The kernels of the vendor that torch was built for."""
    return open_library(PACKAGE / _library_name())


def _library_name() -> str:
    return f"libgemmsmith_{'hip' if torch.version.hip else 'cuda'}.so"


def _runnable(own: str, manifest: Manifest) -> list[str]:
    """The manifest's architectures that a card runs, the best first. Stand-ins come last."""
    archs = sorted({arch for instance in manifest.instances.values() for arch in instance.archs}, reverse=True)
    # NVIDIA's code also runs on the later GPUs of its generation.
    inherits = own.startswith("sm_") and own not in TEGRA
    earlier = [arch for arch in archs if inherits and re.fullmatch(rf"{own[:-1]}\d", arch) and arch < own]
    return [arch for arch in archs if arch in (own, f"{own}a")] + earlier + [a for a in archs if a.endswith(f"@{own}")]


def _no_kernels(name: str, own: str) -> RuntimeError:
    known = sorted({arch for instance in shipped().instances.values() for arch in instance.archs})
    advice = next(
        (f"reinstall with GEMMSMITH_ARCHS={arch}" for arch in _runnable(own, shipped())),
        f"no build has any, as gemmsmith supports only {', '.join(known)}",
    )
    return RuntimeError(f"there are no kernels for {name} ({own}): {advice}")


def _like(archs: Iterable[str]) -> Profile:
    return next(profile for arch in archs for profile in PROFILES.values() if profile.arch == arch)


def _clusters(manifest: Manifest, index: int, shared_bytes: int) -> list[int]:
    """Clusters cannot span the chip's partitions, whose sizes differ from card to card."""
    name = next(name for name, instance in manifest.instances.items() if HOPPER in instance.archs)
    probe = library().kernel(name, HOPPER, index, shared_bytes - 4096)
    return [
        library().resident_clusters(probe, index, 32, shared_bytes - 4096, size) for size in range(2, MAX_CLUSTER + 1)
    ]


def _terabytes(index: int) -> float:
    """The peak of its memory, which moves data on both edges of the clock. torch 2.8 does not tell it."""
    attribute, kilohertz, bits = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute, ctypes.c_int(), ctypes.c_int()
    if status := attribute(ctypes.byref(kilohertz), MEMORY_KILOHERTZ, index) or attribute(
        ctypes.byref(bits), MEMORY_BITS, index
    ):
        raise RuntimeError(f"cuDeviceGetAttribute failed with error {status} for the memory of card {index}")
    return 2e3 * kilohertz.value * bits.value / 8e12


@once(MAX_CARDS)
def card(index: int) -> Device:
    """The GPU with this index. The manifest comes from the library itself, so the two cannot disagree."""
    properties: Any = torch.cuda.get_device_properties(index)
    own = properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    if not (PACKAGE / _library_name()).is_file():
        raise _no_kernels(properties.name, own)
    manifest = Manifest(library().manifest())
    runnable = _runnable(own, manifest)
    if not runnable:
        raise _no_kernels(properties.name, own)
    arch = held.get("arch") or runnable[0]
    if arch not in runnable:
        raise ValueError(f"this build runs {', '.join(runnable)} on {properties.name}, not {arch}")

    like = _like(_runnable(own, shipped()))
    # Every AMD GPU of one architecture has the same LDS.
    shared_bytes = like.shared_bytes if torch.version.hip else properties.shared_memory_per_block_optin
    sms = properties.multi_processor_count
    clusters = (0, sms, *(_clusters(manifest, index, shared_bytes) if arch == HOPPER else ()))
    shared_bytes = min(shared_bytes, held.get("shared_bytes") or shared_bytes)
    terabytes = _terabytes(index) if arch == HOPPER else like.terabytes * sms / like.sms
    plain_maps = held.get("plain_maps", False)
    return Device(properties.name, arch, sms, shared_bytes, clusters, terabytes, manifest, like, index, plain_maps)


@once(len(PROFILES))
def profile(name: str) -> Device:
    if name not in PROFILES:
        raise ValueError(f"device must be None or one of the profiles {', '.join(PROFILES)}, not {name!r}")
    like = PROFILES[name]
    clusters = (0, like.sms, *like.clusters)
    return Device(like.name, like.arch, like.sms, like.shared_bytes, clusters, like.terabytes, shipped(), like)
