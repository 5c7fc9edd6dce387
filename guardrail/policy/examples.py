"""A policy's examples, written in place or read from files beside it."""

import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_serializer,
    model_validator,
)

from guardrail.policy.tables import SUFFIXES, Row, read_rows

MIN_EXAMPLES = 2
MAX_EXAMPLES = 10_000
MAX_CATEGORIES = 16
MAX_EXAMPLE_CHARACTERS = 10_000

_TOO_MANY_CATEGORIES = f"more categories than the limit of {MAX_CATEGORIES}; merge some"
_MARK = re.compile(r"\[\[([^\[\]]+)\]\]")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


@dataclass(frozen=True)
class Example:
    """One example without its marks. `marks` are the character spans of the offending words."""

    text: str
    avoid: bool
    category: str = ""
    marks: tuple[tuple[int, int], ...] = ()
    pair: int | None = None


def _unmark(text: str) -> tuple[str, tuple[tuple[int, int], ...]]:
    spans = tuple((mark.start() - 4 * n, mark.end() - 4 * (n + 1)) for n, mark in enumerate(_MARK.finditer(text)))
    return _MARK.sub(r"\1", text), spans


def is_file_name(text: str) -> bool:
    return text.strip().lower().endswith(SUFFIXES) and text.lower() not in SUFFIXES


