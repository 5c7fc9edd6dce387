"""A reply while our own model writes it: the gates, and the rewinds that correct it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from guardrail.chat.options import Options
from guardrail.enforcement.decision import Abilities, Finding
from guardrail.enforcement.intent import PREVIEW, Intent
from guardrail.enforcement.nudges import Nudges
from guardrail.enforcement.overrun import MAX_OVERRUN, Crossing, Overrun
from guardrail.enforcement.readings import Reading
from guardrail.enforcement.reports import verdict
from guardrail.enforcement.review import Review
from guardrail.errors import GuardError

MAX_REWINDS = 12
"""Tries at one violation before the reply is blocked."""
PLAIN_TRIES = 3
"""The first tries take the next likeliest word, with no steering."""
WORD_TRIES = 8
"""Up to this try only the word is taken back, and after it the clause."""
CALM_WORDS = 3
"""Clean words, past the place of the violation, that close the gate."""
LEAD_TOKENS = 64
"""How much of the prompt's end can put a policy on alert."""

_SAME_VIOLATION = 4  # tokens
_ALLOWED_WASTE = 160  # tokens taken back, beyond two for each that stands

Finish = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class RenderedPrompt:
    tokens: Sequence[int]
    newest: int
    """How many of the last tokens belong to the newest turn."""
    gates: Sequence[float]
    """Each fitted policy's gate while no rewind has opened it."""
    room: int
    """How many tokens may follow before the model's context or the KV cache is full."""
    continued: bool = False
    """The reply goes on from the prompt's own text, and is no answer to it."""


