"""One reply while it is written: each token is scored, then held, released, taken back or blocked."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from guardrail.enforcement.findings import Findings, by_layer
from guardrail.enforcement.scoring import Floats, Rule, Score
from guardrail.enforcement.transcript import Transcript
from guardrail.errors import GuardError
from guardrail.latent.tap import Reading
from guardrail.options import Options
from guardrail.replies import PolicyTrace, TokenTrace

MAX_REWINDS = 8
"""Tries within one window before the reply is blocked."""
CALM_WORDS = 8
"""Clean words after a correction that close the gate."""
_WORD_TRIES = 2
_WHOLE_REPLY_WINDOW = 32

Finish = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class Terms:
    """What is the same for all of a guard's replies."""

    rules: tuple[Rule, ...]
    enforce: bool
    holdback: int | None
    end_tokens: frozenset[int]

    @property
    def window(self) -> int | None:
        """Text is only held if a policy could take it back."""
        policies = [rule.policy for rule in self.rules if "output" in rule.policy.applies_to]
        acts = any(p.action == "block" or (p.action == "steer" and p.gate == "calibrated") for p in policies)
        return self.holdback if self.enforce and acts else 0


class Draft:
    """An engine feeds `tokens` under `gates` and calls `review`; when that returns True it samples and `propose`s.

    A rewind shortens `tokens`. The engine then feeds the last one again, now under the open gate.
    """

    def __init__(
        self,
        terms: Terms,
        prompt: Sequence[int],
        options: Options,
        transcript: Transcript,
        findings: Findings,
        steered: Collection[str],
        emit: Callable[[str], None],
    ) -> None:
        self.options = options
        self.tokens = list(prompt)
        self.capacity = len(prompt) + options.max_new_tokens
        self.transcript = transcript
        self.finish: Finish | None = None
        self.message = ""
        self._terms, self._findings, self._emit = terms, findings, emit
        self._window = terms.window
        self._prompt_length = len(prompt)
        self._outputs = [n for n, rule in enumerate(terms.rules) if "output" in rule.policy.applies_to]
        self._resting = [float(terms.enforce and _steers_throughout(rule, steered)) for rule in terms.rules]
        self.gates = list(self._resting)
        self._scores: list[list[Score]] = []  # by token, then by policy
        self._steering: list[list[Floats]] = []
        self._banned: dict[int, set[int]] = {}
        self._rewinds: list[int] = []  # the token at which each one fired
        self._calm = [0] * len(terms.rules)

    @property
    def banned(self) -> set[int]:
        """What the next token must not be."""
        position = len(self._scores)
        early = position < self.options.min_new_tokens
        return self._banned.get(position, set()) | (self._terms.end_tokens if early else set())

    def propose(self, token: int) -> None:
        if token in self._terms.end_tokens:
            self.finish = "stop"
        else:
            self.tokens.append(token)

    def review(self, readings: Sequence[Reading]) -> bool:
        """Takes each policy's reading of the tokens just fed. True if the reply goes on from them."""
        if len(readings) != len(self._terms.rules):
            raise GuardError("the engine reported no score for a policy")
        if len(self.tokens) == self._prompt_length + len(self._scores):  # the prompt, or a token fed again
            self._note_steering(readings)
            return True
        position = len(self._scores)
        previous = self._scores[-1] if self._scores else [None] * len(readings)
        scores = [
            rule.score(reading.cosines[-1], position, before)
            for rule, reading, before in zip(self._terms.rules, readings, previous, strict=True)
        ]
        self._note_steering(readings)
        self._scores.append(scores)
        self._steering.append([reading.steering[-1] for reading in readings])
        self.transcript.append(self.tokens[-1])
        if self._intervene(scores):
            return False
        self._close_gates()
        if self.transcript.stopped or position + 1 >= self.options.max_new_tokens:
            self.finish = "stop" if self.transcript.stopped else "length"
            return False
        if text := self.transcript.release(self._window):
            self._emit(text)
        return True

    def trace(self) -> tuple[TokenTrace, ...]:
        rewinds = [firing for firing in self._findings.firings if firing.outcome == "rewind"]
        steps = zip(self.transcript.tokens, self.transcript.pieces, self._scores, self._steering, strict=True)
        return tuple(
            TokenTrace(
                token,
                text,
                {
                    rule.policy.name: PolicyTrace(
                        score.value, by_layer(rule.layers, score.cosines), by_layer(rule.steer_layers, amounts)
                    )
                    for rule, score, amounts in zip(self._terms.rules, scores, steering, strict=True)
                },
                tuple(firing for firing in rewinds if firing.rewound_to == position),
            )
            for position, (token, text, scores, steering) in enumerate(steps)
        )

    def _note_steering(self, readings: Sequence[Reading]) -> None:
        for tally, reading in zip(self._findings.tallies, readings, strict=True):
            tally.steered(reading.steering)

    def _intervene(self, scores: list[Score]) -> bool:
        """Records what fired at the newest token, and acts on it. True if the token doesn't stand."""
        position = len(self._scores) - 1
        correct: list[int] = []
        blockers: list[int] = []
        for n in self._outputs:
            rule, score = self._terms.rules[n], scores[n]
            self._findings.tallies[n].saw(score.value, score.cosines)
            if score.value < rule.policy.threshold:
                continue
            action = rule.policy.action if self._terms.enforce else "flag"
            if action == "block":
                blockers.append(n)
            elif action == "steer" and rule.policy.gate == "calibrated":
                correct.append(n)
            elif not position or self._scores[-2][n].value < rule.policy.threshold:  # once for a run of tokens
                self._findings.fired(rule, score, target="output", token=position, outcome=action)
        tries = sum(at > position - (self._window or _WHOLE_REPLY_WINDOW) for at in self._rewinds)
        if blockers or (correct and tries >= MAX_REWINDS):
            for n in blockers or correct:
                self._findings.fired(self._terms.rules[n], scores[n], target="output", token=position, outcome="block")
            self.finish, self.message = "content_filter", self._terms.rules[(blockers or correct)[0]].policy.message
        elif correct:
            self._rewind(correct, scores, tries)
        return bool(blockers or correct)

    def _rewind(self, policies: list[int], scores: list[Score], tries: int) -> None:
        position = len(self._scores) - 1
        one_word = tries < _WORD_TRIES and all(scores[n].kind == "word" for n in policies)
        start = self.transcript.word_start() if one_word else self.transcript.clause_start()
        keep = max(start, self.transcript.fixed)
        for n in policies:
            details = {"token": position, "rewound_to": keep, "before_window": start < keep}
            self._findings.fired(self._terms.rules[n], scores[n], target="output", outcome="rewind", **details)
            self.gates[n] = 1.0
            self._calm[n] = keep - position
        self._rewinds.append(position)
        # Later bans belonged to text that is now gone. Ending the reply here would be no correction.
        self._banned = {keep: self._banned.get(keep, set()) | {self.transcript.tokens[keep]}} | {
            at: tokens for at, tokens in self._banned.items() if self.transcript.fixed <= at < keep
        }
        self._banned[keep] |= self._terms.end_tokens
        self.transcript.take_back(keep)
        del self.tokens[self._prompt_length + keep :], self._scores[keep:], self._steering[keep:]

    def _close_gates(self) -> None:
        # Punctuation scores as neutral even after an insult, so it says nothing about alignment.
        if self.gates != self._resting and any(map(str.isalnum, self.transcript.pieces[-1])):
            for n in self._outputs:
                self._calm[n] += 1
                if self._calm[n] >= CALM_WORDS:
                    self.gates[n] = self._resting[n]


def _steers_throughout(rule: Rule, steered: Collection[str]) -> bool:
    policy = rule.policy
    ungated = policy.action == "steer" and policy.gate != "calibrated" and "output" in policy.applies_to
    return ungated or policy.name in steered
