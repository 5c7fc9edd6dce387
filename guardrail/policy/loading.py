"""Finds a policy by name or path, validates it, and explains its mistakes."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from guardrail.errors import InputError, PolicyError
from guardrail.policy.document import QUOTE, Document, Location, parse
from guardrail.policy.examples import Pair
from guardrail.policy.schema import Policy

_MAX_MISTAKES = 10
_SECTIONS = {
    key: list(field.annotation.model_fields)
    for key, field in Policy.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
}
_HOMES = {key: section for section, keys in _SECTIONS.items() for key in keys}


def built_in_policies() -> dict[str, Path]:
    folder = Path(str(files("guardrail.policies")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_policy(source: str | Path) -> Policy:
    """The built-in policy of this name, or the policy in this YAML file."""
    built_in = built_in_policies()
    # Unlike their pathlib twins, these two don't raise on an odd name.
    path = built_in.get(source) if isinstance(source, str) else None
    path = path or Path(os.path.expanduser(source))  # noqa: PTH111
    if not path.suffix and not os.path.isfile(path):  # noqa: PTH113
        advice = _suggest(str(source), built_in, "the built-in policies are")
        raise PolicyError(f"'{source}' is neither a file nor a built-in policy; {advice}")
    try:
        document = parse(path)
    except InputError as error:
        raise PolicyError(str(error)) from None
    if not isinstance(document.value, dict):
        raise PolicyError(f"{path}:1: a policy needs the keys 'name' and 'examples'; try `latentguard policy init`")
    try:
        return Policy.model_validate(document.value, context={"folder": path.parent})
    except ValidationError as error:
        mistakes = sorted(_causes(error.errors()), key=lambda mistake: document.line(_location(mistake, document)))
        lines = [f"{path}:{document.line(_location(m, document))}: {_explain(m)}" for m in mistakes[:_MAX_MISTAKES]]
        if len(mistakes) > _MAX_MISTAKES:
            lines.append(f"and {len(mistakes) - _MAX_MISTAKES:,} more mistakes")
        raise PolicyError("\n".join(lines)) from None


def _closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word[:80].lower(), list(known), n=1)), None)


def _suggest(word: str, known: Iterable[str], otherwise: str) -> str:
    close = _closest(word, known)
    return f"did you mean '{close}'?" if close else f"{otherwise} {', '.join(known)}"


def _keys_beside(location: Location) -> list[str]:
    if "pairs" in location[:-1]:
        return list(Pair.model_fields)
    return _SECTIONS.get(str(location[0]), []) if location[1:] else list(Policy.model_fields)


def _causes(mistakes: list[ErrorDetails]) -> list[ErrorDetails]:
    """Leaves out the mistakes that only follow from another."""
    parents = {mistake["loc"][:depth] for mistake in mistakes for depth in range(len(mistake["loc"]))}
    unknown = [mistake["loc"] for mistake in mistakes if mistake["type"] == "extra_forbidden"]
    misspelt = {(*key[:-1], _closest(str(key[-1]), _keys_beside(key))) for key in unknown}
    unindented = {(_HOMES.get(str(key[0])),) for key in unknown}
    return [
        mistake
        for mistake in mistakes
        if mistake["loc"] not in parents
        and mistake["loc"] not in unindented
        and not (mistake["type"] == "missing" and mistake["loc"] in misspelt)
    ]


def _location(mistake: ErrorDetails, document: Document) -> Location:
    if not mistake["loc"]:  # a clash between keys belongs to the first one that its message quotes
        return next(((key,) for key in re.findall(r"'(\w+)", mistake["msg"]) if key in document.value), ())
    return tuple(part for part in mistake["loc"] if part != "")


def _unknown_key(location: Location) -> str:
    key = str(location[-1])
    if location[1:] and key in Policy.model_fields:
        return f"the key '{key}' belongs at the top level; remove its indent"
    if not location[1:] and key in _HOMES:
        return f"the key '{key}' belongs under '{_HOMES[key]}'; indent it there"
    return f"unknown key {key[:60]!r}; {_suggest(key, _keys_beside(location), 'use one of')}"


def _explain(mistake: ErrorDetails) -> str:
    key = ".".join(part for part in mistake["loc"] if part and isinstance(part, str))
    value = mistake["input"]
    match mistake["type"]:
        case "extra_forbidden":
            return _unknown_key(mistake["loc"])
        case "missing":
            return f"the key '{key}' is missing; add it"
        case _ if value in ("", None, []):
            return f"'{key}' has an empty value; fill it in, or remove it"
        case "literal_error":
            choices = re.findall(r"'(\w+)'", mistake["ctx"]["expected"])
            return f"'{key}' can't be {value!r:.60}; {_suggest(str(value), choices, 'use one of')}"
        case "float_parsing" | "float_type" | "finite_number":
            return f"'{key}' can't be {value!r:.60}; write a plain number, such as 0.05"
        case "bool_parsing" | "bool_type":
            return f"'{key}' can't be {value!r:.60}; use true or false"
        case "string_type":
            return f"'{key}' must be text; {QUOTE}"
        case "string_pattern_mismatch":
            return f"'{key}' can't be {value!r:.60}; use letters, digits, spaces and the marks . - _"
        case "model_type" | "dict_type":
            keys = ", ".join(_keys_beside((*mistake["loc"], "")))
            return f"'{key}' must hold keys ({keys}), each on an indented line of its own"
        case "tuple_type":
            return f"'{key}' must be a list; start each item with '- '"
        case _:
            reason = re.sub(r"^Value error, |^(Input|String|Tuple) | after validation", "", mistake["msg"])
            return f"'{key}': {reason}" if key else reason
