"""Parses YAML into plain values, and keeps the line of each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from guardrail.errors import PolicyError
from guardrail.policy.tables import read_text

MAX_POLICY_BYTES = 2_000_000
MAX_DEPTH = 10

Location = tuple[str | int, ...]

_QUOTE = "put text that holds ': ', or starts with a symbol, in quotes"


@dataclass
class Document:
    """Scalars stay strings, so `no` and `12` are still text in a list of examples. The schema converts the rest."""

    path: Path
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def place(self, location: Location) -> str:
        """`file:line` of the value at `location`, or of its nearest parent."""
        while location and location not in self.lines:
            location = location[:-1]
        return f"{self.path}:{self.lines.get(location, 1)}"


def parse(path: Path) -> Document:
    text = read_text(path, MAX_POLICY_BYTES)
    document = Document(path)
    events = (event for event in yaml.parse(text, yaml.BaseLoader) if not isinstance(event, yaml.DocumentEndEvent))

    def mistake(event: yaml.Event, problem: str) -> PolicyError:
        return PolicyError(f"{path}:{_line(event)}: {problem}")

    def build(event: yaml.Event, location: Location) -> Any:
        document.lines.setdefault(location, _line(event))
        if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None) or getattr(event, "anchor", None):
            raise mistake(event, f"YAML tags, anchors and aliases are not allowed; {_QUOTE}")
        if len(location) > MAX_DEPTH:
            raise mistake(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(event, yaml.ScalarEvent):
            return event.value
        if isinstance(event, yaml.SequenceStartEvent):
            items: list[Any] = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                items.append(build(item, (*location, len(items))))
            return items
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise mistake(key, f"a key must be a plain word; {_QUOTE}")
            name = key.value.lower()
            if first := document.lines.get((*location, name)):
                raise mistake(key, f"repeated key '{name}'; merge it with the one on line {first}")
            document.lines[(*location, name)] = _line(key)
            value = next(events)
            is_null = isinstance(value, yaml.ScalarEvent) and not value.style and value.value in ("null", "~")
            mapping[name] = None if is_null else build(value, (*location, name))
        return mapping

    try:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = build(next(events), ())
                if value and document.value:
                    raise mistake(event, "a second YAML document starts here; keep one policy in each file")
                document.value = document.value or value
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "end of stream" in str(error.problem) else error.problem_mark
        advice = "indent with spaces, not tabs" if re.search(r"'\\t'", str(error.problem)) else _QUOTE
        raise PolicyError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML ({error.problem}); {advice}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise PolicyError(f"{path}:{line}: YAML does not allow the control character on this line") from None
    return document


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
