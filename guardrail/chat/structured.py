"""Tool arguments and structured outputs, which are checked as decoded values: an escape must not hide a word."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from guardrail.chat.options import MAX_DEPTH, Schema
from guardrail.errors import InputError

_OPENING = re.compile(r'\{\s*"|\[\s*["{\[]|\A\s*(?=")')
_WRAPPERS = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|```(?:json)?\s*```")


@dataclass(frozen=True)
class Structured:
    """An item for `screen` that is checked whole and yields no text."""

    value: Any
    editable: bool = False
    """Whether a mask may edit its strings, as in a structured reply. Otherwise a mask blocks, as in a tool call."""
    schema: Schema | None = None
    """A JSON schema or a pydantic class. If the masked value doesn't fit it, the reply is blocked."""


class CutOff:
    """An item for `screen` which says that the text ends at a token limit, perhaps in the middle of a match."""


class JsonText(str):
    """A reply's text that holds JSON, which is a tool call if it `has_calls`."""

    has_calls = False


class Calls(list[Any]):
    """Values that only a tool gets, such as its arguments."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def strings(value: Any, depth: int = 0, calls: bool = True) -> Iterator[str]:
    """Every key and value in `value` as text, and those of any JSON inside its strings. It may leave out `calls`."""
    if depth > MAX_DEPTH:
        raise InputError(f"a structured value is nested deeper than the limit of {MAX_DEPTH} levels")
    parts: Any
    if not calls and isinstance(value, Calls):
        parts = []
    elif not calls and isinstance(value, JsonText) and value.has_calls:
        edges = [0, *(edge for start, end, _ in _call_spans(value) for edge in (start, end)), len(value)]
        parts = [value[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    elif isinstance(value, str):
        yield value
        # Without a backslash, decoding would show nothing new.
        parts = [decoded for _, _, decoded in json_in(value)] if "\\" in value else []
    elif isinstance(value, Mapping):
        parts = [part for item in value.items() for part in item]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif isinstance(value, BaseModel):  # by attribute, since a field may be excluded from dumps
        parts = dict(value).items()
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif value is None or isinstance(value, int | float):
        parts = [] if value is None or isinstance(value, bool) else [str(value)]
    else:
        unreadable = InputError(f"a value of type {type(value).__name__} can't be read, so it can't be checked")
        if isinstance(value, Iterator):  # reading it would use it up
            raise unreadable
        try:
            parts = [to_jsonable_python(value)]
        except ValueError:
            raise unreadable from None
    for part in parts:
        yield from strings(part, depth + 1, calls)


def only_in_calls(values: Sequence[Any]) -> set[str]:
    """The texts that stand in tool calls, and nowhere else."""
    written = [text for text in values if isinstance(text, JsonText) and text.has_calls]
    whole_calls = [text[start:end] for text in written for start, end, _ in _call_spans(text)]
    decoded = [value for call in whole_calls for _, _, value in json_in(call)]
    return set(strings([values, whole_calls, decoded])) - set(strings(values, calls=False))


def tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """A reply's prose, and the calls that it writes as JSON objects with a name and arguments."""
    prose, calls, done = "", [], 0
    for start, end, found in _call_spans(text):
        prose, done = prose + text[done:start], end
        calls += found
    return (_WRAPPERS.sub("", prose + text[done:]).strip() if calls else text), calls


def _call_spans(text: str) -> Iterator[tuple[int, int, list[ToolCall]]]:
    for start, end, value in json_in(text):
        found = [_call(item) for item in (value if isinstance(value, list) else [value])]
        if found and all(found):
            yield start, end, [call for call in found if call]


def _call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) else None


def json_in(text: str) -> Iterator[tuple[int, int, Any]]:
    decoder, at, base, rest = json.JSONDecoder(strict=False), 0, 0, text
    while opening := _OPENING.search(text, at):
        start = opening.start() if opening[0].strip() else opening.end()
        if start - base > 4096:  # each decoding error counts the lines before it, which adds up to quadratic time
            base, rest = start, text[start:]
        try:
            value, end = decoder.raw_decode(rest, start - base)
            at = base + end
        except json.JSONDecodeError as error:
            # Parsers mend JSON that was cut off, so its escapes are still decoded.
            at = len(text) if error.msg.startswith("Unterminated") else max(base + error.pos, start + 1)
            value = re.sub(r"\\u([0-9a-cA-C][0-9a-fA-F]{3})", lambda code: chr(int(code[1], 16)), text[start:at])
            value = re.sub(r"\\[nrt]?", " ", value)
        except (RecursionError, ValueError):
            raise InputError("a structured value holds JSON that is too deep or too large to read") from None
        yield start, at, value
