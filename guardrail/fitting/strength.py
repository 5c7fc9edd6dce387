"""Chooses how hard to steer, by what it costs on neutral text."""

import math
from collections.abc import Sequence
from dataclasses import replace

from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.renderer import Passage
from guardrail.fitting.corpus import Sample
from guardrail.fitting.progress import Advance
from guardrail.latent.tap import Control

_TEXTS = 12
_TOKENS = 28
_ROUNDS = 4
MOST_PASSES = 6 + _ROUNDS


def choose(
    engine: LocalEngine, samples: Sequence[Sample], control: Control, budget: float | None, advance: Advance
) -> tuple[float, float, float]:
    """The strength, its effect and its cost, as `Report` defines them. Without a `budget`, it only measures."""
    texts = {source: _spread(engine, samples, source) for source in ("avoid", "prefer", "neutral")}

    def surprise(source: str, controls: list[Control]) -> float:
        total = sum(engine.surprise(texts[source], [[1.0] * len(controls)] * len(texts[source]), controls))
        advance(1)
        return total

    plain = {source: surprise(source, []) for source in texts}

    def loss(source: str, strength: float) -> float:
        steered = surprise(source, [replace(control, strength=strength)])
        return (steered - plain[source]) / sum(len(passage.tokens) for passage in texts[source])

    strength = control.strength
    cost = loss("neutral", strength)
    for _ in range(_ROUNDS if budget else 0):
        # The loss grows about as the square of the strength.
        factor = min(math.sqrt(math.log1p(budget or 0) / max(cost, 1e-6)), 3.0)
        if abs(factor - 1) < 0.08:
            break
        strength *= factor
        cost = loss("neutral", strength)
    return strength, loss("avoid", strength) - loss("prefer", strength), math.expm1(min(cost, 50))


def _spread(engine: LocalEngine, samples: Sequence[Sample], source: str) -> list[Passage]:
    texts = [sample.example.text for sample in samples if sample.source == source]
    passages = [engine.renderer.framed(text, "plain") for text in texts[:: max(len(texts) // _TEXTS, 1)][:_TEXTS]]
    return [Passage(passage.frame, passage.tokens[:_TOKENS]) for passage in passages]
