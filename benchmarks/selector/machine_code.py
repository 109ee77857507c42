"""Tells kernels apart by their machine code, which a new name or comment in the source does not change."""

import functools
import hashlib
from pathlib import Path

from elftools.elf.elffile import ELFFile

CUBINS = Path(__file__).parents[2] / "build" / "cubins" / "sm_90a"


@functools.cache
def code_hash(instance: str) -> str | None:
    """Of the instance as this checkout last built it, or None if it has not."""
    cubin = next(CUBINS.glob(f"{instance}.cubin.*.cubin"), None)
    if cubin is None:
        return None
    with cubin.open("rb") as file:
        code = b"".join(each.data() for each in ELFFile(file).iter_sections() if each.name.startswith(".text."))
    return hashlib.sha256(code).hexdigest()[:8]
