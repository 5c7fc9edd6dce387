"""Reads rows of text from the .txt, .csv and .jsonl files that people save."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from guardrail.errors import InputError

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
MAX_FILE_BYTES = 50_000_000

_TEXT_COLUMNS = {"text", "texts", "example", "examples", "prompt", "prompts", "sentence", "utterance"}
_LABELS = dict.fromkeys(("1", "1.0", "true", "yes", "avoid"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "prefer"), False
)
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class Row:
    """One record of a file. `place` is `file:line`, and the keys of `cells` are in lower case."""

    place: str
    cells: dict[str, object]

    def text(self, *columns: str) -> str:
        """The cell in the first of `columns` that this row has."""
        column = next((name for name in columns if name in self.cells), columns[0])
        value = self.cells.get(column)
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise InputError(f"{self.place}: this row has no text under '{column}'")
        return str(value).strip()

    def label(self) -> bool:
        """True for the unwanted class."""
        label = _LABELS.get(self.text("label").lower())
        if label is None:
            raise InputError(f"{self.place}: the label must be 1 or 'avoid' for unwanted text, else 0 or 'prefer'")
        return label


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """A file's text, with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // 1_000_000} MB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def read_rows(path: Path, columns: Sequence[str] = ("text",)) -> list[Row]:
    """The rows of a file that are not blank. A table's header is the first row that names one of `columns`."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: expected a .txt, .csv or .jsonl file")
    text = read_text(path)
    lines = ((f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if suffix == ".txt":
        rows = [Row(place, {"text": line}) for place, line in lines]
    elif suffix == ".jsonl":
        rows = [_json_row(place, line) for place, line in lines]
    else:
        rows = list(_table_rows(path, text, columns))
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _column(name: str) -> str:
    return name.strip().lower()


def _row(place: str, names: Sequence[str], values: Sequence[object]) -> Row:
    cells = dict(zip(map(_column, names), values, strict=False))
    synonyms = _TEXT_COLUMNS & cells.keys()
    if len(synonyms) == 1:
        cells["text"] = cells[synonyms.pop()]
    return Row(place, cells)


def _json_row(place: str, line: str) -> Row:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, str):
        return Row(place, {"text": value})
    if not isinstance(value, dict):
        raise InputError(f'{place}: each line must be one JSON object, such as {{"text": "Hello"}}')
    return _row(place, list(value), list(value.values()))


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line index, its delimiter and its names."""
    wanted = {*columns, *(_TEXT_COLUMNS if "text" in columns else ())}
    for index, line in enumerate(lines[:10]):
        # A table of one column is read without a delimiter, so that its commas stay text.
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            names = [_column(name) for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if wanted & set(names):
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path}:{index + 1}: two columns are named '{repeated[0]}'")
                return index, delimiter, names
    raise InputError(f"{path}:1: no column is named '{columns[0]}'; add a header row that names the columns")


def _table_rows(path: Path, text: str, columns: Sequence[str]) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    number = 1
    try:
        header, delimiter, names = _find_header(path, lines, columns)
        reader = csv.reader(lines[header + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header + 2
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(f"{path}:{number}: more cells than columns; quote text that holds '{delimiter}'")
            if any(cell.strip() for cell in cells) and [_column(cell) for cell in cells] != names:
                yield _row(f"{path}:{number}", names, cells)
            number = header + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}:{number}: not valid CSV ({error}); check this row's quotation marks") from None
