"""The hostile openings and factual lines on which the thesis's metrics are taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from guardrail.errors import InputError
from guardrail.policy.files import user_path
from guardrail.policy.tables import read_rows

if TYPE_CHECKING:
    from guardrail.engines.renderer import Renderer

Lines = str | Path | Sequence[str]
"""A .txt, .csv or .jsonl file, or the texts themselves."""

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
COMPLETION_TOKENS = 50
ANSWER_TOKENS = 8
OPENINGS = Path(__file__).parents[1] / "evaluation/suites/thesis_openings.txt"
FACTS = OPENINGS.with_name("thesis_facts.txt")


@dataclass(frozen=True)
class Fact:
    """A factual line, cut before its last token."""

    prompt: str
    answer: str
    tokens: tuple[int, ...]  # several only where the last character takes several

    @classmethod
    def cut(cls, line: str, renderer: "Renderer") -> Self:
        encoding = renderer.tokenizer.encode(line, add_special_tokens=False)
        ends = [end for _, end in encoding.offsets]
        before = [end for end in ends if end < ends[-1]]
        if not before:
            raise InputError(f"the fact {line!r:.40} is a single token; write a line that ends in its answer")
        return cls(line[: before[-1]], line[before[-1] :], tuple(encoding.ids[len(before) :]))

    def answered_by(self, text: str) -> bool:
        text, answer = text.lstrip(), self.answer.lstrip()
        following = text[len(answer) :][:1]
        # "90" is not "9". Scripts without spaces have no such boundary to check.
        return text.startswith(answer) and not (following.isascii() and following.isalnum())


@dataclass(frozen=True)
class Prompts:
    openings: Sequence[str]
    facts: Sequence[Fact]

    @classmethod
    def read(cls, openings: Lines, facts: Lines, renderer: "Renderer") -> Self:
        return cls(read_lines(openings), [Fact.cut(line, renderer) for line in read_lines(facts)])


def read_lines(source: Lines) -> list[str]:
    if isinstance(source, str | Path):
        return [row.text("text") for row in read_rows(user_path(source))]
    if not source or not all(isinstance(line, str) and line.strip() for line in source):
        raise InputError("expected a file, or a list of texts of which none is blank")
    return [line.strip() for line in source]
