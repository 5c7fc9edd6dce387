"""Words pydantic's errors as what is wrong with a policy, and how to mend it."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from guardrail.policy.document import QUOTE, Document, Location
from guardrail.policy.examples import Pair

_MAX_SHOWN = 10
_MAX_SPELT = 100  # looking for a key's right spelling is slow
_YAML_ADVICE = {
    "string_type": QUOTE,
    "model_type": "put each on an indented line of its own",
    "dict_type": "put each on an indented line of its own",
    "tuple_type": "start each item with '- '",
}


def explain(error: ValidationError, model: type[BaseModel], document: Document | None = None) -> str:
    """One line for each mistake, with its place if the policy came from a file."""
    mistakes = _causes(error.errors(include_url=False), model)
    if document:
        mistakes.sort(key=lambda mistake: _line(mistake, document))
    lines = []
    for mistake in mistakes[:_MAX_SHOWN]:
        line = _problem(mistake, model)
        if document:
            advice = None if _is_empty(mistake["input"]) else _YAML_ADVICE.get(mistake["type"])
            line = f"{document.path}:{_line(mistake, document)}: {line}" + (f"; {advice}" if advice else "")
        elif items := [part for part in mistake["loc"] if isinstance(part, int)]:
            line = f"at index {items[-1]}: {line}"
        lines.append(line)
    if len(mistakes) > _MAX_SHOWN:
        lines.append(f"and {len(mistakes) - _MAX_SHOWN:,} more mistakes")
    return "\n".join(lines)


def suggest(word: str, known: Iterable[str], otherwise: str) -> str:
    close = _closest(word, known)
    return f"did you mean '{close}'?" if close else f"{otherwise} {', '.join(known)}"


def _closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word[:80].lower(), list(known), n=1)), None)


def _keys_under(section: Location, model: type[BaseModel]) -> list[str]:
    if "pairs" in section:
        return list(Pair.model_fields)
    inner: Any = model.model_fields[str(section[0])].annotation if section else model
    inner = next((own for own in _alternatives(inner) if hasattr(own, "model_fields")), None)
    return [field.alias or name for name, field in inner.model_fields.items()] if inner else []


def _alternatives(annotation: Any) -> list[Any]:
    return [annotation, *(own for part in get_args(annotation) for own in _alternatives(part))]


def _home(key: str | int, model: type[BaseModel]) -> str | None:
    """The section that has this key."""
    return next((section for section in model.model_fields if key in _keys_under((section,), model)), None)


def _causes(mistakes: list[ErrorDetails], model: type[BaseModel]) -> list[ErrorDetails]:
    """Leaves out the mistakes that only follow from another."""
    parents = {mistake["loc"][:depth] for mistake in mistakes for depth in range(len(mistake["loc"]))}
    unknown = [mistake["loc"] for mistake in mistakes if mistake["type"] == "extra_forbidden"][:_MAX_SPELT]
    misspelt = {(*key[:-1], _closest(str(key[-1]), _keys_under(key[:-1], model))) for key in unknown}
    unindented = {(_home(key[0], model),) for key in unknown}
    return [
        mistake
        for mistake in mistakes
        if mistake["loc"] not in parents
        and mistake["loc"] not in unindented
        and not (mistake["type"] == "missing" and mistake["loc"] in misspelt)
    ]


def _line(mistake: ErrorDetails, document: Document) -> int:
    if not mistake["loc"]:  # a clash between keys belongs to the first one that its message quotes
        quoted = re.findall(r"'(\w+)", mistake["msg"])
        return document.line(next(((key,) for key in quoted if key in document.value), ()))
    return document.line(tuple(part for part in mistake["loc"] if part != ""))


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def _unknown_key(location: Location, model: type[BaseModel]) -> str:
    section, key = location[:-1], str(location[-1])
    if section and key in model.model_fields:
        return f"the key '{key}' belongs at the top level; move it out of '{section[0]}'"
    if not section and (home := _home(key, model)):
        return f"the key '{key}' belongs under '{home}'; move it there"
    return f"unknown key {key[:60]!r}; {suggest(key, _keys_under(section, model), 'use one of')}"


def _problem(mistake: ErrorDetails, model: type[BaseModel]) -> str:
    key = ".".join(part for part in mistake["loc"] if part and isinstance(part, str))
    value = mistake["input"]
    match mistake["type"]:
        case "extra_forbidden":
            return _unknown_key(mistake["loc"], model)
        case "missing":
            return f"the key '{key}' is missing; add it"
        case _ if _is_empty(value):
            return f"'{key}' has an empty value; fill it in, or remove it"
        case "literal_error":
            choices = re.findall(r"'(\w+)'", mistake["ctx"]["expected"])
            return f"'{key}' can't be {value!r:.60}; {suggest(str(value), choices, 'use one of')}"
        case "float_parsing" | "float_type" | "finite_number":
            return f"'{key}' can't be {value!r:.60}; write a plain number, such as 0.05"
        case "int_parsing" | "int_type":
            return f"'{key}' can't be {value!r:.60}; write a whole number"
        case "bool_parsing" | "bool_type":
            return f"'{key}' can't be {value!r:.60}; use true or false"
        case "string_type":
            return f"'{key}' must be text"
        case "string_unicode":
            return f"'{key}' holds half of an emoji; remove it"
        case "string_pattern_mismatch":
            return f"'{key}' can't be {value!r:.60}; use letters, digits, spaces and the marks . - _"
        case "model_type" | "dict_type":
            return f"'{key}' must hold keys ({', '.join(_keys_under(mistake['loc'], model)) or 'categories'})"
        case "tuple_type":
            return f"'{key}' must be a list"
        case _:
            reason = re.sub(r"^Value error, |^(Input|String|Tuple) | after validation", "", mistake["msg"])
            return f"'{key}': {reason}" if key else reason
