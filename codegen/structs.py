"""Reads the parameter structs from a family's params.h, so that no second copy of them is kept by hand."""

import re
import struct
from dataclasses import dataclass, field

# Codes of Python's struct module; "P" marks an address.
SCALARS = {"bool": "?", "uint8_t": "B", "int32_t": "i", "int64_t": "q", "float": "f"}

_ENUM = re.compile(r"enum class (\w+) : int32_t \{(.*?)\};", re.DOTALL)
_STRUCT = re.compile(r"struct (?:alignas\((\d+)\) )?(\w+) \{(.*?)\};", re.DOTALL)
_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?")


@dataclass
class Layout:
    size: int = 0
    alignment: int = 1
    fields: dict[str, tuple[int, str]] = field(default_factory=dict)  # dotted path: offset and code

    def append(self, name: str, member: "Layout") -> None:
        offset = self.size + -self.size % member.alignment
        for path, (at, code) in member.fields.items():
            self.fields[f"{name}.{path}" if path else name] = (offset + at, code)
        self.size = offset + member.size
        self.alignment = max(self.alignment, member.alignment)


def _scalar(code: str, count: int = 1) -> Layout:
    size = struct.calcsize(code)
    return Layout(size * count, size, {"": (0, code)})


def parse(source: str) -> tuple[dict[str, Layout], dict[str, list[str]]]:
    """The structs and the enums that `source` defines."""
    source = re.sub(r"//.*", "", source)
    enums = {name: re.findall(r"\w+", body) for name, body in _ENUM.findall(source)}
    codes = SCALARS | dict.fromkeys(enums, "i")
    structs: dict[str, Layout] = {}
    for alignment, name, body in _STRUCT.findall(source):
        layout = Layout(alignment=int(alignment or 1))
        for declaration in body.split(";")[:-1]:
            match = _FIELD.fullmatch(declaration.strip())
            if not match or not (match[2] or match[1] in codes or (match[1] in structs and not match[4])):
                raise ValueError(f"struct {name}: cannot lay out the field '{declaration.strip()}'")
            kind, pointer, member, count = match.groups()
            code = "P" if pointer else codes.get(kind)
            layout.append(member, _scalar(code, int(count or 1)) if code else structs[kind])
        layout.size += -layout.size % layout.alignment
        structs[name] = layout
    return structs, enums
