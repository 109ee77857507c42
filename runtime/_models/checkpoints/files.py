"""The files of a checkpoint, and the account of which of their tensors were used."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..._core.files import read_bounded, replacing

WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
MOST_LISTED = 8


def listed(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:MOST_LISTED])
    return shown if len(names) <= MOST_LISTED else f"{shown} and {len(names) - MOST_LISTED} more"


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{source} must hold a JSON object, not {type(content).__name__}")
    return content


def read_json(path: str | PathLike[str]) -> dict[str, Any]:
    return parse_json(read_bounded(Path(path)), path)


def read_tensors(path: str | PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors map the file, so nothing is read before it is used, and whatever is kept must be copied."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


@contextmanager
def raising_os_errors(path: str | PathLike[str]) -> Iterator[None]:
    """safetensors reports a failed write as an error of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], configs: Iterable[Any]) -> None:
    """Names and shards the files as transformers does. The earlier ones stay until all the new ones are whole."""
    from huggingface_hub import save_torch_state_dict

    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=folder) as aside, raising_os_errors(folder):
        save_torch_state_dict(tensors, aside)
        for config in configs:
            config.save_pretrained(aside)
        written = {file.name: file for file in Path(aside).iterdir()}
        for name, file in written.items():
            with replacing(folder / name) as partial:
                file.replace(partial)
    for file in folder.iterdir():
        if WEIGHT_FILE.fullmatch(file.name) and file.name not in written:
            file.unlink()


class Stored:
    """A checkpoint's tensors under the model's names. Errors spell names as the checkpoint does."""

    def __init__(self, tensors: dict[str, Tensor], rename: Callable[[str], str] = str) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._spellings: dict[str, str] = {}
        for stored, tensor in tensors.items():
            name = rename(stored)
            if name in self._tensors:
                raise ValueError(f"the checkpoint has both {self._spellings[name]} and {stored} for the model's {name}")
            self._tensors[name] = tensor
            self._spellings |= {name: stored, name.rpartition(".")[0]: stored.rpartition(".")[0]}
        self.unused = set(self._tensors)

    def spelled(self, name: str) -> str:
        owner, dot, last = name.rpartition(".")
        return self._spellings.get(name) or (self.spelled(owner) + dot + last if owner else name)

    def peek(self, name: str) -> Tensor | None:
        return self._tensors.get(name)

    def first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._tensors), None)

    def take(
        self, name: str, shape: Sequence[int] | None = None, dtypes: Collection[torch.dtype] | None = None
    ) -> Tensor:
        if name not in self._tensors:
            raise ValueError(f"the checkpoint lacks {self.spelled(name)}")
        tensor = self._tensors[name]
        if shape is not None and tensor.shape != tuple(shape):
            raise ValueError(f"{self.spelled(name)} must be shaped {list(shape)}, not {list(tensor.shape)}")
        if dtypes is not None and tensor.dtype not in dtypes:
            raise ValueError(f"{self.spelled(name)} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        self.unused.discard(name)
        return tensor

    def skip(self, names: Iterable[str]) -> None:
        """Accounts for tensors that may be there, and are not needed."""
        self.unused.difference_update(names)

    def release(self, prefix: str) -> None:
        """Leaves tensors that were taken only to be checked to another reader."""
        self.unused.update(name for name in self._tensors if name.startswith(prefix))

    def used(self) -> set[str]:
        """As the checkpoint spells them."""
        return {self._spellings[name] for name in self._tensors.keys() - self.unused}
