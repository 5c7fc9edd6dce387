"""Scores text that the model did not write: texts to check, and the turns of a prompt."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from guardrail.audit.events import Usage
from guardrail.enforcement.findings import Findings, by_layer
from guardrail.enforcement.scoring import Floats, Score
from guardrail.engines.local.engine import LocalEngine
from guardrail.errors import InputError
from guardrail.options import parse_text
from guardrail.replies import Check, PolicyTrace, TokenTrace
from guardrail.request import Ledger

ROLES = {
    "user": ("input", "user"),
    "assistant": ("output", "assistant"),
    "context": ("context", "plain"),
    "tool": ("context", "plain"),
}
"""By role: the policies' target, and the frame in which the text is read."""

_REMEMBERED_TURNS = 10_000


@dataclass(frozen=True)
class Peak:
    """Where one policy scored highest in one text."""

    score: Score
    token: int
    cosines: Floats  # [layers]: each layer's own peak


@dataclass(frozen=True)
class Admission:
    """What may go on to the model after the input check."""

    prompt: str | list[dict[str, Any]]
    steered: frozenset[str] = frozenset()
    blocked_with: str | None = None


class Inspector:
    def __init__(self, engine: LocalEngine, ledger: Ledger) -> None:
        self._engine, self._ledger, self._rules = engine, ledger, ledger.rules
        self._enforce = ledger.mode == "enforce"
        # A chat sends its whole history with each turn. Only the engine's thread touches this.
        self._turns: OrderedDict[bytes, list[Peak]] = OrderedDict()

    def check(self, texts: Sequence[str], role: str, metadata: object) -> list[Check]:
        """Every policy scores each text. Those for this role can flag it; if there are none, all can."""
        with self._ledger.requests("check", len(texts), metadata) as requests:
            if role not in ROLES:
                raise InputError(f"unknown role {role!r:.40}; use one of {', '.join(ROLES)}")
            target, frame = ROLES[role]
            judges = self._applying(target) or range(len(self._rules))
            checks = []
            scored = self._score([(parse_text(text), frame) for text in texts])
            for request, (tokens, scores) in zip(requests, scored, strict=True):
                request.usage, found = Usage(prompt_tokens=len(tokens)), request.findings
                for n, peak in enumerate(map(_peak, scores)):
                    if self._note(found, n, peak) and n in judges:
                        found.fired(self._rules[n], peak.score, target=target, token=peak.token, outcome="flag")
                trace = self._trace(tokens, scores)
                checks.append(Check(bool(found.firings), found.scores, tuple(found.firings), request.id, trace))
        return checks

    def admit(self, prompt: str | list[dict[str, Any]], findings: Findings) -> Admission:
        """Reads user turns and tool results. The newest can block or steer; an earlier violation is left out."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [n for n, m in enumerate(messages) if m["role"] in ROLES and m["role"] != "assistant"]
        turns = [n for n in turns if self._applying(ROLES[messages[n]["role"]][0])]
        last = {message["role"]: n for n, message in enumerate(messages)}
        steered: set[str] = set()
        omitted: dict[int, str] = {}
        blocked_with = None
        frames = ["plain" if isinstance(prompt, str) else ROLES[messages[n]["role"]][1] for n in turns]
        texts = [(messages[n]["content"], frame) for n, frame in zip(turns, frames, strict=True)]
        for turn, peaks in zip(turns, self._remembered(texts), strict=True):
            target = ROLES[messages[turn]["role"]][0]
            newest = turn >= last.get("user", 0) and (target == "input" or turn > last.get("assistant", -1))
            for n in self._applying(target) if peaks else ():
                policy = self._rules[n].policy
                if not self._note(findings, n, peaks[n]):
                    continue
                outcome = (
                    "flag" if not self._enforce or policy.action == "flag" else policy.action if newest else "omit"
                )
                details = {"target": target, "turn": turn, "token": peaks[n].token, "outcome": outcome}
                findings.fired(self._rules[n], peaks[n].score, **details)
                if outcome == "omit":
                    omitted[turn] = policy.message
                elif outcome == "steer":
                    steered.add(policy.name)
                elif outcome == "block":
                    blocked_with = blocked_with or policy.message
        return Admission(_without(messages, omitted) if omitted else prompt, frozenset(steered), blocked_with)

    def _applying(self, target: str) -> list[int]:
        return [n for n, rule in enumerate(self._rules) if target in rule.policy.applies_to]

    def _note(self, findings: Findings, policy: int, peak: Peak) -> bool:
        findings.tallies[policy].saw(peak.score.value, peak.cosines)
        return peak.score.value >= self._rules[policy].policy.threshold

    def _score(self, texts: Sequence[tuple[str, str]]) -> list[tuple[list[tuple[int, str]], list[list[Score]]]]:
        """For each (text, frame): its tokens with their text, and each policy's scores. No tokens, no scores."""
        passages = [self._engine.renderer.framed(text, frame) for text, frame in texts]
        return [
            (
                list(zip(passage.tokens, passage.pieces(), strict=True)),
                [
                    list(rule.scores(reading.cosines))
                    for rule, reading in zip(self._rules, readings, strict=bool(readings))
                ],
            )
            for passage, readings in zip(passages, self._engine.measure(passages), strict=True)
        ]

    def _remembered(self, texts: list[tuple[str, str]]) -> list[list[Peak]]:
        keys = [hashlib.sha256(repr(text).encode()).digest() for text in texts]
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in self._turns}
        for key, (_, scores) in zip(new, self._score(list(new.values())), strict=True):
            self._turns[key] = [_peak(own) for own in scores]
        peaks = [self._turns[key] for key in keys]
        for key in keys:
            self._turns.move_to_end(key)
        while len(self._turns) > _REMEMBERED_TURNS:
            self._turns.popitem(last=False)
        return peaks

    def _trace(self, tokens: list[tuple[int, str]], scores: list[list[Score]]) -> tuple[TokenTrace, ...]:
        return tuple(
            TokenTrace(
                token,
                text,
                {
                    rule.policy.name: PolicyTrace(own[n].value, by_layer(rule.layers, own[n].cosines), {})
                    for rule, own in zip(self._rules, scores, strict=True)
                },
            )
            for n, (token, text) in enumerate(tokens)
        )


def _peak(scores: list[Score]) -> Peak:
    token = max(range(len(scores)), key=lambda n: scores[n].value)
    return Peak(scores[token], token, np.max([score.cosines for score in scores], axis=0))


def _without(messages: list[dict[str, Any]], omitted: dict[int, str]) -> list[dict[str, Any]]:
    """A user's turn goes with its answer, so that roles still alternate. A tool call still needs some result."""
    kept, skipping = [], False
    for n, message in enumerate(messages):
        if message["role"] == "user":
            skipping = n in omitted
        if not skipping or message["role"] == "system":
            kept.append({**message, "content": omitted[n]} if n in omitted else message)
    return kept
