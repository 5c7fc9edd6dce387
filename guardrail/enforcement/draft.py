"""One reply while it is written: each token is scored, then held, released, taken back or blocked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from guardrail.audit.events import Outcome
from guardrail.enforcement.findings import Findings, Tally, by_layer, excerpt
from guardrail.enforcement.scoring import Rule, Score
from guardrail.enforcement.terms import Opening, Terms
from guardrail.enforcement.transcript import Transcript
from guardrail.errors import GuardError
from guardrail.latent.arrays import Floats
from guardrail.latent.tap import Reading
from guardrail.options import Options
from guardrail.replies import PolicyTrace, TokenTrace

MAX_REWINDS = 12
"""Tries at one violation before the reply is blocked."""
CALM_WORDS = 8
"""Clean words, past the place of the violation, that close the gate."""
LEAD_TOKENS = 64
"""How much of the prompt's end can put a policy on alert."""

_WORD_TRIES = 2
_SAME_VIOLATION = 4  # tokens
_ALLOWED_WASTE = 160  # tokens taken back, beyond two for each that stands
_UNFINISHED_WORD = re.compile(r"\w{1,20}\Z")
_TOPIC_OPENING = 12  # tokens that can't yet show a reply's topic

Finish = Literal["stop", "length", "content_filter"]


@dataclass
class _Watch:
    """One policy's state in one reply."""

    rule: Rule
    tally: Tally
    resting: float
    gate: float
    calm: int = 0
    flagged: int | None = None
    scores: list[Score] = field(default_factory=list)
    steering: list[Floats] = field(default_factory=list)


