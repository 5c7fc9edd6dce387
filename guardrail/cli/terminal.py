"""Reads stdin and writes stdout and stderr. Text from a model or a user stays text."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_jsonable_python
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from guardrail.chat.options import MAX_CHARACTERS
from guardrail.errors import InputError
from guardrail.printable import printable

FLAGGED = 1
MISTAKE = 2


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which means "flagged".
        raise BrokenPipeError


def console(stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(item: RenderableType = "") -> None:
    """Prints to stdout. Lines of text are left for the terminal to wrap, so that paths and JSON stay whole."""
    console().print(plain(item) if isinstance(item, str) else item, soft_wrap=isinstance(item, str | Text))


def write(text: str) -> None:
    """Prints part of a line at once."""
    print(printable(text), end="", flush=True)


def say_json(value: Any, indent: int | None = None) -> None:
    print(json.dumps(value, default=to_jsonable_python, indent=indent), flush=True)


def note(message: str) -> None:
    console(stderr=True).print(plain(message, "dim"), soft_wrap=True)


def complain(message: str) -> None:
    console(stderr=True).print(Text.assemble(("error: ", "bold red"), plain(message)), soft_wrap=True)


def grid(rows: Iterable[Iterable[str]]) -> Table:
    """Aligned columns, of which the first names the row."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def read_stdin(what: str) -> str:
    """All that is piped in, less the newline that ends it."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(f"give {what} as an argument, or pipe it in")
    limit = 4 * MAX_CHARACTERS
    data = sys.stdin.buffer.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"stdin is past the limit of {MAX_CHARACTERS:,} characters")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not UTF-8 text (byte {error.start}); convert it to UTF-8") from None
    if not text.strip():
        raise InputError(f"stdin is empty; give {what} as an argument, or pipe it in")
    return text.removesuffix("\n").removesuffix("\r")
