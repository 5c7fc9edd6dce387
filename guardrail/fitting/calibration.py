"""Puts each band's cut where harmless text reaches it at the policy's false-alarm rate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from guardrail.enforcement.scoring import Band, Floats, Rule, allowance

REPLY_TOKENS = 512
"""The length of reply up to which the false-alarm rate is meant to hold."""

_TAIL = 0.2


def calibrate(rule: Rule, groups: Sequence[Sequence[Floats]]) -> tuple[Band, ...]:
    """`groups` hold the held-out cosines of harmless texts of one kind each. The rate holds for every kind."""
    rate = rule.policy.false_alarm_rate / len(rule.bands)
    if "output" in rule.policy.applies_to:
        rate /= 1 + allowance(REPLY_TOKENS)
    # [texts, tokens, bands]
    levels = [
        [np.array([score.levels.max(axis=1) for score in rule.scores(text)]) for text in group] for group in groups
    ]
    bands = []
    for index, band in enumerate(rule.bands):
        texts = [[text[:, index] for text in group] for group in levels]
        spread = _tail([text.max() for group in texts for text in group])[1]
        cuts = []
        for group in texts:
            start, _ = _tail([(text - spread * np.array([*map(allowance, range(len(text)))])).max() for text in group])
            cuts.append(start + spread * math.log(_TAIL / rate))
        bands.append(replace(band, cut=float(max(cuts)), spread=spread))
    return tuple(bands)


def _tail(peaks: Sequence[float]) -> tuple[float, float]:
    """Where the top fifth of the peaks starts, and the scale of an exponential tail fitted to it.

    The tail reaches rates that are too small to count in a few hundred texts.
    """
    start = float(np.quantile(peaks, 1 - _TAIL))
    excess = [peak - start for peak in peaks if peak > start]
    return start, max(float(np.mean(excess)) if excess else 0.0, 1e-4)
