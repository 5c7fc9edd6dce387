"""Scores whole texts, token by token, and finds where each policy peaks."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from guardrail.audit.events import Excerpt
from guardrail.enforcement.findings import by_layer, excerpt
from guardrail.enforcement.scoring import Rule, Score
from guardrail.engines.engine import Engine
from guardrail.latent.arrays import Floats
from guardrail.replies import PolicyTrace, TokenTrace

_REMEMBERED_TURNS = 10_000


@dataclass(frozen=True)
class Peak:
    """Where one policy scored highest in one text."""

    score: Score
    token: int
    cosines: Floats  # [layers]: each layer's own peak
    excerpt: Excerpt | None  # if the policy fires


class Scorer:
    def __init__(self, engine: Engine, rules: Sequence[Rule]) -> None:
        self._engine, self._rules = engine, rules
        # A chat sends its whole history with each turn.
        self._turns: OrderedDict[bytes, list[Peak]] = OrderedDict()
        self._lock = threading.Lock()

    def score(self, texts: Sequence[tuple[str, str]]) -> list[tuple[list[tuple[int, str]], list[list[Score]]]]:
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

    def remembered(self, texts: list[tuple[str, str]]) -> list[list[Peak]]:
        """For each (text, frame): each policy's peak, from memory if the text was read before."""
        keys = [hashlib.sha256(repr(text).encode()).digest() for text in texts]
        with self._lock:
            known = {key: self._turns[key] for key in keys if key in self._turns}
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
        for key, scored in zip(new, self.score(list(new.values())), strict=True):
            known[key] = self.peaks(*scored)
        with self._lock:
            for key, peaks in known.items():
                self._turns[key] = peaks
                self._turns.move_to_end(key)
            while len(self._turns) > _REMEMBERED_TURNS:
                self._turns.popitem(last=False)
        return [known[key] for key in keys]

    def peaks(self, tokens: list[tuple[int, str]], scores: list[list[Score]]) -> list[Peak]:
        peaks = []
        for rule, own in zip(self._rules, scores, strict=False):
            # The last of equal scores, so that a topic's excerpt shows the text that shares its verdict.
            token = max(range(len(own)), key=lambda n: (own[n].value, n * rule.is_topic))
            fires = own[token].value >= rule.policy.threshold
            seen = excerpt(rule, own, [piece for _, piece in tokens], (), token + 1) if fires else None
            peaks.append(Peak(own[token], token, np.max([score.cosines for score in own], axis=0), seen))
        return peaks

    def trace(self, tokens: list[tuple[int, str]], scores: list[list[Score]]) -> tuple[TokenTrace, ...]:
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