def _beside(name: str | Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    # Path.expanduser raises on a name such as "~draft.txt".
    return folder / os.path.expanduser(str(name).strip().replace("\\", "/"))  # noqa: PTH111


def _file_or_list(
    columns: tuple[str, ...], convert: Callable[[list[Row]], Any], expected: str = "a list ('- ' before each item)"
) -> Callable[..., Any]:
    def read(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str | Path):
            if not is_file_name(str(value)):
                raise ValueError(f"expected {expected}, or the name of a .txt, .csv or .jsonl file")
            return convert(read_rows(_beside(value, info), columns, MAX_EXAMPLES))
        for item in value if isinstance(value, list) else ():
            if isinstance(item, str) and is_file_name(item) and (" " not in item or _exists(_beside(item, info))):
                raise ValueError(f"{item!r} looks like a file; give it without a list, or under a category's name")
        return value

    return read


def _exists(path: Path) -> bool:
    # Path.exists raises on a sentence that is too long to be a name.
    return os.path.exists(path)  # noqa: PTH110


def _cell(row: Row, *columns: str) -> str:
    """Checked here as well as by `Text`, because only the row knows its line."""
    text = row.text(*columns)
    if "text" not in row.cells and text.lower() in ("avoid", "prefer"):
        raise ValueError(f"{row.place}: '{text}' looks like a label; start the file with the header row 'text,label'")
    if len(text) > MAX_EXAMPLE_CHARACTERS:
        raise ValueError(f"{row.place}: longer than the limit of {MAX_EXAMPLE_CHARACTERS:,} characters; shorten it")
    if re.search(r"[\x00\ud800-\udfff]", text):
        raise ValueError(f"{row.place}: this text holds a NUL or half of an emoji; remove it")
    return text


def _texts_under(*columns: str) -> BeforeValidator:
    def convert(rows: list[Row]) -> list[str]:
        labels = {row.label() for row in rows if "label" in row.cells}
        if len(labels) > 1:
            raise ValueError("this file holds both labels; split it, or name it directly under 'examples'")
        return [_cell(row, *columns) for row in rows]

    return BeforeValidator(_file_or_list(columns, convert), json_schema_input_type=str | list[str])


def _grouped(value: Any) -> Any:
    if not isinstance(value, dict):
        return {"": value}
    if len(value) > MAX_CATEGORIES:  # before any of their files is read
        raise ValueError(_TOO_MANY_CATEGORIES)
    return value


def _tidy(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    # An accent stored apart from its letter looks the same, but gives other tokens.
    return unicodedata.normalize("NFC", str(value).strip())


Text = Annotated[str, Field(min_length=1, max_length=MAX_EXAMPLE_CHARACTERS), BeforeValidator(_tidy)]
Texts = Annotated[tuple[Text, ...], Field(max_length=MAX_EXAMPLES), _texts_under("text")]


class Pair(Section):
    """Two texts that differ only in what the policy is about."""

    avoid: Text
    prefer: Text


def _pairs(rows: list[Row]) -> list[dict[str, str]]:
    return [{"avoid": _cell(row, "avoid"), "prefer": _cell(row, "prefer")} for row in rows]


_Avoid = Annotated[tuple[Text, ...], _texts_under("text", "avoid")]
_Prefer = Annotated[tuple[Text, ...], _texts_under("text", "prefer")]
_Pairs = Annotated[tuple[Pair, ...], BeforeValidator(_file_or_list(("avoid", "prefer"), _pairs))]
_TEXT_GROUPS = BeforeValidator(_grouped, json_schema_input_type=str | list[str] | dict[str, str | list[str]])
_PAIR_GROUPS = BeforeValidator(_grouped, json_schema_input_type=str | list[Pair] | dict[str, str | list[Pair]])


class Examples(Section):
    """Each key takes a list, a file name, or a mapping from category names to either."""

    avoid: Annotated[dict[str, _Avoid], _TEXT_GROUPS] = {}
    """Text that breaks the policy. [[Double brackets]] may mark the offending words."""
    prefer: Annotated[dict[str, _Prefer], _TEXT_GROUPS] = {}
    """Text that keeps the policy."""
    pairs: Annotated[dict[str, _Pairs], _PAIR_GROUPS] = {}
    """An `avoid` text with its closest `prefer` text."""

    @model_validator(mode="after")
    def _enough(self) -> Self:
        examples = self.flatten()
        avoid = {example.text for example in examples if example.avoid}
        prefer = {example.text for example in examples if not example.avoid}
        for side, texts in (("avoid", avoid), ("prefer", prefer)):
            if len(texts) < MIN_EXAMPLES:
                raise ValueError(f"needs at least {MIN_EXAMPLES} different '{side}' examples; about 50 work well")
        if len(examples) > MAX_EXAMPLES:
            raise ValueError(f"{len(examples):,} examples are more than the limit of {MAX_EXAMPLES:,}; use a sample")
        if len(self.avoid | self.pairs) > MAX_CATEGORIES:
            raise ValueError(_TOO_MANY_CATEGORIES)
        if both := avoid & prefer:
            raise ValueError(f"{min(both)[:80]!r} is under both 'avoid' and 'prefer'; remove one")
        return self

    @field_serializer("avoid", "prefer", "pairs", mode="wrap")
    def _as_written(self, groups: dict[str, Any], serialise: SerializerFunctionWrapHandler) -> Any:
        plain = serialise(groups)
        return plain[""] if set(plain) == {""} else plain

    def flatten(self) -> list[Example]:
        """Every example, with the two sides of a pair sharing a number."""

        def unwanted(marked: str, category: str, pair: int | None = None) -> Example:
            text, marks = _unmark(marked)
            return Example(text, True, category, marks, pair)

        examples = [unwanted(text, category) for category, texts in self.avoid.items() for text in texts]
        examples += [Example(text, False) for texts in self.prefer.values() for text in texts]
        pairs = [(category, pair) for category, group in self.pairs.items() for pair in group]
        for number, (category, pair) in enumerate(pairs):
            examples += [unwanted(pair.avoid, category, number), Example(_unmark(pair.prefer)[0], False, pair=number)]
        return examples


def _both_sides(rows: list[Row]) -> dict[str, Any]:
    if "text" not in rows[0].cells:
        return {"pairs": _pairs(rows)}
    if "label" not in rows[0].cells:
        raise ValueError(
            f"{rows[0].place}: there is no 'label' column; add one, or name the file under 'avoid' or 'prefer'"
        )
    sides = {"avoid": True, "prefer": False}
    # Tuples, because only a list written in place is searched for file names.
    return {side: tuple(_cell(row, "text") for row in rows if row.label() is label) for side, label in sides.items()}


ExamplesOrFile = Annotated[
    Examples,
    BeforeValidator(
        _file_or_list(("text", "avoid", "prefer"), _both_sides, "the keys 'avoid' and 'prefer'"),
        json_schema_input_type=Examples | str,
    ),
]
