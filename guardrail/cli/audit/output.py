"""Tables, JSON and CSV in which recorded text stays text."""

import csv
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from rich.table import Table
from typer import Option

from guardrail.cli.flags import Json
from guardrail.cli.terminal import plain
from guardrail.errors import InputError
from guardrail.printable import printable


@dataclass(frozen=True)
class FormatFlags:
    json: Json = False
    csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise InputError("give either --json or --csv, not both")


def one_line(text: str) -> str:
    """A newline in a name or a value could pass for a row of its own."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def clock(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def table(header: Iterable[str], rows: Iterable[Iterable[str]], left: int = 1) -> Table:
    """The first `left` columns hold words, and the others numbers."""
    result = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        result.add_column(plain(one_line(name)), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*(plain(one_line(cell)) for cell in row))
    return result


def say_csv(row: Iterable[object]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(_inert(c) if isinstance(c, str) else c for c in row)


def _inert(text: str) -> str:
    text = one_line(text)
    # A spreadsheet runs a cell that starts with one of these, quoted or not.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
