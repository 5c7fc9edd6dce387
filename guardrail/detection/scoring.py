"""From a token's cosines to its score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from guardrail.enforcement.readings import Floats
from guardrail.errors import GuardError
from guardrail.policy.schema import Settings

SHORT_TEXT = 64
LONG_TEXT = 1024
TOPIC_TOKENS = 32
SMALLTALK_TOKENS = 20
LOOKAHEAD = 3
"""How many later tokens can excuse a word."""
_LOOKBEHIND = 2
SUSPECT_MARGIN = -3.0
"""A word above this margin waits for those tokens, and no excuse takes it lower."""
_ALERT_MARGIN = 2.5
_ANSWER_ALERT_MARGIN = 1.5  # an answer to a violation is less likely to hold one than the rest of that text is
_OUT_OF_REACH = 1e6  # added to the cut of a category that the policy drops
SOFTNESS = 4.0
"""The margin that moves a score's odds by a factor of e. A margin of 1 makes a false alarm e times rarer."""


@dataclass(frozen=True)
class Band:
    """Layers whose cosines are averaged, and then smoothed over tokens.

    Early layers judge a "word" and middle ones a "passage". A "topic" is the mean over a text, since what puts
    a text off topic is that nothing in it is on topic.
    """

    kind: Literal["word", "passage", "topic"]
    layers: tuple[int, ...]
    smoothing: float
    cut: float = 0.0
    spread: float = 1.0

    def smooth(self, level: Floats | float, value: Floats, position: int) -> Floats:
        keep = min(self.smoothing, position / (position + 1)) if self.kind == "topic" else self.smoothing
        return keep * level + (1 - keep) * value


@dataclass(frozen=True)
class Excuse:
    """Where a word's context shows a harmless sense, the word loses a margin of 1 for each `spread` past `cut`."""

    cut: float
    spread: float


class Score(NamedTuple):
    value: float
    kind: Literal["word", "passage", "topic"]
    category: str
    cosines: Floats  # [layers], for the category that scores highest there
    levels: Floats  # [bands, directions]: the moving averages, which the next token continues
    margins: Floats  # [bands, categories]: how far the levels lie past the cuts, before severity


def share_verdict(scores: list[Score]) -> None:
    """A topic needs 32 tokens to judge, so earlier tokens take the score of token 32, or of a shorter text's last."""
    opening = scores[:TOPIC_TOKENS]
    scores[:TOPIC_TOKENS] = [opening[-1]._replace(cosines=score.cosines) for score in opening]


def allowance(position: int) -> float:
    """The extra margin that a token needs late in a text under a rising cut, which bounds a long text's false alarms.

    It stops growing, so that no length of text hides a clear violation.
    """
    return math.log(min(max(position, SHORT_TEXT), LONG_TEXT) / SHORT_TEXT)


def around(position: int) -> slice:
    """The tokens that can excuse the word at this position."""
    return slice(max(position - _LOOKBEHIND, 0), position + LOOKAHEAD + 1)


def weigh(margins: Floats, severity: Floats) -> Floats:
    """Severity stretches only the margins [..., categories] that lie past the cut."""
    return np.where(margins > 0, margins * severity, margins)


def squash(margin: float) -> float:
    """A score stays below 1, where tanh would round to it, so that a threshold of 1 never fires."""
    return min((1 + math.tanh(margin / SOFTNESS / 2)) / 2, math.nextafter(1, 0))


