"""Adds entries to a table. The file is whole at every moment, and several tuners may share it."""

import fcntl
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..._core.files import replacing
from ..._select import tuned_libraries
from ..._select.table import FORMAT, VERSION, Entry, Gpu, Table, parse_entry, parse_gpu, read_document


def _replace(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def _record(entry: Entry) -> dict[str, Any]:
    record = entry._asdict() | {"problem": dict(entry.problem)}
    return {name: value for name, value in record.items() if value}


def _text(document: dict[str, Any]) -> str:
    """An entry a line, so that tuning again makes a small diff."""

    def listing(record: dict[str, Any], name: str, items: list[str]) -> str:
        head = json.dumps({key: value for key, value in record.items() if key != name})
        return f'{head[:-1]}, "{name}": [\n' + ",\n".join(items) + "\n]}"

    devices = [
        listing(each, "entries", [f"  {json.dumps(e)}" for e in each["entries"]]) for each in document["devices"]
    ]
    return listing(document, "devices", devices) + "\n"


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.table = Table.parse(self.path, self._document())
        with self._locked():  # so that an unwritable folder is refused before any work
            pass

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.path.with_name(f".{self.path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _document(self) -> dict[str, Any]:
        if self.path.exists() and self.path.stat().st_size:  # mktemp leaves an empty file
            return read_document(self.path)
        return {"format": FORMAT, "version": VERSION, "devices": []}

    def add(self, gpu: Gpu, entries: Sequence[Entry], libraries: Path) -> None:
        """Replaces only those of the same problem and M. `libraries` holds what the entries name."""
        with self._locked():
            document = self._document()
            Table.parse(self.path, document)
            for name in {entry.library for entry in entries if entry.library}:
                tuned_libraries.folder_of(self.path).mkdir(exist_ok=True)
                _replace(tuned_libraries.folder_of(self.path) / name, (libraries / name).read_bytes())
            device = next((each for each in document["devices"] if parse_gpu(each) == gpu), None)
            if device is None:
                document["devices"].append(device := {**gpu._asdict(), "entries": []})
            records = {parse_entry(record)[:2]: record for record in device["entries"]}
            records |= {entry[:2]: _record(entry) for entry in entries}
            device["entries"] = [records[key] for key in sorted(records, key=lambda key: (str(key[0]), key[1]))]
            _replace(self.path, (text := _text(document)).encode())
        self.table = Table.parse(self.path, json.loads(text))
