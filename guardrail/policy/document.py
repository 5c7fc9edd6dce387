"""Parses YAML into plain values, and keeps the line of each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from guardrail.errors import InputError, PolicyError
from guardrail.policy.files import read_text
from guardrail.policy.tables import is_file_name

MAX_POLICY_BYTES = 2_000_000
MAX_DEPTH = 10
MAX_VALUES = 100_000

Location = tuple[str | int, ...]

QUOTE = """put text that holds ': ', or starts with a symbol, in "straight quotes\""""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PROSE_KEYS = {"message", "description", "examples", "traffic", "cases", "words", "patterns", "except", "placeholder"}
_CURLY_QUOTED = re.compile("\u201c[^\u201c\u201d]*\u201d|\u2018[^\u2018]*\u2019")
_DOUBTFUL_COMMENT = re.compile(r" #|[ \t]+#\S")
_UNSEEN = (
    (yaml.reader.Reader.NON_PRINTABLE, "YAML does not allow the control character on this line; remove it"),
    (re.compile(r"(?m)^ *(- ?)?(\w+:)?\xa0"), "this line is laid out with a no-break space; type a plain space"),
)


@dataclass
class Document:
    """Scalars stay strings, so `no` and `12` are still text in a list of examples. The schema converts the rest."""

    path: Path
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def line(self, location: Location) -> int:
        """The line of the value at `location`, or of its nearest parent."""
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)

    def part(self, location: Location, value: Any) -> "Document":
        """The `value` at `location` as a document of its own, with the lines that it has in this one."""
        size = len(location)
        return Document(self.path, value, {at[size:]: line for at, line in self.lines.items() if at[:size] == location})


def parse(path: Path) -> Document:
    try:
        text = read_text(path, MAX_POLICY_BYTES)
    except InputError as error:
        raise PolicyError(str(error)) from None
    for pattern, problem in _UNSEEN:
        if found := pattern.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise PolicyError(f"{path}:{line}: {problem}")
    document = Document(path)
    events = iter(yaml.parse(text, _LOADER))

    def mistake(event: yaml.Event, problem: str) -> PolicyError:
        return PolicyError(f"{path}:{_line(event)}: {problem}")

    def refuse_references(event: yaml.Event) -> None:
        if getattr(event, "tag", None) or getattr(event, "anchor", None):
            raise mistake(event, f"YAML tags, anchors and aliases are not allowed; {QUOTE}")

    def unquoted(event: Any, location: Location) -> str:
        """Refuses text that YAML would cut short or join to the next line without a word."""
        value: str = event.value
        start, end = event.start_mark.index, event.end_mark.index
        if re.search(r"\n *-", text[start:end]):
            raise mistake(event, "the '-' line below would join this text; line it up with its list, or quote the text")
        is_prose = not _PROSE_KEYS.isdisjoint(location) and not is_file_name(value)
        if is_prose and _DOUBTFUL_COMMENT.match(text, end):
            raise mistake(event, "' #' would cut this text short; quote the text, or write a comment as '  # comment'")
        return value[1:-1] if _CURLY_QUOTED.fullmatch(value) else value

    def build(event: yaml.Event, location: Location) -> Any:
        document.lines.setdefault(location, _line(event))
        refuse_references(event)
        if len(location) > MAX_DEPTH:
            raise mistake(event, f"nested deeper than the limit of {MAX_DEPTH} levels; check the brackets and indents")
        if len(document.lines) > MAX_VALUES:
            raise mistake(event, f"more values than the limit of {MAX_VALUES:,}; use fewer examples")
        if isinstance(event, yaml.ScalarEvent):
            return event.value if event.style else unquoted(event, location)
        if isinstance(event, yaml.SequenceStartEvent):
            items: list[Any] = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                items.append(build(item, (*location, len(items))))
            return items
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            refuse_references(key)
            if not isinstance(key, yaml.ScalarEvent) or not key.value:
                raise mistake(key, f"a key must be a plain word; {QUOTE}")
            name = key.value.lower()
            if first := document.lines.get((*location, name)):
                raise mistake(key, f"repeated key '{name}'; merge it with the one on line {first}")
            document.lines[(*location, name)] = _line(key)
            value = next(events)
            built = build(value, (*location, name))
            mapping[name] = (
                None if built in ("null", "Null", "NULL", "~") and not getattr(value, "style", "") else built
            )
        return mapping

    try:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                root = next(events)
                if getattr(root, "value", None) == "":  # a stray '---'
                    continue
                if document.value is not None:
                    raise mistake(event, "a second YAML document starts here; keep one policy in each file")
                document.value = build(root, ())
    except yaml.MarkedYAMLError as error:
        raise PolicyError(f"{path}:{_syntax_mistake(error, text)}") from None
    return document


def _syntax_mistake(error: yaml.MarkedYAMLError, text: str) -> str:
    # The parser notices an unfinished key, quote or bracket only on a later line.
    unfinished = re.search("simple key|quoted scalar|flow (sequence|mapping)", str(error.context))
    mark = error.context_mark if unfinished else error.problem_mark
    number = mark.line if mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    if re.match(r" *\t", line):
        advice = "indent with spaces, not tabs"
    elif "\\" in line and re.search("escape|hex", str(error.problem)):
        advice = "put text that holds a backslash in 'single quotes'"
    elif "depth" in str(error.problem):
        advice = f"nested deeper than the limit of {MAX_DEPTH} levels"
    else:
        advice = f"check the indent and the space after ':' or '-', here and on the line above, and {QUOTE}"
    return f"{number + 1}: not valid YAML ({error.problem}); {advice}"


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