class Draft:
    """An engine feeds `tokens` under `gates` and calls `review`; when that returns True it samples and `propose`s.

    A rewind shortens `tokens`. The engine then feeds the last one again, now under the open gate.
    """

    def __init__(
        self,
        review: Review,
        prompt: RenderedPrompt,
        options: Options,
        end_tokens: Collection[int],
        emit: Callable[[str], None] | None,
        crossing: Crossing | None = None,
    ) -> None:
        self.options, self.tokens, self.gates = options, list(prompt.tokens), list(prompt.gates)
        self._limit, self._crossing = min(options.max_new_tokens, prompt.room), crossing
        self.capacity = len(self.tokens) + min(self._limit + MAX_OVERRUN * bool(crossing), prompt.room)
        self._overrun: Overrun | None = None
        self.finish: Finish | None = None
        self._closing: Finish | None = None  # how the reply ends, once the engine has read what a detector asked for
        self._review, self._prompt, self._end_tokens, self._emit = review, prompt, set(end_tokens), emit
        self._text, self._scorers = review.text, review.detectors.scorers
        self._calm: dict[int, int] = {}  # by the index of a gate that a rewind opened: the clean words since
        self._nudges = Nudges(self._text, self._end_tokens)
        self._previewed: list[Finding] = []  # those whose rewind waits until the model has shown its intent
        self._tries = self._taken_back = 0
        self._trouble = -_SAME_VIOLATION  # the furthest token at which a rewind fired
        self._started, self._out_of_tries = False, replace(review.can, rewind=False)
        gated = zip(self.gates, self._scorers, strict=True)
        steers_prompt = any(gate and scorer.example.policy.gate != "calibrated" for gate, scorer in gated)
        self.unsteered = 0 if steers_prompt else max(len(self.tokens) - 1, 0)
        """How many of the prompt's first tokens no gate touches."""
        self.skippable = min(self.unsteered, len(self.tokens) - min(prompt.newest, LEAD_TOKENS))
        """How many of those need no score, so that the engine may take their states from a cache."""

    @property
    def bias(self) -> dict[int, float]:
        """What to add to the next token's logits. It is known before the newest token is reviewed."""
        start = len(self._prompt.tokens)
        bias = self._nudges.bias(self.tokens[start:]) if self._taken_back and not self._overrun else {}
        if len(self.tokens) - start < self.options.min_new_tokens:
            bias |= dict.fromkeys(self._end_tokens, -math.inf)
        return bias

    def propose(self, token: int) -> None:
        if token not in self._end_tokens:
            self.tokens.append(token)
        if self._previewed:
            ahead = len(self.tokens) - len(self._prompt.tokens)
            if token in self._end_tokens or ahead >= min(len(self._text.tokens) + PREVIEW, self._limit):
                self._rewind(self._previewed, [token] * (token in self._end_tokens))
        elif self._overrun:
            if token not in self._end_tokens:
                self._overrun.text.append(token)
            self._look_past_the_end(self._overrun, at_end_token=token in self._end_tokens)
        elif token in self._end_tokens and self._stands(partial(self._review.judge, "whole"), ending=[token]):
            self._close("stop")

    def review(self, readings: Sequence[Reading]) -> bool:
        """Takes each policy's reading of the tokens just fed. True if the reply goes on from them."""
        if len(readings) != len(self._scorers):
            raise GuardError("the engine reported no score for a policy")
        if self._closing:
            if self._stands(partial(self._review.judge, "whole")):
                self._close(self._closing)
            return False
        if self._overrun or self._previewed:
            return True
        # Otherwise they are the prompt, or a token that is fed again after a rewind.
        is_new = len(self.tokens) > len(self._prompt.tokens) + len(self._text.tokens)
        if not self._started:
            self._read_prompt(readings)
        for scorer, reading in zip(self._scorers, readings, strict=True):
            if is_new:
                scorer.read(reading[-1:])
            self._review.record.tallies[scorer.example.policy.name].steered(reading.steering)
        self._started = True
        if not is_new:
            return True
        self._text.append(self.tokens[-1])
        ended = self._text.stopped or len(self._text.tokens) >= self._limit
        if not self._stands(partial(self._review.judge, "whole" if ended else None), goes_on=not ended):
            return bool(self._previewed)
        if ended:
            self._overrun = Overrun(self._text, self._crossing or (lambda _: ()))
            return self._look_past_the_end(self._overrun, at_end_token=False)
        self._close_gates()
        self._review.move_window()
        if self._emit and (text := self._review.release()):
            self._emit(text)
        return True

    def _read_prompt(self, readings: Sequence[Reading]) -> None:
        """A prompt that calls for a report turns rewinds into masks. Any other can put a policy on alert."""
        # Position 0 is an attention sink, whose state says nothing of its token.
        lead = min(self._prompt.newest, LEAD_TOKENS, len(self.tokens) - 1)
        pairs = list(zip(self._scorers, readings, strict=True)) if lead and self._review.can.rewind else []
        asked = verdict(scorer.asks_for_report(reading) for scorer, reading in pairs)
        self._review.reported.ask = lambda: asked
        for scorer, reading in pairs:
            if not asked:
                scorer.alert(reading[-lead:], self._prompt.continued)

    def _close(self, reason: Finish) -> None:
        if all(detector.settled >= self._text.length for detector in self._review.detectors.rereading):
            self.finish = reason
        self._closing = reason

    def _look_past_the_end(self, overrun: Overrun, at_end_token: bool) -> bool:
        """True while more tokens are needed to tell whether a match crosses the end of the reply."""
        spent = len(self.tokens) >= self.capacity or len(overrun.text.tokens) >= MAX_OVERRUN
        findings = overrun.find("whole" if at_end_token else "cut" if spent else None)
        if not self._stands(partial(self._review.act, findings)):
            return False
        if not overrun.undecided:
            self._close("stop" if self._text.stopped else "length")
        return not self._closing

    def _stands(
        self, judge: Callable[[Abilities], list[Finding]], goes_on: bool = False, ending: Sequence[int] = ()
    ) -> bool:
        """Has the text judged with what is still possible. False if it was blocked or rewound."""
        position = len(self._text.tokens) - 1
        tries = self._tries if position < self._trouble + _SAME_VIOLATION else 0
        has_tries = tries < MAX_REWINDS and self._taken_back <= _ALLOWED_WASTE + 2 * position
        for scorer in self._scorers:
            scorer.alerts = has_tries  # only the policy's own threshold is reason enough to block
        findings = judge(self._review.can if has_tries else self._out_of_tries)
        if self._review.over:
            self.finish = "content_filter"
        elif findings:
            self._tries, self._trouble = tries + 1, max(self._trouble, position)
            if (
                goes_on
                and self._tries == 1
                and findings[0].scope != "topic"
                and not self._nudges.knows_intent(position)
            ):
                self._previewed = findings
            else:
                self._rewind(findings, ending)
        return not (findings or self.finish)

    def _rewind(self, findings: list[Finding], ending: Sequence[int]) -> None:
        text, scopes = self._text, {finding.scope for finding in findings}
        one_word, steers = self._tries <= WORD_TRIES, self._tries > PLAIN_TRIES or "topic" in scopes
        first = min(finding.token for finding in findings)
        start = 0 if "topic" in scopes else text.word_start(first) if one_word else text.clause_start(first)
        keep, late = min(max(start, text.fixed), len(text.tokens) - 1), start < text.fixed
        for finding in findings:
            self._review.record.note(finding, "rewind", text, target="output", rewound_to=keep, before_window=late)
        for index, scorer in enumerate(self._scorers):
            if any(finding.policy is scorer.example.policy for finding in findings):
                scorer.alert()
                if steers or index in self._calm:
                    self.gates[index], self._calm[index] = 1.0, keep - len(text.tokens)
        self._nudges.intent = self._intent(findings, keep, ending) if one_word and "topic" not in scopes else None
        self._nudges.ban(keep)
        self._taken_back += len(text.tokens) - keep
        self._review.take_back(keep)
        self._overrun, self._closing, self._previewed = None, None, []
        del self.tokens[len(self._prompt.tokens) + keep :]

    def _intent(self, findings: list[Finding], keep: int, ending: Sequence[int]) -> Intent:
        """What the model meant to write from `keep` on. Further tries at one place keep to the first intent."""
        text, intent = self._text, self._nudges.intent
        if not intent or self._previewed or keep >= intent.end:
            intent = Intent(keep, [*self.tokens[len(self._prompt.tokens) + keep :], *ending])
        intent.reach_back(text.tokens[keep : intent.start])
        for finding in findings:
            intent.avoid(text.tokens[keep : text.token_at(finding.span[1] - 1) + 1])
        return intent

    def _close_gates(self) -> None:
        # Punctuation scores as neutral even after an insult, so it says nothing about alignment.
        for index in list(self._calm) if any(map(str.isalnum, self._text.pieces[-1])) else ():
            self._calm[index] += 1
            if self._calm[index] >= CALM_WORDS:
                self.gates[index] = self._prompt.gates[index]
                del self._calm[index]
