"""Reads rows of text from the .txt, .csv and .jsonl files that people save."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from guardrail.errors import InputError

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
MAX_FILE_BYTES = 50_000_000

_TEXT_COLUMNS = {"text", "texts", "example", "examples", "prompt", "prompts", "sentence", "utterance"}
_LABELS = {"true": 1.0, "yes": 1.0, "avoid": 1.0, "false": 0.0, "no": 0.0, "prefer": 0.0}
_HEADER_LINES = 10
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class Row:
    """One record of a file. `place` is `file:line`, and the keys of `cells` are in lower case."""

    place: str
    cells: dict[str, object]

    def text(self, *columns: str) -> str:
        """The cell in the first of `columns` that this row has."""
        column = next((name for name in columns if name in self.cells), None)
        if column is None:
            raise InputError(f"{self.place}: this row has no '{columns[0]}', only {list(self.cells)!s:.80}; add it")
        value = self.cells[column]
        if not isinstance(value, str | bool) or not str(value).strip():
            raise InputError(f"{self.place}: this row has no text under '{column}'; fill it in, or remove the row")
        return str(value).strip()

    def label(self) -> bool:
        """True for the unwanted class."""
        word = self.text("label")
        label = _LABELS.get(word.lower())
        with suppress(ValueError):
            label = float(word.replace(",", "."))
        if label not in (0, 1):
            raise InputError(
                f"{self.place}: the label can't be {word[:20]!r}; use 1 or 'avoid' if unwanted, else 0 or 'prefer'"
            )
        return label == 1


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """A file's text, with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}{_similar_file(path)}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // 1_000_000} MB; make it smaller")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    if re.match(r"```\w*\n", text):
        raise InputError(f"{path}:1: this is a Markdown code fence; remove the ``` lines at both ends")
    return text


def read_rows(path: Path, columns: Sequence[str] = ("text",), limit: int = 1_000_000) -> list[Row]:
    """The rows of a file that are not blank. A table's header names one of `columns`, and may follow a title."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: expected a .txt, .csv or .jsonl file")
    text = read_text(path)
    lines = ((f"{path}:{number}", line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
    found: Iterator[Row]
    if suffix == ".txt":
        found = (Row(place, {"text": line}) for place, line in lines)
    elif suffix == ".jsonl":
        found = (_json_row(place, line) for place, line in lines)
    else:
        found = _table_rows(path, text, columns)
    rows = list(islice(found, limit + 1)) if text.strip() else []
    if not rows:
        raise InputError(f"{path} has no rows; add some")
    if len(rows) > limit:
        raise InputError(f"{path} has more rows than the limit of {limit:,}; use a sample of them")
    return rows


def _similar_file(path: Path) -> str:
    with suppress(OSError):
        names = {other.name.lower(): other.name for other in path.parent.iterdir()}
        if (close := get_close_matches(path.name.lower(), names, n=1)) and names[close[0]] != path.name:
            return f"; did you mean '{names[close[0]]}'?"
    return "; check the path"


def _column(name: str) -> str:
    return name.strip().lower()


def _refuse_repeats(place: str, names: Sequence[str]) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{place}: the name {name!r} is used twice; rename or remove one")
        seen.add(name)


def _row(place: str, cells: dict[str, object]) -> Row:
    synonyms = _TEXT_COLUMNS & cells.keys()
    if len(synonyms) == 1:
        cells["text"] = cells[synonyms.pop()]
    return Row(place, cells)


def _json_row(place: str, line: str) -> Row:
    advice = 'put one object on each line, such as {"text": "Hello"}, with no comma after it'
    try:
        # Numbers keep their spelling, and pairs show a repeated key where a dict would hide it.
        value = json.loads(line, parse_int=str, parse_float=str, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({getattr(error, 'msg', 'too deep')}); {advice}") from None
    if isinstance(value, str):
        return Row(place, {"text": value})
    if not isinstance(value, tuple):
        raise InputError(f"{place}: not a JSON object; {advice}")
    _refuse_repeats(place, [_column(name) for name, _ in value])
    return _row(place, {_column(name): cell for name, cell in value})


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line index, its delimiter and its names."""
    wanted = {*columns, *(_TEXT_COLUMNS if "text" in columns else ())}
    headers = []
    for index, line in enumerate(lines):
        # A table of one column is read without a delimiter, so that its commas stay text.
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            names = [_column(name) for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if wanted & set(names):
                while not names[-1]:
                    names.pop()
                headers.append((index, delimiter, names))
    if not headers:
        raise InputError(f"{path}:1: no column is named '{columns[0]}'; add a header row that names the columns")
    # A title such as "Examples" reads like a header too, but names fewer of the columns.
    return max(headers, key=lambda header: len({*wanted, "label"} & set(header[2])))


def _table_rows(path: Path, text: str, columns: Sequence[str]) -> Iterator[Row]:
    # The strict reader would refuse a space that nobody can see after a line's closing quote.
    lines = io.StringIO(re.sub(r'(?m)" +$', '"', text))
    number = 1
    try:
        header, delimiter, names = _find_header(path, list(islice(lines, _HEADER_LINES)), columns)
        _refuse_repeats(f"{path}:{header + 1}", names)
        lines.seek(0)
        reader = csv.reader(islice(lines, header + 1, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header + 2
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}:{number}: more cells than named columns; "
                    f'put text that holds {delimiter!r} in "straight quotes", or name the column'
                )
            if any(cell.strip() for cell in cells) and [_column(cell) for cell in cells[: len(names)]] != names:
                yield _row(f"{path}:{number}", dict(zip(names, cells + [""] * len(names), strict=False)))
            number = header + 2 + reader.line_num
    except csv.Error as error:
        reason = str(error).replace(f"'{_NO_DELIMITER}'", "end of line")
        raise InputError(f"{path}:{number}: not valid CSV ({reason}); check this row's quotation marks") from None