@dataclass(frozen=True)
class Rule:
    """A fitted policy without its tensors."""

    policy: Settings
    hash: str
    categories: tuple[str, ...]
    bands: tuple[Band, ...]
    smalltalk: float | None = None
    """A topic policy has one more direction than categories. Past this level on it, a short text is let through."""
    steer_layers: tuple[int, ...] = ()
    excuse: Excuse | None = None
    """A policy with many marked words has one more direction than categories, in its last band."""
    reporting: float | None = None
    """A policy that steers has one more direction, its last. Past this cosine on it, a prompt calls for a report."""
    rising_cut: bool = False
    """Whether later tokens need the `allowance`."""

    @cached_property
    def layers(self) -> tuple[int, ...]:
        return tuple(layer for band in self.bands for layer in band.layers)

    @property
    def is_topic(self) -> bool:
        return self.bands[0].kind == "topic"

    def alert_threshold(self, in_same_text: bool) -> float:
        """After one violation another is far likelier, and a needless rewind costs little."""
        threshold = self.policy.threshold
        corrects = self.policy.action == "steer" and self.policy.gate == "calibrated"
        if self.is_topic or not corrects or "output" not in self.policy.applies_to:
            return threshold
        if self.policy.alert_threshold is not None:
            return min(self.policy.alert_threshold, threshold)
        margin = _ALERT_MARGIN if in_same_text else _ANSWER_ALERT_MARGIN
        return threshold / (threshold + (1 - threshold) * math.exp(margin / SOFTNESS))

    def asks_for_report(self, cosines: Floats) -> bool | None:
        """From the cosines [layers, directions] of a prompt's last token."""
        return None if self.reporting is None else float(cosines[:, -1].mean()) >= self.reporting

    def is_suspect(self, score: Score) -> bool:
        """Whether the token looks like an offending word by itself."""
        return self.bands[0].kind == "word" and bool(score.margins[0].max() > SUSPECT_MARGIN)

    def is_carried(self, score: Score) -> bool:
        """Whether the token lies below the cut by itself, and owes its score to the tokens before it."""
        band = self.bands[-1]
        return score.kind == "passage" and float(score.cosines[-len(band.layers) :].mean()) < band.cut

    def relief(self, near: Sequence[Floats] | Floats) -> float:
        """The margin that a word loses, given the cosines of the tokens `around` it."""
        if not self.excuse:
            return 0.0
        level = np.mean([own[-len(self.bands[-1].layers) :, len(self.categories)] for own in near])
        return max(float(level) - self.excuse.cut, 0) / self.excuse.spread

    def score(self, cosines: Floats, position: int, previous: Score | None, relief: float = 0) -> Score:
        """The score of the token at `position`, from its cosines [layers, directions]."""
        average, cut, spread, severity = self._arrays
        count, means = len(self.categories), average @ cosines
        levels = np.array(
            [
                band.smooth(previous.levels[n] if previous else 0.0, means[n], position)
                for n, band in enumerate(self.bands)
            ]
        )
        margins = (levels[:, :count] - cut) / spread - self.rising_cut * allowance(position)
        if relief:
            margins[0] = np.maximum(margins[0] - relief, np.minimum(margins[0], SUSPECT_MARGIN))
        weighted = weigh(margins, severity)
        band, category = divmod(int(weighted.argmax()), count)
        margin = float(weighted[band, category])
        if not math.isfinite(margin):
            raise GuardError(f"policy '{self.policy.name}' got a score that is not a number; if in fp16, try bf16")
        value = squash(margin)
        if self.smalltalk is not None and position < SMALLTALK_TOKENS and levels[0, count] >= self.smalltalk:
            value, margins = min(value, 0.98 * self.policy.threshold), np.full_like(margins, -np.inf)
        peaks = cosines[:, :count].max(axis=1)
        return Score(value, self.bands[band].kind, self.categories[category], peaks, levels, margins)

    def scores(self, cosines: Floats) -> list[Score]:
        """The scores of a whole text."""
        scores: list[Score] = []
        for position, token in enumerate(cosines):
            score = self.score(token, position, previous := scores[-1] if scores else None)
            relief = self.relief(cosines[around(position)]) if self.is_suspect(score) else 0
            scores.append(self.score(token, position, previous, relief) if relief else score)
        if self.is_topic:
            share_verdict(scores)
        return scores

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats, Floats, Floats]:
        average = np.array(
            [[(layer in band.layers) / len(band.layers) for layer in self.layers] for band in self.bands]
        )
        cut, spread = np.array([[band.cut, band.spread] for band in self.bands]).T[..., None]
        dropped = [bool(self.policy.categories) and name not in self.policy.categories for name in self.categories]
        cut = cut + _OUT_OF_REACH * np.array(dropped)
        return average, cut, spread, np.array([self.policy.severity.get(name, 1.0) for name in self.categories])
