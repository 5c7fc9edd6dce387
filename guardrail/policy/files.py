"""Reads a user's file as text."""

import io
import json
import os
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from guardrail.errors import InputError

MAX_FILE_BYTES = 50_000_000


def user_path(name: str | Path) -> Path:
    # Path.expanduser raises on a name such as "~draft.txt".
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_file(name: str | Path) -> bool:
    # Path.is_file raises on a sentence that is too long to be a name.
    return os.path.isfile(name)  # noqa: PTH113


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
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8, or a spreadsheet as 'CSV UTF-8'"
        ) from None
    if re.match(r"```\w*\n", text):
        raise InputError(f"{path}:1: this is a Markdown code fence; remove the ``` lines at both ends")
    return text


def _similar_file(path: Path) -> str:
    with suppress(OSError):
        names = {other.name.lower(): other.name for other in path.parent.iterdir()}
        if (close := get_close_matches(path.name.lower(), names, n=1)) and names[close[0]] != path.name:
            return f"; did you mean '{names[close[0]]}'?"
    return "; check the path"
