"""What selection knows about a GPU, from the card itself or from a profile."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .manifest import PACKAGE, Instance, Manifest, shipped

if TYPE_CHECKING:
    from .._binding import Library

MAX_CLUSTER = 8


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    arch: str
    sms: int
    shared_bytes: int  # that one block may use
    clusters: tuple[int, ...]  # by size: how many run at once, at one block an SM
    manifest: Manifest
    index: int = -1  # of the card; a profile has none

    @functools.cached_property
    def instances(self) -> list[Instance]:
        """Those that were built for it and fit."""
        return [
            instance
            for instance in self.manifest.instances.values()
            if self.arch in instance.archs and instance.shared_bytes <= self.shared_bytes
        ]


@functools.cache
def library() -> "Library":
    path = PACKAGE / "libgemmsmith_cuda.so"
    try:
        from .._binding import Library
    except ImportError as error:
        raise RuntimeError("gemmsmith is not built for this Python; run `pip install .` in its checkout") from error
    return Library(str(path))


@functools.cache
def card(index: int) -> Device:
    """The GPU with this index. The manifest comes from the library itself, so the two cannot disagree."""
    properties = torch.cuda.get_device_properties(index)
    plain = f"sm_{properties.major}{properties.minor}"
    manifest = Manifest(library().manifest())
    arch = next((a for each in manifest.instances.values() for a in each.archs if a.rstrip("a") == plain), None)
    if arch is None or torch.version.hip:
        known = sorted({arch for instance in shipped().instances.values() for arch in instance.archs})
        advice = next(
            (f"reinstall with GEMMSMITH_ARCHS={arch}" for arch in known if arch.rstrip("a") == plain),
            f"no build has any, as gemmsmith supports only {', '.join(known)}",
        )
        raise RuntimeError(f"there are no kernels for {properties.name} ({plain}): {advice}")

    # Clusters cannot span the chip's partitions, whose sizes differ from card to card.
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    probe = library().kernel(next(iter(manifest.instances)), arch, index, shared_bytes - 4096)
    clusters = [
        library().resident_clusters(probe, index, 32, shared_bytes - 4096, size) for size in range(2, MAX_CLUSTER + 1)
    ]
    sms = properties.multi_processor_count
    return Device(properties.name, arch, sms, shared_bytes, (0, sms, *clusters), manifest, index)


PROFILES: dict[str, Callable[[], Device]] = {
    "h100": lambda: Device("NVIDIA H100 SXM", "sm_90a", 132, 232448, (0, 132, 66, 39, 30, 22, 17, 15, 15), shipped()),
}


@functools.cache
def profile(name: str) -> Device:
    if name not in PROFILES:
        raise ValueError(f"device must be None or one of the profiles {', '.join(PROFILES)}, not {name!r}")
    return PROFILES[name]()
