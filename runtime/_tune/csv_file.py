"""Reads shapes from a CSV file, as a spreadsheet or a recording saves it."""

import csv
import difflib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from .shape import COLUMNS, FLAGS, WORDS

DELIMITERS = ",;\t|"
TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
SYNONYMS = {"bfloat16": "bf16", "float16": "f16", "fp16": "f16", "float32": "f32", "fp32": "f32", "fp8": "e4m3"}
COLUMN_OF = {name.replace("_", ""): name for name in COLUMNS}


def _column(title: str) -> str:
    bare = re.sub(r"[\W_]", "", title).lower()
    return COLUMN_OF.get(bare, bare)


def _whole(name: str, text: str, delimiter: str) -> int:
    """With any locale's thousands separator, or with decimals that are zero."""
    grouped = re.fullmatch(r"[1-9]\d{0,2}([\s.,'\u2019_])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?", text)
    decimal = re.fullmatch(r"([+-]?\d+)(?:[.,]0*)?", text)
    if grouped and decimal and not (grouped[1] == delimiter == ","):
        raise ValueError(f"{name} is {text!r}, which may be {decimal[1]} or {decimal[1]}000; write it in digits alone")
    if grouped:
        return int(re.split(r"[.,]", text.replace(grouped[1], ""))[0])
    if decimal:
        return int(decimal[1])
    raise ValueError(f"{name} must be a whole number in digits, not {text!r}")


def _value(name: str, text: str, delimiter: str) -> Any:
    word = text.lower()
    if name in FLAGS:
        if word not in TRUTHS:
            raise ValueError(f"{name} must be true or false, not {text!r}")
        return TRUTHS[word]
    return SYNONYMS.get(word, word) if name in WORDS else _whole(name, text, delimiter)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that has anything in it, with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith("#"):
            yield reader.line_num, cells


def _is_header(cells: list[str]) -> bool:
    return {"n", "k"} <= set(map(_column, cells))


def _header(cells: list[str]) -> list[str]:
    names = list(map(_column, cells))
    for title, name in zip(cells, names, strict=True):
        if name in COLUMNS and names.count(name) > 1:
            raise ValueError(f"there are two columns {name}")
        if name not in COLUMNS and (close := difflib.get_close_matches(name, COLUMN_OF, 1, 0.8)):
            raise ValueError(f"there is no column {title!r}; call it {COLUMN_OF[close[0]]}, or something less like it")
    return names


def read(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """The filled cells of each row below a header, and where the row is."""
    text = str(charset_normalizer.from_bytes(path.read_bytes()).best())
    try:
        delimiter = next((each for each in DELIMITERS if any(_is_header(row) for _, row in _rows(text, each))), None)
        rows = list(_rows(text, delimiter or ","))
    except csv.Error as error:
        raise ValueError(f"{path} is no CSV file: {error}") from None
    if delimiter is None:
        raise ValueError(f"{path} has no header with the columns n and k; save it as CSV, with a line such as m,n,k")
    names: list[str] = []
    for line, cells in rows:
        origin = f"{path}, line {line}"
        try:
            if _is_header(cells):  # again, where files were joined
                names = _header(cells)
                if others := [title for title in cells if title and _column(title) not in COLUMNS]:
                    print(f"{origin}: not reading the columns {', '.join(others)}", file=sys.stderr)
            elif names:
                if any(cells[len(names) :]):
                    raise ValueError(f"it has {len(cells)} cells, and the header has {len(names)}")
                filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell and name in COLUMNS}
                if "m" in names and "m" not in filled and filled:
                    raise ValueError("m is empty")
                if filled:
                    yield {name: _value(name, cell, delimiter) for name, cell in filled.items()}, origin
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
