"""Reads shapes from a CSV file, as a spreadsheet or a recording saves it."""

import csv
import difflib
import io
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
import torch

from ..._core.files import read_bounded
from ..names import DTYPES
from .shape import COLUMNS, FLAGS, WORDS

# Beside Unicode, the code pages that spreadsheets save in. All keep ASCII as it is, so a wrong guess moves no cell.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "latin_1"]
DELIMITERS = ",;\t|"
TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
SYNONYMS = {"fp16": "f16", "fp32": "f32", "fp8": "e4m3"} | {
    str(dtype).removeprefix("torch."): name for name, dtype in {**DTYPES, "f32": torch.float32}.items()
}
TOTAL = re.compile(r"((grand |sub)?totals?|sum|average):?", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#[A-Z#][A-Z/0#]*[!?]?")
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
    if grouped and (grouped[1], delimiter) != (".", ","):  # where commas part the cells, a point is a decimal one
        return int(re.split(r"[.,]", text.replace(grouped[1], ""))[0])
    if decimal:
        return int(decimal[1])
    # An exponent must leave no digit to guess, as a narrow column's 1.64E+04 does.
    if short := re.fullmatch(r"(\d)(?:[.,](\d+))?e\+?(\d+)", text.lower()):
        digits, power = short[1] + (short[2] or ""), int(short[3])
        if len(digits) <= power:
            raise ValueError(f"{name} is {text!r}, which may have been rounded; write it in digits alone")
        if not digits[power + 1 :].strip("0"):
            return int(digits[: power + 1])
    raise ValueError(f"{name} must be a whole number in digits, not {text!r}")


def _value(name: str, text: str, delimiter: str) -> Any:
    word = text.lower().removeprefix("torch.")
    if name in FLAGS:
        if word not in TRUTHS:
            raise ValueError(f"{name} must be true or false, not {text!r}")
        return TRUTHS[word]
    return SYNONYMS.get(word, word) if name in WORDS else _whole(name, text, delimiter)


def _is_header(cells: list[str]) -> bool:
    return {"n", "k"} <= set(map(_column, cells))


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    lines, line = io.StringIO(text, newline="").readlines(), 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if reader.line_num > line:  # a cell of several lines, or one that has taken in the rows below it
            try:
                list(csv.reader(lines[line - 1 : reader.line_num], reader.dialect, strict=True))
            except csv.Error:
                raise csv.Error(f"the quotation mark in line {line} is never closed") from None
        yield line, [cell.strip() for cell in row]
        line = reader.line_num + 1


def _is_value(name: str, text: str, delimiter: str) -> bool:
    try:
        value = _value(name, text, delimiter)
    except ValueError:
        return False
    return name not in WORDS or value in WORDS[name]


def _shape(titles: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    if any(cells[len(titles) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(titles)}")
    values = {}
    for title, cell in zip(titles, cells, strict=False):
        if cell and (name := _column(title)) in COLUMNS:
            values[name] = _value(name, cell, delimiter)
        elif cell and (close := difflib.get_close_matches(name, COLUMN_OF, 1, 0.8)):
            meant = COLUMN_OF[close[0]]
            if meant not in map(_column, titles) and _is_value(meant, cell, delimiter):
                raise ValueError(f"there is no column {title!r}; call it {meant}, or something less like it")
    if values and "m" not in values and "m" in map(_column, titles):
        raise ValueError("m is empty")
    return values


def _check_header(titles: list[str], origin: str) -> None:
    if twice := [name for name in COLUMNS if list(map(_column, titles)).count(name) > 1]:
        raise ValueError(f"there are two columns {twice[0]}")
    if others := [title for title in titles if title and _column(title) not in COLUMNS]:
        print(f"{origin}: not reading the columns {', '.join(others)}", file=sys.stderr)


def _is_comment(titles: list[str], cells: list[str]) -> bool:
    """In a column of names, "#1" may well begin a shape."""
    first = "".join(cells[:1])
    is_no_name = _column(titles[0]) in COLUMNS and not SPREADSHEET_ERROR.fullmatch(first)
    return first.startswith("#") and (is_no_name or not any(cells[1:]))


def _check_whole(titles: list[str], cells: list[str], ends_line: bool) -> None:
    """A recording that was cut would else give a wrong size, and defaults for the rest.

    It fills each row up to fast_accum. A spreadsheet may drop the empty max_sms after that, and an editor the line end.
    """
    if titles == COLUMNS and any(cells):
        if not any(cells[COLUMNS.index("fast_accum") :]) and len(cells) < len(COLUMNS):
            raise ValueError(
                f"it is cut off after {len(cells)} of a recording's {len(COLUMNS)} cells; complete or delete it"
            )
        if not ends_line and any(cells[len(COLUMNS) - 1 :]):
            raise ValueError("it may be cut off in its last cell, as it has no line end; add one, or delete the line")


def read(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """The filled cells of each row below a header, and where the row is."""
    readings = charset_normalizer.from_bytes(read_bounded(path), cp_isolation=ENCODINGS, threshold=math.inf)
    # They are ranked as prose, which a table is not. Text in a code page is hardly ever valid UTF-8.
    text = str(min(readings, key=lambda each: each.encoding != "utf_8", default=""))
    lines = text.splitlines()
    delimiter = next((each for line in lines for each in DELIMITERS if _is_header(line.split(each))), None)
    if delimiter is None:
        raise ValueError(f"{path} has no header with the columns n and k; save it as CSV, with a line such as m,n,k")
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as CSV: {error}") from None
    titles: list[str] = []
    for line, cells in rows:
        origin = f"{path}, line {line}"
        try:
            if _is_header(cells):  # again, where files were joined
                _check_header(titles := cells, origin)
            elif titles and TOTAL.fullmatch(next(filter(None, cells), "")):
                print(f"{origin}: not reading a row of totals", file=sys.stderr)
            elif titles and not _is_comment(titles, cells):
                _check_whole(titles, cells, line < rows[-1][0] or text.endswith(("\n", "\r")))
                if values := _shape(titles, cells, delimiter):
                    yield values, origin
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
