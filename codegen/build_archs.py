"""Chooses the GPU architectures that a build targets."""

import contextlib
import logging
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from .platforms import STAND_INS
from .toolchain import BuildError

DEFAULT_ARCH = "sm_90a"
AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# Jetson's GPUs, which the code for the rest of their generation does not serve.
TEGRA = ("sm_87", "sm_101")
# The names that TORCH_CUDA_ARCH_LIST takes for a whole generation.
GENERATIONS = {"ampere": "8.0 8.6", "ada": "8.9", "hopper": "9.0", "blackwell": "10.0 12.0"}

_log = logging.getLogger(__name__)


def choose_archs(requested: Sequence[str] | None, available: Collection[str]) -> list[str]:
    """The architectures requested, else those in GEMMSMITH_ARCHS, else the local GPUs', else the default."""
    text = requested if isinstance(requested, str) else " ".join(requested or ())
    words = re.findall(r"[^\s,;]+", text or os.environ.get("GEMMSMITH_ARCHS", ""))
    names = [name for word in words for name in GENERATIONS.get(word.lower(), word).split()]
    chosen = set()
    for name in names or _local_archs(available) or [DEFAULT_ARCH]:
        if name == "all":
            chosen |= set(available)
        elif arch := name if name in STAND_INS else _match(name.lower(), available):
            chosen.add(arch)
        else:
            raise BuildError(f"there are no instances for {name!r}; the manifest has: {', '.join(sorted(available))}")
    return sorted(chosen)


def _match(name: str, available: Collection[str]) -> str | None:
    """Reads 9.0, 9.0+PTX and sm_90 as sm_90a, and 10.3a as sm_100, whose code runs on the rest of its generation."""
    if found := re.fullmatch(r"(?:sm_|compute_)?(\d+)\.?(\d)[af]?(?:\+ptx)?", name):
        own = f"sm_{found[1]}{found[2]}"
        earlier = [] if own in TEGRA else [f"sm_{found[1]}{minor}" for minor in reversed(range(int(found[2])))]
        return next((arch for arch in (f"{own}a", own, *earlier) if arch in available), None)
    name = name.partition(":")[0]  # as in gfx942:sramecc+:xnack-; the kernels run with any features
    return name if name in available else None


def _nvidia_gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"\d+\.\d", listing)


def _amd_gpus() -> list[str]:
    """The kernel's driver gives gfx90a as 90010, and a CPU as 0."""
    versions: list[int] = []
    for path in AMD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError):  # a container may not read the GPUs that it was not given
            versions += map(int, re.findall(r"gfx_target_version ([1-9]\d*)", path.read_text()))
    return [f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" for version in versions]


def _local_archs(available: Collection[str]) -> list[str]:
    gpus = sorted({*_nvidia_gpus(), *_amd_gpus()})
    served = [gpu for gpu in gpus if _match(gpu, available)]
    for gpu in gpus:
        if gpu not in served:
            instead = ", ".join(served or [DEFAULT_ARCH])
            _log.warning("gemmsmith has no instances for the local GPU (%s); building for %s", gpu, instead)
    return served
