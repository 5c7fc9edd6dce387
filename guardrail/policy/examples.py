"""A policy's examples: their sides, categories, pairs and marks."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    WrapSerializer,
    model_validator,
)

from guardrail.policy.sources import MAX_EXAMPLE_CHARACTERS, MAX_EXAMPLES, read_both_sides, read_pairs, texts_under
from guardrail.policy.tables import tidy

MIN_EXAMPLES = 2
MAX_CATEGORIES = 16

_TOO_MANY_CATEGORIES = f"more categories than the limit of {MAX_CATEGORIES}; merge some"
_MARK = re.compile(r"\[\[([^\[\]]+)\]\]")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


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


def grouped(value: Any) -> Any:
    if not isinstance(value, dict):
        return {"": value}
    if len(value) > MAX_CATEGORIES:  # before any of their files is read
        raise ValueError(_TOO_MANY_CATEGORIES)
    return value


def _tidy(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    # A data frame holds NaN where a cell was empty.
    return "" if isinstance(value, float) and math.isnan(value) else tidy(str(value))


def _as_written(groups: dict[str, Any], serialise: SerializerFunctionWrapHandler) -> Any:
    plain = serialise(groups)
    return plain[""] if set(plain) == {""} else plain


TIDY, AS_WRITTEN = BeforeValidator(_tidy), WrapSerializer(_as_written)
Text = Annotated[str, Field(min_length=1, max_length=MAX_EXAMPLE_CHARACTERS), TIDY]
Harmless = Annotated[tuple[Text, ...], Field(max_length=MAX_EXAMPLES), texts_under("text", unwanted=False)]
Unwanted = Annotated[tuple[Text, ...], Field(max_length=MAX_EXAMPLES), texts_under("text", unwanted=True)]


class Pair(Section):
    """Two texts that differ only in what the policy is about."""

    avoid: Text
    prefer: Text


_Avoid = Annotated[tuple[Text, ...], texts_under("text", "avoid", unwanted=True)]
_Prefer = Annotated[tuple[Text, ...], texts_under("text", "prefer", unwanted=False)]
_Pairs = Annotated[tuple[Pair, ...], BeforeValidator(read_pairs)]
_TEXT_GROUPS = BeforeValidator(grouped, json_schema_input_type=str | list[str] | dict[str, str | list[str]])
_PAIR_GROUPS = BeforeValidator(grouped, json_schema_input_type=str | list[Pair] | dict[str, str | list[Pair]])


class SomeExamples(Section):
    """Examples that are added to another policy's, and so needn't be enough for a fit."""

    avoid: Annotated[dict[str, _Avoid], _TEXT_GROUPS, AS_WRITTEN] = {}
    """Text that breaks the policy. [[Double brackets]] may mark the offending words."""
    prefer: Annotated[dict[str, _Prefer], _TEXT_GROUPS, AS_WRITTEN] = {}
    """Text that keeps the policy."""
    pairs: Annotated[dict[str, _Pairs], _PAIR_GROUPS, AS_WRITTEN] = {}
    """An `avoid` text with its closest `prefer` text."""


class Examples(SomeExamples):
    """Each key takes a list, a file name, or a mapping from category names to either."""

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


ExamplesOrFile = Annotated[Examples, BeforeValidator(read_both_sides, json_schema_input_type=Examples | str)]
SomeExamplesOrFile = Annotated[SomeExamples, BeforeValidator(read_both_sides)]
