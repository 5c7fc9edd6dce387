"""Reads rows of text from the .txt, .csv and .jsonl files that people save."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

from guardrail.errors import InputError
from guardrail.policy.delimited import column, is_header, records, refuse_repeats
from guardrail.policy.files import read_text

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
FILE_KINDS = "a .txt, .csv or .jsonl file; save a spreadsheet as 'CSV UTF-8'"

_TEXT_COLUMNS = {"text", "texts", "example", "examples", "prompt", "prompts", "sentence", "utterance"}
_LABELS = {"true": 1.0, "yes": 1.0, "avoid": 1.0, "false": 0.0, "no": 0.0, "prefer": 0.0}
# What a spreadsheet saves in place of a text that it took for a formula.
_SPREADSHEET_ERRORS = {"#NAME?", "#VALUE!", "#REF!", "#N/A", "#DIV/0!", "#ERROR!"}


@dataclass(frozen=True)
class Row:
    """One record of a file. `place` is `file:line`, and the keys of `cells` are in lower case."""

    place: str
    cells: dict[str, object]

    def text(self, *columns: str) -> str:
        """The cell in the first of `columns` that this row has."""
        name = next((name for name in columns if name in self.cells), None)
        if name is None:
            raise InputError(f"{self.place}: this row has no '{columns[0]}', only {list(self.cells)!s:.80}; add it")
        value = self.cells[name]
        if not isinstance(value, str | bool) or not (text := tidy(str(value))):
            raise InputError(f"{self.place}: this row has no text under '{name}'; fill it in, or remove the row")
        if re.search(r"[\x00\ud800-\udfff]", text):
            raise InputError(f"{self.place}: this text holds a NUL or half of an emoji; remove it")
        if text in _SPREADSHEET_ERRORS:
            raise InputError(f"{self.place}: '{text}' is a spreadsheet's error; format the cell as text and retype it")
        return text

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


def tidy(text: str) -> str:
    # An accent stored apart from its letter looks the same, but gives other tokens.
    return unicodedata.normalize("NFC", text.strip())


def is_file_name(text: str) -> bool:
    return text.strip().lower().endswith(SUFFIXES) and text.lower() not in SUFFIXES


def read_rows(path: Path, columns: Sequence[str] = ("text",), limit: int = 1_000_000) -> list[Row]:
    """The rows of a file that are not blank. A table's header names one of `columns`, and may follow a title."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: expected {FILE_KINDS}")
    # Files that were joined end to end each bring a byte order mark.
    text = read_text(path).replace("\n\ufeff", "\n")
    wanted = {*columns, *(_TEXT_COLUMNS if "text" in columns else ())}
    lines = ((f"{path}:{number}", line) for number, line in enumerate(StringIO(text), 1) if line.strip())
    found: Iterator[Row]
    if suffix == ".jsonl":
        found = (_json_row(place, line) for place, line in lines)
    elif suffix == ".txt" and not is_header(text.lstrip().partition("\n")[0], wanted):
        found = (Row(place, {"text": line}) for place, line in lines)
    else:
        found = (_row(place, cells) for place, cells in records(path, text, wanted, columns[0]))
    rows = list(islice(found, limit + 1)) if text.strip() else []
    if not rows:
        raise InputError(f"{path} has no rows; add some")
    if len(rows) > limit:
        raise InputError(f"{path} has more rows than the limit of {limit:,}; use a sample of them")
    return rows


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
    refuse_repeats(place, [column(name) for name, _ in value])
    return _row(place, {column(name): cell for name, cell in value})
