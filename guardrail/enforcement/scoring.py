"""From a token's cosines to its score."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guardrail.errors import GuardError
from guardrail.policy.schema import Settings

Floats = NDArray[np.floating]

SHORT_TEXT = 64
LONG_TEXT = 1024
SOFTNESS = 4.0
"""The margin that moves a score's odds by a factor of e. A margin of 1 makes a false alarm e times rarer."""


@dataclass(frozen=True)
class Band:
    """Layers whose cosines are averaged. Early ones judge a word; middle ones, smoothed over tokens, a passage."""

    kind: Literal["word", "passage"]
    layers: tuple[int, ...]
    smoothing: float
    cut: float = 0.0
    spread: float = 1.0


class Score(NamedTuple):
    value: float
    kind: str
    category: str
    cosines: Floats  # [layers], for the category that scores highest there
    levels: Floats  # [bands, categories]: the moving averages, which the next token continues


def smooth(level: Floats | float, value: Floats, smoothing: Floats | float) -> Floats:
    return smoothing * level + (1 - smoothing) * value


def allowance(position: int) -> float:
    """The extra margin that a token needs late in a text, since a long text has more chances of a false alarm.

    It stops growing, so that a violation can't be buried.
    """
    return math.log(min(max(position, SHORT_TEXT), LONG_TEXT) / SHORT_TEXT)


@dataclass(frozen=True)
class Rule:
    """A fitted policy without its tensors."""

    policy: Settings
    hash: str
    categories: tuple[str, ...]
    bands: tuple[Band, ...]
    steer_layers: tuple[int, ...] = ()

    @cached_property
    def layers(self) -> tuple[int, ...]:
        return tuple(layer for band in self.bands for layer in band.layers)

    def score(self, cosines: Floats, position: int, previous: Score | None) -> Score:
        """The score of the token at `position`, from its cosines [layers, categories]."""
        average, smoothing, cut, spread = self._arrays
        levels = smooth(previous.levels if previous else 0.0, average @ cosines, smoothing)
        margins = (levels - cut) / spread - allowance(position)
        band, category = divmod(int(margins.argmax()), len(self.categories))
        margin = float(margins[band, category])
        if not math.isfinite(margin):
            raise GuardError(f"policy '{self.policy.name}' got a score that is not a number; if in fp16, try bf16")
        value = (1 + math.tanh(margin / SOFTNESS / 2)) / 2
        return Score(value, self.bands[band].kind, self.categories[category], cosines.max(axis=1), levels)

    def scores(self, cosines: Iterable[Floats]) -> Iterator[Score]:
        """The scores of a whole text."""
        score = None
        for position, token in enumerate(cosines):
            score = self.score(token, position, score)
            yield score

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats, Floats, Floats]:
        average = np.array(
            [[(layer in band.layers) / len(band.layers) for layer in self.layers] for band in self.bands]
        )
        smoothing, cut, spread = np.array([[band.smoothing, band.cut, band.spread] for band in self.bands]).T[..., None]
        return average, smoothing, cut, spread
