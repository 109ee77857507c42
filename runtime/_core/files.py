"""Reads and replaces the files that users name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

MAX_TEXT_BYTES = 64 << 20  # of a CSV or JSON file, whose parsed form takes tens of times as much memory


def read_bounded(path: Path) -> bytes:
    """A pipe has no size to ask for, so this reads up to the limit."""
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a CSV or JSON file")
    return content


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. That file then takes the place of `path` and its mode, or the mode of any new file."""
    with TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
