"""Fits the direction that tells a harmless use of an offending word, as in "you are not stupid", from a real one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guardrail.detection.scoring import Excuse, around
from guardrail.fitting.corpus import FOLDS, Sample
from guardrail.fitting.directions import separate

_FEWEST_WORDS = 200
_PENALTY = 0.005
_UNEXCUSED = 0.97  # the share of the marked words that lose nothing of their score
_STEEPNESS = 4.0  # the margin that a word loses for each standard deviation past the cut


def fit_excuse(
    samples: Sequence[Sample], states: Sequence[Tensor], word_levels: Sequence[Tensor]
) -> tuple[Tensor, Excuse] | None:
    """Directions [layers, width, folds + 1] and their cut, or None if too few words are marked.

    `states` are each sample's standardised ones, and `word_levels` how offending each of its tokens looks by itself.
    The marked words are set against as many harmless tokens, those that look most like them.
    """
    marked = [(n, token) for n, sample in enumerate(samples) for token in sample.marked]
    if len(marked) < _FEWEST_WORDS:
        return None
    harmless = [
        (level, n, token)
        for n, sample in enumerate(samples)
        if sample.source != "avoid"
        for token, level in enumerate(word_levels[n].tolist())
    ]
    places = marked + [(n, token) for _, n, token in sorted(harmless)[-len(marked) :]]
    points = torch.stack([states[n][:, around(token)].mean(dim=1) for n, token in places], dim=1)
    excused, folds = torch.arange(len(places)) >= len(marked), torch.tensor([samples[n].fold for n, _ in places])
    weights = (folds[:, None] != torch.arange(FOLDS + 1)) / len(marked)
    directions = separate(points, excused[:, None].expand_as(weights), weights, _PENALTY)
    real = (points @ directions).mean(dim=0).gather(1, folds[:, None])[~excused]
    return directions, Excuse(float(real.quantile(_UNEXCUSED)), max(float(real.std()), 1e-4) / _STEEPNESS)
