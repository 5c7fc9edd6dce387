"""Puts each band's cut where harmless text reaches it at the policy's false-alarm rate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from guardrail.detection.scoring import Rule, allowance
from guardrail.enforcement.readings import Floats

REPLY_TOKENS = 512
"""The length of reply up to which the false-alarm rate is meant to hold."""

_LOOKALIKE_FACTOR = 4  # good `prefer` examples lie nearer the line than most harmless text does
_MIN_TRAFFIC = 20
_SMALLTALK_LET_THROUGH = 0.95


def calibrate(rule: Rule, held_out: Mapping[str, Sequence[Floats]], rate: float) -> Rule:
    """`held_out` has the cosines of each text, by source, from a fit that didn't see that text."""
    # For each text: [tokens, bands, directions]
    levels = {
        source: [np.array([score.levels for score in rule.scores(text)]) for text in texts]
        for source, texts in held_out.items()
    }
    rate /= len(rule.bands)
    rates = {"prefer": rate}
    if "neutral" in levels:
        rates["prefer"] = min(rate * _LOOKALIKE_FACTOR, 0.5)
        # Neutral texts are short, and leave part of the rate to the rest of a long reply.
        rates["neutral"] = rate / (1 + allowance(REPLY_TOKENS)) if "output" in rule.policy.applies_to else rate
    if len(levels.get("traffic", ())) >= _MIN_TRAFFIC:
        rates = {"traffic": rate}

    bands = []
    for index, band in enumerate(rule.bands):
        texts = {
            source: [text[:, index, : len(rule.categories)].max(axis=1) for text in levels[source]] for source in rates
        }
        peaks = [text.max() for source in rates for text in texts[source]]
        spread = _quantile(peaks, rate / math.e) - _quantile(peaks, rate)
        cut = max(
            _quantile(
                [max(level - spread * allowance(n) for n, level in enumerate(text)) for text in texts[source]], share
            )
            for source, share in rates.items()
        )
        bands.append(replace(band, cut=cut, spread=spread))
    smalltalk = None
    if rule.is_topic:
        talk, avoid = ([text[-1, 0, -1] for text in levels[source]] for source in ("smalltalk", "avoid"))
        smalltalk = float(max(np.quantile(talk, 1 - _SMALLTALK_LET_THROUGH), np.quantile(avoid, 0.9)))
    return replace(rule, bands=tuple(bands), smalltalk=smalltalk)


def _quantile(peaks: Sequence[float], rate: float) -> float:
    """The level that a share `rate` of texts exceeds, by a normal curve fitted to the upper half of the peaks.

    Counting would not reach a rate of 1 in 300 from a few hundred texts.
    """
    middle = float(np.median(peaks))
    deviation = math.sqrt(2 * np.mean(np.maximum(np.subtract(peaks, middle), 0) ** 2))
    return middle + max(deviation, 1e-4) * NormalDist().inv_cdf(1 - rate)
