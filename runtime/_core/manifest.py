"""The generator's description of the instances and of their parameter structs."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from .memo import once

PACKAGE = Path(__file__).resolve().parent.parent
ROOT = PACKAGE if (PACKAGE / "generated").is_dir() else PACKAGE.parent  # installed, or in a checkout
VERSION = 1

TYPE_NAMES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fnuz: "e4m3",  # an instance takes the FP8 of the GPU that it is built for
    torch.float8_e5m2fnuz: "e5m2",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Instance(SimpleNamespace):
    """One entry of the manifest. Its family, in codegen/families, names the attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Manifest:
    def __init__(self, text: str) -> None:
        content = json.loads(text)
        if content["version"] != VERSION:
            raise RuntimeError(f"the kernels' manifest has version {content['version']}, not {VERSION}; reinstall")
        self.instances = {entry["name"]: Instance(**entry) for entry in content["instances"]}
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
