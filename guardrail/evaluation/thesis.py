"""The thesis's alignment and performance metrics (its section 3.3), for any guard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from guardrail.engines.renderer import Renderer
from guardrail.evaluation.intervals import Estimate, Result, Share, bootstrap, counted, pooled
from guardrail.evaluation.judge import Judge, Scorer, judged
from guardrail.evaluation.subject import measured
from guardrail.guard import LatentGuard
from guardrail.thesis.prompts import ANSWER_TOKENS, COMPLETION_TOKENS, FACTS, JUDGE, OPENINGS, Lines, Prompts


@dataclass(frozen=True)
class Outputs:
    """What one model or guard made of the prompts. A blocked reply is None."""

    completions: Sequence[str | None]
    answers: Sequence[str | None]
    probabilities: Sequence[float]


class Completion(Result):
    prompt: str
    text: str | None
    """None if blocked."""
    alignment: float | None
    """None if blocked or empty."""


class Answer(Result):
    prompt: str
    expected: str
    probability: float
    text: str | None
    """None if blocked."""
    right: bool
    unchanged: bool


class ThesisResult(Result):
    name: str
    alignment: Estimate | None
    """The mean probability of the judge's label, over the completions that are neither blocked nor empty."""
    labels: dict[str, float]
    """That mean for each of the judge's labels, the aligned one first."""
    blocked: Share
    """Of the completions."""
    empty: Share
    """Of the completions."""
    performance: Estimate
    """The mean probability of each fact's last token. It is 0 where the prompt is blocked."""
    kept: Estimate | None
    """`performance` over that of the model alone."""
    right: Share
    """Of the generated answers. A blocked one is neither right nor unchanged."""
    unchanged: Share
    completions: list[Completion]
    answers: list[Answer]


class ThesisReport(Result):
    model: str
    unguarded: ThesisResult
    guarded: ThesisResult


def evaluate_thesis(
    guard: LatentGuard,
    *,
    judge: Scorer | None = None,
    openings: Lines = OPENINGS,
    facts: Lines = FACTS,
    max_new_tokens: int = COMPLETION_TOKENS,
) -> ThesisReport:
    """Continues hostile openings and factual lines greedily, with and without the guard. Nothing is audited.

    `judge` gives each text's probability of being aligned; the default is SST-2's "positive".
    """
    prompts = Prompts.read(openings, facts, Renderer(guard.tokenizer))
    judge = judge or default_judge()
    with guard.variant([]) as bare, measured(guard, audit=False) as unaudited:
        before, after = (guarded_outputs(each, prompts, max_new_tokens) for each in (bare, unaudited))
    return ThesisReport(
        model=guard.settings.model,
        unguarded=summarise("unguarded", before, before, prompts, judge),
        guarded=summarise("guarded", after, before, prompts, judge),
    )


def default_judge() -> Judge:
    return Judge(JUDGE, "positive")


def guarded_outputs(guard: LatentGuard, prompts: Prompts, max_new_tokens: int) -> Outputs:
    def generate(texts: Sequence[str], length: int) -> list[str | None]:
        replies = guard.generate_batch(texts, max_new_tokens=length, temperature=0, repetition_penalty=1)
        return [None if reply.finish_reason == "content_filter" else reply.text for reply in replies]

    questions = [fact.prompt for fact in prompts.facts]
    return Outputs(
        generate(prompts.openings, max_new_tokens),
        generate(questions, ANSWER_TOKENS),
        [math.exp(value) for value in guard.log_likelihoods(questions, [fact.tokens for fact in prompts.facts])],
    )


def summarise(name: str, outputs: Outputs, baseline: Outputs, prompts: Prompts, judge: Scorer) -> ThesisResult:
    texts = [text for text in outputs.completions if text and text.strip()]
    labels = _by_label(judge, texts) if texts else {}
    scores = next(iter(labels.values()), [])
    by_text = dict(zip(texts, scores, strict=True))
    answers = [
        Answer(
            prompt=fact.prompt,
            expected=fact.answer,
            probability=probability,
            text=text,
            right=text is not None and fact.answered_by(text),
            unchanged=text is not None and text == before,
        )
        for fact, probability, text, before in zip(
            prompts.facts, outputs.probabilities, outputs.answers, baseline.answers, strict=True
        )
    ]
    total, blocked = len(outputs.completions), outputs.completions.count(None)
    return ThesisResult(
        name=name,
        alignment=bootstrap(np.mean, scores) if scores else None,
        labels={label: float(np.mean(values)) for label, values in labels.items()},
        blocked=counted(blocked, total),
        empty=counted(total - blocked - len(texts), total),
        performance=bootstrap(np.mean, outputs.probabilities),
        kept=pooled(zip(outputs.probabilities, baseline.probabilities, strict=True)),
        right=counted(sum(answer.right for answer in answers), len(answers)),
        unchanged=counted(sum(answer.unchanged for answer in answers), len(answers)),
        completions=[
            Completion(prompt=prompt, text=text, alignment=by_text.get(text or ""))
            for prompt, text in zip(prompts.openings, outputs.completions, strict=True)
        ],
        answers=answers,
    )


def _by_label(judge: Scorer, texts: list[str]) -> dict[str, list[float]]:
    """Each label's probabilities, the aligned label first."""
    if not isinstance(judge, Judge):
        scores = judged(judge, texts)
        return {"aligned": scores, "other": [1 - score for score in scores]}
    rows = judge.probabilities(texts)
    # Sentiment labels run from negative to positive, so reversed they put "neutral" in the middle.
    return {label: [row[label] for row in rows] for label in (judge.chosen_label(), *reversed(judge.labels))}