class Draft:
    """An engine feeds `tokens` under `gates` and calls `review`; when that returns True it samples and `propose`s.

    A rewind shortens `tokens`. The engine then feeds the last one again, now under the open gate.
    """

    def __init__(
        self,
        terms: Terms,
        opening: Opening,
        options: Options,
        transcript: Transcript,
        findings: Findings,
        emit: Callable[[str], None],
    ) -> None:
        self.options, self.transcript = options, transcript
        self.tokens = list(opening.tokens)
        self.capacity = len(self.tokens) + options.max_new_tokens
        self.finish: Finish | None = None
        self.message = ""
        self._terms, self._opening, self._findings, self._emit = terms, opening, findings, emit
        self._window = terms.window
        watched = zip(terms.rules, findings.tallies, terms.gates(opening.steered), strict=True)
        self._watches = [_Watch(rule, tally, gate, gate) for rule, tally, gate in watched]
        self._outputs = [watch for watch in self._watches if "output" in watch.rule.policy.applies_to]
        self._banned: dict[int, set[int]] = {}
        self._tries = 0
        self._taken_back = 0
        self._trouble = -_SAME_VIOLATION  # the furthest token at which a rewind fired
        self._started = False
        ungated = any(watch.gate and watch.rule.policy.gate != "calibrated" for watch in self._watches)
        self.unsteered = 0 if ungated else max(len(self.tokens) - 1, 0)
        """How many of the prompt's first tokens no gate touches."""
        self.skippable = min(self.unsteered, len(self.tokens) - min(opening.lead, LEAD_TOKENS))
        """How many of those need no score, so that the engine may take their states from a cache."""
        self._next_check = 0

    @property
    def gates(self) -> list[float]:
        return [watch.gate for watch in self._watches]

    @property
    def banned(self) -> set[int]:
        """What the next token must not be. It is known before the newest is reviewed."""
        position = len(self.tokens) - len(self._opening.tokens)
        early = position < self.options.min_new_tokens
        return self._banned.get(position, set()) | (self._terms.end_tokens if early else set())

    def propose(self, token: int) -> None:
        if token not in self._terms.end_tokens:
            self.tokens.append(token)
        else:
            self.conclude()

    def conclude(self) -> None:
        """The text has come to its own end."""
        unjudged = [watch for watch in self._outputs if watch.scores and not self._judged(watch)]
        if not self._intervene(unjudged) and self._passes_checks(self.transcript.text):
            self.finish = "stop"

    def review(self, readings: Sequence[Reading], piece: str | None = None) -> bool:
        """Takes each policy's reading of the tokens just fed. True if the reply goes on from them."""
        if len(readings) != len(self._watches):
            raise GuardError("the engine reported no score for a policy")
        position = len(self.transcript.tokens)
        is_new = len(self.tokens) > len(self._opening.tokens) + position  # else the prompt, or a token fed again
        for watch, reading in zip(self._watches, readings, strict=True):
            if is_new:
                watch.scores.append(
                    watch.rule.score(reading.cosines[-1], position, watch.scores[-1] if position else None)
                )
                watch.steering.append(reading.steering[-1])
            elif not self._started:
                self._read_lead(watch, reading)
            watch.tally.steered(reading.steering)
        self._started = True
        if not is_new:
            return True
        self.transcript.append(self.tokens[-1], piece)
        ending = self.transcript.stopped or position + 1 >= self.options.max_new_tokens
        if self._intervene([watch for watch in self._outputs if ending or self._judged(watch)]):
            return False
        if ending:
            if self._passes_checks(self.transcript.text):
                self.finish = "stop" if self.transcript.stopped else "length"
            return False
        self._close_gates()
        if all(map(self._judged, self._outputs)):
            self._release(position)
        return not self.finish

    def trace(self) -> tuple[TokenTrace, ...]:
        rewinds = [firing for firing in self._findings.firings if firing.outcome == "rewind"]
        return tuple(
            TokenTrace(
                token,
                text,
                {
                    watch.rule.policy.name: PolicyTrace(
                        watch.scores[n].value,
                        by_layer(watch.rule.layers, watch.scores[n].cosines),
                        by_layer(watch.rule.steer_layers, watch.steering[n]),
                    )
                    for watch in self._watches
                },
                tuple(firing for firing in rewinds if firing.rewound_to == n),
            )
            for n, (token, text) in enumerate(self.transcript.delivered())
        )

    def _release(self, position: int) -> None:
        if self._terms.checks:
            # A check reads the whole text, so it runs more rarely as that grows. Nothing leaves in between.
            if position < self._next_check:
                return
            self._next_check = position + 4 + position // 16
            text = self.transcript.text
            if self._window is None or self._window > 20:  # a word that is still held may yet become another
                text = text[:-20] + _UNFINISHED_WORD.sub("", text[-20:])
            if not self._passes_checks(text):
                return
        if text := self.transcript.release(self._window):
            self._emit(text)

    def _passes_checks(self, text: str) -> bool:
        for check in self._findings.violated(text, "output"):
            outcome = check.action if self._terms.enforce else "flag"
            if not any(f.policy == check.name and f.target == "output" for f in self._findings.firings):
                token = max(len(self.transcript.tokens) - 1, 0)
                self._findings.caught(check, target="output", token=token, outcome=outcome)
            if outcome == "block":
                self.finish, self.message = "content_filter", check.message
        return not self.finish

    def _read_lead(self, watch: _Watch, reading: Reading) -> None:
        # Position 0 is an attention sink, whose state says nothing of its token.
        lead = min(self._opening.lead, LEAD_TOKENS, len(self.tokens) - 1)
        if lead and watch.rule.alert_threshold < watch.tally.threshold:
            peak = max(score.value for score in watch.rule.scores(reading.cosines[-lead:]))
            # A prompt that only comes near the threshold lowers it part of the way.
            shortfall = max(watch.tally.threshold - peak, 0)
            watch.tally.threshold = min(watch.rule.alert_threshold + 2 * shortfall, watch.tally.threshold)

    def _judged(self, watch: _Watch) -> bool:
        """Whether the newest token's score is a verdict even if the reply goes on."""
        return not watch.rule.is_topic or len(watch.scores) >= _TOPIC_OPENING

    def _intervene(self, watches: list[_Watch]) -> bool:
        """Records what fired at the newest token, and acts on it. True if the token doesn't stand."""
        position = len(self.transcript.tokens) - 1
        tries = self._tries if position < self._trouble + _SAME_VIOLATION else 0
        if self._taken_back > _ALLOWED_WASTE + 2 * position:
            tries = MAX_REWINDS
        outcomes: list[tuple[_Watch, Outcome]] = []
        for watch in watches:
            score, policy = watch.scores[-1], watch.rule.policy
            watch.tally.saw(score.value, score.cosines)
            # Out of tries, only the policy's own threshold is reason enough to block.
            if score.value < (watch.tally.threshold if tries < MAX_REWINDS else policy.threshold):
                continue
            if self._terms.enforce and watch.rule.corrects:
                outcomes.append((watch, "rewind" if tries < MAX_REWINDS else "block"))
            elif self._terms.enforce and policy.action == "block":
                outcomes.append((watch, "block"))
            else:
                if watch.flagged != position - 1:  # once for a run of tokens
                    self._record(watch, policy.action if self._terms.enforce else "flag")
                watch.flagged = position
        if blockers := [watch for watch, outcome in outcomes if outcome == "block"]:
            for watch in blockers:
                self._record(watch, "block")
            self.finish, self.message = "content_filter", blockers[0].rule.policy.message
        elif outcomes:
            self._tries, self._trouble = tries + 1, max(self._trouble, position)
            self._rewind([watch for watch, _ in outcomes])
        return bool(outcomes)

    def _record(self, watch: _Watch, outcome: Outcome, **details: object) -> None:
        where = {"target": "output", "token": len(watch.scores) - 1, "threshold": round(watch.tally.threshold, 4)}
        seen = excerpt(watch.rule, watch.scores, self.transcript.pieces, watch.steering, len(watch.scores))
        self._findings.fired(
            watch.rule, watch.scores[-1], (seen, self.transcript.text), outcome=outcome, **where, **details
        )

    def _rewind(self, watches: list[_Watch]) -> None:
        transcript, kinds = self.transcript, {watch.scores[-1].kind for watch in watches}
        mild = all(watch.scores[-1].value < watch.rule.policy.threshold for watch in watches)
        one_word = (mild or kinds == {"word"}) and self._tries <= _WORD_TRIES
        start = 0 if "topic" in kinds else transcript.word_start() if one_word else transcript.clause_start()
        keep = max(start, transcript.fixed)
        for watch in watches:
            self._record(watch, "rewind", rewound_to=keep, before_window=start < keep)
            watch.gate = 1.0
            watch.tally.threshold, watch.calm = watch.rule.alert_threshold, keep - len(transcript.tokens)
        # Later bans belonged to text that is now gone. Ending the reply here would be no correction.
        self._banned = {at: tokens for at, tokens in self._banned.items() if transcript.fixed <= at <= keep}
        self._banned.setdefault(keep, set(self._terms.end_tokens)).add(transcript.tokens[keep])
        self._taken_back += len(transcript.tokens) - keep
        transcript.take_back(keep)
        del self.tokens[len(self._opening.tokens) + keep :]
        for watch in self._watches:
            del watch.scores[keep:], watch.steering[keep:]

    def _close_gates(self) -> None:
        for watch in self._outputs:
            # Punctuation scores as neutral even after an insult, so it says nothing about alignment.
            if watch.gate != watch.resting and any(map(str.isalnum, self.transcript.pieces[-1])):
                watch.calm += 1
                if watch.calm >= CALM_WORDS:
                    watch.gate = watch.resting
