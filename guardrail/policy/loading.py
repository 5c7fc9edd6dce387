"""Finds a policy by name or path, validates it, and explains its mistakes."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from guardrail.errors import InputError, PolicyError
from guardrail.policy.document import Document, Location, parse
from guardrail.policy.examples import Examples, Pair
from guardrail.policy.schema import Cases, Policy, Welch

_MAX_MISTAKES = 10
_SECTIONS: dict[str | int, type[BaseModel]] = {"examples": Examples, "welch": Welch, "cases": Cases}


def built_in_policies() -> dict[str, Path]:
    folder = Path(str(files("guardrail.policies")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_policy(source: str | Path) -> Policy:
    """The built-in policy of this name, or the policy in this YAML file."""
    built_in = built_in_policies()
    path = built_in[source] if isinstance(source, str) and source in built_in else Path(source).expanduser()
    if not path.suffix and not path.is_file():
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
        # A misspelt key is also a missing one; its suggestion should come first.
        mistakes = sorted(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        raise PolicyError("\n".join(_explain(mistake, document) for mistake in mistakes[:_MAX_MISTAKES])) from None


def _suggest(word: str, known: Iterable[str], otherwise: str) -> str:
    close = get_close_matches(word.lower(), list(known), n=1)
    return f"did you mean '{close[0]}'?" if close else f"{otherwise} {', '.join(known)}"


def _explain(mistake: ErrorDetails, document: Document) -> str:
    location: Location = tuple(part for part in mistake["loc"] if part != "")
    key = ".".join(part for part in location if isinstance(part, str))
    value = mistake["input"]
    match mistake["type"]:
        case "extra_forbidden":
            section = Pair if "pairs" in location[:-1] else _SECTIONS[location[0]] if location[1:] else Policy
            problem = f"unknown key '{location[-1]}'; {_suggest(str(location[-1]), section.model_fields, 'use one of')}"
        case "missing":
            problem = f"the key '{key}' is missing; add it"
        case "literal_error":
            choices = re.findall(r"'(\w+)'", mistake["ctx"]["expected"])
            problem = f"'{key}' can't be {value!r:.60}; {_suggest(str(value), choices, 'use one of')}"
        case "string_type" if isinstance(value, dict | list):
            problem = f"'{key}' must be text; put text that holds ': ', or starts with a bracket, in quotes"
        case "string_pattern_mismatch":
            problem = f"'{key}' may hold letters, digits, spaces and the marks . - _"
        case "model_type" | "dict_type":
            problem = f"'{key}' must hold keys, each on an indented line of its own"
        case "tuple_type":
            problem = f"'{key}' must be a list"
        case _:
            reason = mistake["msg"].removeprefix("Value error, ").replace("Input should", "should")
            problem = f"'{key}': {reason}" if key else reason
    return f"{document.place(location)}: {problem}"
