"""Reads a weighted edge list. Where the file could be read in two ways, it stops and says how to choose."""

import csv
import math
import re
import unicodedata
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from text_files import read_text

COLUMN_NAMES = (
    {"source", "src", "from", "origin"},
    {"target", "dst", "to", "dest", "destination"},
    {"weight", "distance", "length", "cost", "time", "km", "miles", "minutes"},
)
_DELIMITERS = "\t;|, "
_CHOOSE = "Give the source, target and weight to --columns, by name or, with no header, as numbers such as 1,2,3"


class Edge(NamedTuple):
    source: str
    target: str
    weight: float


class Row(NamedTuple):
    line: int
    cells: list[str]


def clean_name(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _read_rows(path: Path) -> tuple[list[Row], str]:
    """The rows below any titles, without empty cells at their ends, and the delimiter."""
    lines = ["" if line.lstrip().startswith("#") else line for line in re.split(r"\r\n?|\n", read_text(path))]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        last = next((line for line in reversed(lines) if line.strip(_DELIMITERS)), ",")
        delimiter = sniffer.sniff(last.strip(" "), _DELIMITERS).delimiter
        table = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        rows = [Row(table.line_num, [*map(clean_name, cells)]) for cells in table]
    except csv.Error as error:
        raise ValueError(f"expected cells between commas, semicolons, tabs, bars or spaces: {error}") from None
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in dropwhile(lambda row: len(row.cells) < 2, rows) if row.cells], delimiter


def _number(text: str, mark: str) -> float | None:
    """With this decimal mark, and any other between groups of three digits."""
    group = "[" + ".,' ".replace(mark, "") + "]"
    text = text.replace("\u2212", "-")
    if not re.fullmatch(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?", text
    ):
        return None
    number = float(re.sub(group, "", text).replace(mark, "."))
    return number if math.isfinite(number) else None


def _read_weights(cells: list[tuple[int, str]], delimiter: str) -> list[float]:
    points, commas = ([_number(text, mark) for _, text in cells] for mark in ".,")
    best = min(points, commas, key=lambda reading: reading.count(None))
    for (line, text), weight, point, comma in zip(cells, best, points, commas, strict=True):
        if weight is None:
            raise ValueError(f"line {line}: expected a finite number as the weight, got {text!r}")
        if point != comma and ("," in text or delimiter == ";") and None not in points and None not in commas:
            raise ValueError(
                f"line {line}: {text!r} could be thousands or a fraction; save as comma-separated, ungrouped numbers"
            )
    return [weight for weight in best if weight is not None]


def _find_columns(first: Row, chosen: list[str] | None) -> tuple[list[int], bool]:
    """Where the source, the target and the weight are, and whether the first row is a header."""
    if chosen and all(name.isdecimal() and int(name) > 0 for name in chosen):
        return [int(name) - 1 for name in chosen], False
    names = [{clean_name(name).lower()} for name in chosen] if chosen else COLUMN_NAMES
    found = [[index for index, cell in enumerate(first.cells) if cell.lower() in own] for own in names]
    filled = [index for index, cell in enumerate(first.cells) if cell]
    if not chosen and len(filled) == 3:
        if any(_number(first.cells[filled[2]], mark) is not None for mark in ".,"):
            return filled, False
        found[2] = found[2] or [index for index in filled if [index] not in found]
    if any(len(places) != 1 for places in found):
        expected = ", ".join(chosen or ["source", "target", "weight"])
        raise ValueError(
            f"line {first.line}: expected one column each named {expected}, or two nodes and a number, "
            f"got {first.cells}. {_CHOOSE}"
        )
    return [places[0] for places in found], True


def read_edges(path: Path, columns: list[str] | None = None) -> list[Edge]:
    """Raises ValueError, with the line number, for a row that is not an edge."""
    if columns is not None and not len(columns) == len(set(columns)) == 3:
        raise ValueError(f"expected three different columns, got {columns}. {_CHOOSE}")
    rows, delimiter = _read_rows(path)
    if not rows:
        raise ValueError("expected rows of source, target and weight, got none")
    (source, target, weight), has_header = _find_columns(rows[0], columns)
    width = max(len(row.cells) for row in rows) if columns and not has_header else len(rows[0].cells)
    rows = rows[has_header:]
    if not rows:
        raise ValueError("expected rows of source, target and weight below the header, got none")
    for line, cells in rows:
        if len(cells) > width or not all(index < len(cells) and cells[index] for index in (source, target, weight)):
            raise ValueError(f"line {line}: expected a source, a target and a weight in {width} cells, got {cells}")
    weights = _read_weights([(line, cells[weight]) for line, cells in rows], delimiter)
    return [Edge(row.cells[source], row.cells[target], own) for row, own in zip(rows, weights, strict=True)]
