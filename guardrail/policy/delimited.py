"""Finds the header and the delimiter of a table, and reads the records below it."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

from guardrail.errors import InputError

_HEADER_LINES = 10
_TITLE_LINES = 3
# A table of one column is read without a delimiter, so that its commas stay text.
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def column(name: str) -> str:
    return name.strip().lower()


def refuse_repeats(place: str, names: Sequence[str]) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{place}: the name {name!r} is used twice; rename or remove one")
        seen.add(name)


def is_header(line: str, wanted: set[str]) -> bool:
    """Whether the first line of a .txt file, which a spreadsheet may have saved, names columns and is no sentence."""
    known = {*wanted, "label", "avoid", "prefer"}
    return any(header.delimiter == "\t" or known >= {*header.names} for header in _headers([line[:1000]], wanted))


def records(path: Path, text: str, wanted: set[str], needed: str) -> Iterator[tuple[str, dict[str, object]]]:
    """The `file:line` and the cells of each row below the header that names most of `wanted`."""
    # The strict reader would refuse a space that nobody can see after a line's closing quote.
    lines = StringIO(re.sub(r'(?m)" +$', '"', text))
    number = 1
    try:
        header = _find_header(path, list(islice(lines, _HEADER_LINES)), wanted, needed)
        names, delimiter = header.names, header.delimiter
        blank: dict[str, object] = {name: "" for name in names if name in wanted or name == "label"}
        lines.seek(0)
        reader = csv.reader(islice(lines, header.line, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header.line + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}:{number}: more cells than named columns; "
                    f'put text that holds {delimiter!r} in "straight quotes", or name the column'
                )
            if any(cell.strip() for cell in cells) and [column(cell) for cell in cells[: len(names)]] != names:
                yield f"{path}:{number}", blank | dict(zip(names, cells, strict=False))
            number = header.line + 1 + reader.line_num
    except csv.Error as error:
        reason = str(error).replace(f"'{_NO_DELIMITER}'", "end of line")
        raise InputError(f"{path}:{number}: not valid CSV ({reason}); check this row's quotation marks") from None


def _cells(line: str, delimiter: str) -> list[str]:
    return [column(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _headers(lines: list[str], wanted: set[str]) -> Iterator[_Header]:
    """Each way to read one of `lines` as a header."""
    for number, line in enumerate(lines, 1):
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            if wanted.intersection(names := _cells(line, delimiter)):
                while not names[-1]:
                    names.pop()
                yield _Header(number, delimiter, names)


def _find_header(path: Path, lines: list[str], wanted: set[str], needed: str) -> _Header:
    headers = list(_headers(lines, wanted))
    if not headers:
        raise InputError(f"{path}:1: no column is named '{needed}'; add a header row that names the columns")
    # A title such as "Examples" reads like a header too, but names fewer of the columns.
    header = max(headers, key=lambda header: len({*wanted, "label"} & set(header.names)))
    refuse_repeats(f"{path}:{header.line}", header.names)
    filled = [number for number, line in enumerate(lines, 1) if line.strip(',;|"\t\n ')]
    following = next((number for number in filled if number > header.line), None)
    if len(header.names) == 1 and any(other.line == following and other.names != header.names for other in headers):
        raise InputError(f"{path}:{header.line}: this line and line {following} both look like the header; keep one")
    above = [number for number in filled if number < header.line]
    if len(header.names) == 1:  # only their number tells rows from a title
        stray = above if len(above) > _TITLE_LINES else []
    else:
        stray = [number for number in above if _is_row(lines[number - 1], header, wanted)]
    if stray:
        raise InputError(
            f"{path}:{stray[0]}: this looks like a row, but the header is on line {header.line}; put the header first"
        )
    return header


def _is_row(line: str, header: _Header, wanted: set[str]) -> bool:
    cells = dict(zip(header.names, _cells(line, header.delimiter), strict=False))
    if "label" in header.names:
        return bool(re.fullmatch(r"[01]([.,]0+)?|true|false|yes|no|avoid|prefer", cells.get("label", "")))
    return sum(map(bool, cells.values())) > 1 and all(cells.get(name) for name in wanted.intersection(header.names))
