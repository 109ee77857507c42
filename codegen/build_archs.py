"""Chooses the GPU architectures that a build targets."""

import logging
import os
import re
import subprocess
from collections.abc import Collection, Sequence

from .toolchain import BuildError

DEFAULT_ARCH = "sm_90a"

_log = logging.getLogger(__name__)


def choose_archs(requested: Sequence[str] | None, available: Collection[str]) -> list[str]:
    """The architectures requested, else those in GEMMSMITH_ARCHS, else the local GPUs', else the default."""
    text = requested if isinstance(requested, str) else " ".join(requested or ())
    names = re.findall(r"[^\s,;]+", text or os.environ.get("GEMMSMITH_ARCHS", ""))
    chosen = set()
    for name in names or _local_archs(available) or [DEFAULT_ARCH]:
        arch = _match(name, available)
        if arch is None:
            raise BuildError(f"there are no instances for {name!r}; the manifest has: {', '.join(sorted(available))}")
        chosen.add(arch)
    return sorted(chosen)


def _match(name: str, available: Collection[str]) -> str | None:
    """Reads sm_90 and 9.0 as sm_90a, where the manifest has that."""
    name = name.lower()
    if re.fullmatch(r"\d+\.?\d[a-z]?", name):
        name = "sm_" + name.replace(".", "")
    return next((arch for arch in (f"{name}a", name) if arch in available), None)


def _local_archs(available: Collection[str]) -> list[str]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    capabilities = sorted(set(re.findall(r"\d+\.\d", listing)))
    served = [capability for capability in capabilities if _match(capability, available)]
    for capability in capabilities:
        if capability not in served:
            _log.warning(
                "gemmsmith has no instances for the local GPU of compute capability %s; building for %s",
                capability,
                ", ".join(served or [DEFAULT_ARCH]),
            )
    return served
