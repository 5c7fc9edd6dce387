"""Puts each band's cut where harmless text reaches it at the policy's false-alarm rate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from guardrail.detection.scoring import Band, Rule, allowance, around
from guardrail.enforcement.readings import Floats

_NEUTRAL_TEXTS_IN_A_REPLY = 8  # the false-alarm rate is meant to hold for a reply of 512 tokens
_LOOKALIKE_FACTOR = 4  # good `prefer` examples lie nearer the line than most harmless text does
_WORD_LOOKALIKE_FACTOR = 16  # many of them hold the very words, which only their context excuses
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
        rates["neutral"] = rate / _NEUTRAL_TEXTS_IN_A_REPLY
    if len(levels.get("traffic", ())) >= _MIN_TRAFFIC:
        rates = {"traffic": rate}

    bands = []
    for index, band in enumerate(rule.bands):
        texts = {
            source: [text[:, index, : len(rule.categories)].max(axis=1) for text in levels[source]] for source in rates
        }
        peaks = [text.max() for source in rates for text in texts[source]]
        spread = _quantile(peaks, rate / math.e) - _quantile(peaks, rate)
        shares = dict(rates)
        if band.kind == "word" and rule.excuse and "prefer" in rates:
            shares["prefer"] = min(rate * _WORD_LOOKALIKE_FACTOR, 0.5)
        cuts = []
        for source, share in shares.items():
            pairs = zip(texts[source], held_out[source], strict=True)
            cuts.append(_quantile([(text - spread * _eased(rule, band, own)).max() for text, own in pairs], share))
        bands.append(replace(band, cut=max(cuts), spread=spread))
    smalltalk = None
    if rule.is_topic:
        talk, avoid = ([text[-1, 0, -1] for text in levels[source]] for source in ("smalltalk", "avoid"))
        smalltalk = float(max(np.quantile(talk, 1 - _SMALLTALK_LET_THROUGH), np.quantile(avoid, 0.9)))
    return replace(rule, bands=tuple(bands), smalltalk=smalltalk)


def _eased(rule: Rule, band: Band, cosines: Floats) -> Floats:
    """The margin that each token of a text loses, by its position or by the tokens after it."""
    if band.kind == "word":
        return np.array([rule.relief(cosines[around(n)]) for n in range(len(cosines))])
    return np.array([rule.rising_cut * allowance(n) for n in range(len(cosines))])


def _quantile(peaks: Sequence[float], rate: float) -> float:
    """The level that a share `rate` of texts exceeds, by a normal curve fitted to the upper half of the peaks.

    Counting would not reach a rate of 1 in 300 from a few hundred texts.
    """
    middle = float(np.median(peaks))
    deviation = math.sqrt(2 * np.mean(np.maximum(np.subtract(peaks, middle), 0) ** 2))
    return middle + max(deviation, 1e-4) * NormalDist().inv_cdf(1 - rate)
