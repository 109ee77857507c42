"""The generator's description of the instances and of their parameter structs."""

import json
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .installation import ROOT
from .instance import instance_of
from .memo import once
from .vocabulary import TYPE_NAMES

if TYPE_CHECKING:
    from .._binding import Library

VERSION = 1


class Manifest:
    def __init__(self, text: str, library: "Library | None" = None) -> None:
        content = json.loads(text)
        if content["version"] != VERSION:
            raise RuntimeError(f"the kernels' manifest has version {content['version']}, not {VERSION}; reinstall")
        self.instances = {entry["name"]: instance_of(entry, library) for entry in content["instances"]}
        self._structs = content["structs"]
        self._enumerators = {
            (enum, name.lower()): value for enum, names in content["enums"].items() for value, name in enumerate(names)
        }

    def enumerator(self, enum: str, name: str) -> int:
        return self._enumerators[enum, name.replace("_", "")]

    def offset(self, name: str, field: str) -> int:
        return int(self._structs[name]["fields"][field][0])

    def pack(self, name: str, values: Mapping[str, Any]) -> tuple[bytes, list[int]]:
        """The struct's bytes, zero where no value is given, and the offsets of the addresses in it."""
        fields, data, addresses = self._structs[name]["fields"], bytearray(self._structs[name]["size"]), []

        def put(prefix: str, members: Mapping[str, Any]) -> None:
            for member, value in members.items():
                if isinstance(value, dict):
                    put(f"{prefix}{member}.", value)
                elif value is not None:
                    offset, code = fields[prefix + member]
                    if code == "P":
                        addresses.append(offset)
                    if isinstance(value, torch.dtype):
                        value = self.enumerator("Type", TYPE_NAMES[value])
                    struct.pack_into(code, data, offset, value)

        put("", values)
        return bytes(data), addresses


@once(1)
def shipped() -> Manifest:
    """Every instance of the catalog, whether or not it was built here."""
    return Manifest((ROOT / "generated" / "manifest.json").read_text())
