"""Checks a checkpoint's folder before transformers opens it, whose errors often name no file."""

import json
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..checkpoints.files import listed, read_json
from .reading import read_files

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
JSON_FILES = ("config.json", "generation_config.json", INDEX)


def check(path: str | PathLike[str], revision: str | None, subfolder: str) -> None:
    """Anything that may name a repository of the Hub passes."""
    if Path(path).is_file():
        raise NotADirectoryError(f"{path} is a file: give the checkpoint's folder")
    if not Path(path).exists():
        if not isinstance(path, str) or path.startswith(("/", ".", "~")):
            raise FileNotFoundError(f"there is no folder {path}")
        return
    if revision is not None:
        raise ValueError(f"revision applies to a repository of the Hub, and {path} is a folder")
    folder = Path(path, subfolder)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json")
    if (folder / INDEX).is_file() and not (folder / WEIGHTS).exists():
        _check_index(folder, read_json(folder / INDEX).get("weight_map"))
    if not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise FileNotFoundError(f"{folder} has no {WEIGHTS}")


def _check_index(folder: Path, shards: Any) -> None:
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise ValueError(f"{folder / INDEX} must have a weight_map from the names of tensors to those of files")
    for shard in sorted(set(shards.values())):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ValueError(f"{folder / INDEX} names {shard}, which is outside the checkpoint")
        if not (folder / shard).is_file():
            raise FileNotFoundError(f"{folder} has no {shard}")
    if absent := shards.keys() - read_files(folder / shard for shard in sorted(set(shards.values()))).keys():
        raise ValueError(f"{folder / INDEX} lists tensors that no file holds: {listed(absent)}")


def mended(path: str | PathLike[str]) -> TemporaryDirectory[str] | None:
    """Links and corrected copies, if transformers would refuse JSON as Windows editors save it, or a bare index."""
    files = [file for name in JSON_FILES if (file := Path(path, name)).is_file()]
    contents = {file.name: read_json(file) for file in files}
    if is_bare := INDEX in contents and "metadata" not in contents[INDEX]:
        contents[INDEX]["metadata"] = {}
    if not is_bare and all(json.detect_encoding(file.read_bytes()) == "utf-8" for file in files):
        return None
    copy = TemporaryDirectory()
    for file in Path(path).iterdir():
        if file.name in contents:
            Path(copy.name, file.name).write_text(json.dumps(contents[file.name]))
        else:
            Path(copy.name, file.name).symlink_to(file.resolve())
    return copy
