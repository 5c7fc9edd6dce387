"""Masks the string values of a structured reply, and leaves its structure, its keys and its tool calls alone."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import re2
from pydantic import BaseModel

from guardrail.chat.options import Schema
from guardrail.chat.structured import JsonText, json_in, strings

Mask = Callable[[str], str]

_CALL_KEYS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks", "function_call")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")


def masked_value(value: Any, mask: Mask, schema: Schema | None) -> Any:
    """The value with `mask` applied to its strings. None if that is not enough, or breaks its type or `schema`."""
    try:
        edited = _edit(value, mask)
        if schema and isinstance(edited, JsonText):
            _validate(next(own for _, _, own in json_in(edited)), schema)
        elif schema:
            _validate(edited, schema)
    except Exception:  # validators are the user's, and their errors quote the text
        return None
    return None if edited is value else edited


def _edit(value: Any, mask: Mask) -> Any:
    """Returns the very same object if nothing in it is masked."""
    if isinstance(value, JsonText):
        edited = "".join(_edit_json_text(value, mask))
        return value if edited == value else JsonText(edited)
    if type(value) is str:
        edited = mask(value)
        _require_clean(list(strings(edited))[1:], mask)  # escapes in JSON inside the string may hide more
        return value if edited == value else edited
    if isinstance(value, list | tuple):
        items = [_edit(item, mask) for item in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else getattr(value, "_make", type(value))(items)
    if isinstance(value, Mapping | BaseModel):
        fields = dict(value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return _require_clean(value, mask)
    is_call = fields.get("type") in _CALL_TYPES
    _require_clean(list(fields), mask)
    new = {key: (_require_clean if is_call or key in _CALL_KEYS else _edit)(own, mask) for key, own in fields.items()}
    if all(new[key] is own for key, own in fields.items()):
        return value
    kind: Any = type(value)
    if isinstance(value, BaseModel):
        return kind.model_validate(new, by_name=True)
    return kind(new) if isinstance(value, Mapping) else kind(**new)


def _edit_json_text(text: JsonText, mask: Mask) -> Iterator[str]:
    done = 0
    for start, end, value in json_in(text):
        yield mask(text[done:start])
        # A string stands for JSON that is broken or cut off, where a value can't be told from a key.
        fixed = text.has_calls or (isinstance(value, str) and not text[start:end].startswith('"'))
        edited = (_require_clean if fixed else _edit)(value, mask)
        yield _require_clean(text[start:end], mask) if edited is value else json.dumps(edited, ensure_ascii=False)
        done = end
    yield mask(text[done:])


def _require_clean(value: Any, mask: Mask) -> Any:
    if any(mask(text) != text for text in strings(value)):
        raise ValueError
    return value


def _validate(value: Any, schema: Schema) -> None:
    if not isinstance(schema, Mapping):
        schema.model_validate(value)
        return
    from jsonschema import Draft202012Validator, FormatChecker, validators  # slow to import, and seldom needed
    from referencing import Registry

    def pattern(_: object, wanted: str, text: object, __: object) -> None:
        if isinstance(text, str) and not re2.search(wanted, text):
            raise ValueError

    # A client's schema must neither fetch a reference nor run a pattern that backtracks.
    if "patternProperties" in json.dumps(schema):
        raise ValueError
    validator = validators.extend(Draft202012Validator, {"pattern": pattern})
    validator(schema, registry=Registry(), format_checker=FormatChecker()).validate(value)
