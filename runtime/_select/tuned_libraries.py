"""Loads the instances that the tuner built beyond the shipped ones. They lie in a folder beside their table."""

import hashlib
from pathlib import Path

from .._core.device import open_library
from .._core.installation import ROOT
from .._core.instance import Instance
from .._core.manifest import Manifest
from .._core.memo import once


def folder_of(table: Path) -> Path:
    table = table.resolve()
    return table.with_name(f"{table.name}.kernels")


@once(1)
def _sources() -> str:
    """A kernel takes its parameters only as the release that it was built from gives them."""
    codegen = ROOT / "codegen"
    files = [*(ROOT / "templates").rglob("*.*"), *(codegen / "families").glob("*.py"), codegen / "vocabulary.py"]
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def name_of(content: bytes) -> str:
    return f"{_sources()}-{hashlib.sha256(content).hexdigest()[:12]}.so"


@once(256)
def _load(path: Path) -> dict[str, Instance]:
    try:
        intact = name_of(path.read_bytes()) == path.name
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if not intact:
        raise ValueError(f"{path} is damaged, or was built by another version of gemmsmith; tune again")
    try:
        library = open_library(path)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return Manifest(library.manifest(), library).instances


def load(table: Path, library: str) -> dict[str, Instance]:
    if Path(library).name != library:
        raise ValueError(f"its library must be a file in {folder_of(table)}, not {library!r}")
    return _load(folder_of(table) / library)
