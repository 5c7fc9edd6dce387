"""The types of the keys that list exact text: `words`, `patterns` and `except`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from guardrail.policy.examples import AS_WRITTEN, TIDY, grouped
from guardrail.policy.files import is_file
from guardrail.policy.folding import fold_all, fold_for_words
from guardrail.policy.patterns import compile_pattern
from guardrail.policy.sources import beside
from guardrail.policy.tables import FILE_KINDS, is_file_name, read_rows

MAX_PHRASES = 100_000
MAX_PHRASE_CHARACTERS = 200
MAX_PATTERNS = 1_000
MAX_PATTERN_CHARACTERS = 2_000


def _phrase(text: str) -> str:
    if not fold_all(text, fold_for_words).strip():
        raise ValueError("this holds only invisible characters; remove it")
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise ValueError(f"{text!r:.60} holds a control character, so it would never match; remove it")
    if len(text) > MAX_PHRASE_CHARACTERS:
        raise ValueError(f"a phrase is longer than the limit of {MAX_PHRASE_CHARACTERS} characters; shorten it")
    return text


def _pattern(text: str) -> str:
    if len(text) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"a pattern is longer than the limit of {MAX_PATTERN_CHARACTERS:,} characters; split it")
    compile_pattern(text)
    return text


def _file_or_list(column: str, validate: Callable[[str], str], limit: int, value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, list | tuple):
        if len(value) > limit:
            raise ValueError(f"{len(value):,} entries are more than the limit of {limit:,}")
        for item in value if info.context else ():
            if isinstance(item, str) and is_file_name(item) and is_file(beside(item, info)):
                raise ValueError(f"{item!r} is a file; give it without a list, or under a category's name")
        return value
    if not is_file_name(str(value)):
        if isinstance(value, str) and "," in value and validate is _phrase:
            raise ValueError(f"expected a list such as [one, two], or the name of {FILE_KINDS}")
        return [value] if isinstance(value, str) and value else value
    texts = []
    for row in read_rows(beside(value, info), (column, f"{column}s", "text"), limit):
        text = row.text("text", column, f"{column}s")
        try:
            texts.append(validate(text))
        except ValueError as error:  # only the row knows its line
            raise ValueError(f"{row.place}: {error}") from None
    return tuple(texts)


def _listed(column: str, validate: Callable[[str], str], limit: int) -> BeforeValidator:
    return BeforeValidator(partial(_file_or_list, column, validate, limit), json_schema_input_type=str | list[str])


_Phrase = Annotated[str, Field(min_length=1), TIDY, AfterValidator(_phrase)]
_Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]
_GROUPS = BeforeValidator(grouped, json_schema_input_type=str | list[str] | dict[str, str | list[str]])

Phrases = Annotated[tuple[_Phrase, ...], _listed("word", _phrase, MAX_PHRASES)]
_Patterns = Annotated[tuple[_Pattern, ...], _listed("pattern", _pattern, MAX_PATTERNS)]
Words = Annotated[dict[str, Phrases], _GROUPS, AS_WRITTEN]
Patterns = Annotated[dict[str, _Patterns], _GROUPS, AS_WRITTEN]
