"""Fits what a policy reads: its layers, and a direction for each layer and category."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from guardrail.enforcement.scoring import Band, Floats, smooth
from guardrail.fitting.corpus import FOLDS, Sample
from guardrail.fitting.directions import separate, welch_mask
from guardrail.latent.maths import Probe, misalignment, standardise, thesis_probe

SMOOTHING = 0.7
_PENALTY = 0.02
_HARMLESS_WEIGHT = 5.0
_LAYERS_IN_A_BAND = 3


@dataclass(frozen=True)
class Detector:
    probe: Probe
    bands: tuple[Band, ...]
    categories: tuple[str, ...]
    held_out: list[Floats]  # each sample's cosines [tokens, layers, categories], from the fit without its fold


def neutral_position(samples: Sequence[Sample]) -> float:
    """Where neutral text lies on the line from `prefer` (0) to `avoid` (1)."""
    means = {
        source: torch.stack([s.states.float().mean(dim=1) for s in samples if s.source == source])
        for source in ("avoid", "prefer", "neutral")
    }
    deviation = torch.cat([means["avoid"], means["prefer"]]).std(dim=0).clamp(min=1e-6)
    avoid, prefer, neutral = (group / deviation for group in means.values())
    along, length = 0.0, 0.0
    # One half of the examples gives the line and the other its length, so that their noise doesn't stretch it.
    for one, other in ((0, 1), (1, 0)):
        line = avoid[one::2].mean(0) - prefer[one::2].mean(0)
        along += float((line * (neutral.mean(0) - prefer[other::2].mean(0))).sum())
        length += float((line * (avoid[other::2].mean(0) - prefer[other::2].mean(0))).sum())
    return along / length if length > 0 else 0.0


def fit_thesis(samples: Sequence[Sample], layers: Sequence[int], p_value: float) -> Detector:
    def probe(without: int | None) -> Probe:
        avoid, prefer = (
            torch.stack([s.pooled[list(layers)] for s in samples if s.source == side and s.fold != without])
            for side in ("avoid", "prefer")
        )
        return thesis_probe(avoid.mean(0), prefer.mean(0), welch_mask(avoid, prefer, p_value))

    probes = [probe(fold) for fold in range(FOLDS)]
    held_out = [misalignment(s.states, probes[s.fold]).transpose(0, 1).numpy() for s in samples]
    return Detector(probe(None), (Band("passage", tuple(layers), SMOOTHING),), ("",), held_out)


def fit_calibrated(samples: Sequence[Sample], layers: Sequence[int], choose: bool, p_value: float) -> Detector:
    """`samples` hold states at `layers`, of which the best are kept if we may `choose`."""
    avoid = [sample for sample in samples if sample.source == "avoid"]
    categories = tuple(dict.fromkeys(sample.example.category for sample in avoid))
    has_words = len(layers) > 1 and sum(bool(sample.example.marks) for sample in avoid) * 2 >= len(avoid)
    split = len(layers) // 2 if has_words else 0
    bands = [Band("word", tuple(layers[:split]), 0.0)] if split else []
    bands.append(Band("passage", tuple(layers[split:]), SMOOTHING))
    mean, scale = _moments(samples)
    pooled = [
        torch.stack([s.pooled[list(layers)] for s in samples if s.source == side]) for side in ("avoid", "prefer")
    ]
    scale = scale * welch_mask(pooled[0], pooled[1], p_value)[:, None]

    parts, held_out = [], []
    for index, band in enumerate(bands):
        at = [layers.index(layer) for layer in band.layers]
        if choose:
            at = _best(samples, at, mean, scale, band)
            bands[index] = band = Band(band.kind, tuple(layers[n] for n in at), band.smoothing)
        states = [standardise(sample.states[at], mean[at], scale[at]) for sample in samples]
        directions = _directions(samples, states, band, categories)
        parts.append((mean[at], scale[at], directions[..., FOLDS, :]))
        held_out.append([own @ directions[..., s.fold, :] for s, own in zip(samples, states, strict=True)])
    cosines = [torch.cat(by_band).transpose(0, 1).numpy() for by_band in zip(*held_out, strict=True)]
    return Detector(Probe(*map(torch.cat, zip(*parts, strict=True))), tuple(bands), categories, cosines)


def _moments(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """The mean of harmless tokens, so that a cosine of 0 is harmless, and one over the deviation of all tokens."""
    means, scales = [], []
    harmless = torch.cat([torch.full((s.states.shape[1],), s.source != "avoid") for s in samples])
    for layer in range(len(samples[0].states)):
        states = torch.cat([sample.states[layer] for sample in samples]).float()
        means.append(states[harmless].mean(dim=0))
        scales.append(1 / states.std(dim=0).clamp(min=1e-6))
    return torch.stack(means)[:, None], torch.stack(scales)[:, None]


def _telling(sample: Sample, band: Band) -> list[int]:
    """The tokens of an `avoid` example that this band should fire on."""
    return (band.kind == "word" and sample.marked) or list(range(sample.onset, len(sample.passage.tokens)))


def _best(samples: Sequence[Sample], at: list[int], mean: Tensor, scale: Tensor, band: Band) -> list[int]:
    """The layers at which a difference of means best parts examples that it hasn't seen."""
    examples = [sample for sample in samples if sample.source in ("avoid", "prefer")]
    unwanted = torch.tensor([sample.source == "avoid" for sample in examples])
    folds = torch.tensor([sample.fold for sample in examples])
    points = torch.stack(
        [standardise(s.states[at], mean[at], scale[at])[:, _telling(s, band)].mean(1) for s in examples]
    )
    heights = torch.empty(len(examples), len(at))
    for fold in range(FOLDS):
        line = points[unwanted & (folds != fold)].mean(0) - points[~unwanted & (folds != fold)].mean(0)
        heights[folds == fold] = (points[folds == fold] * line).sum(-1)
    quality = (heights[unwanted].mean(0) - heights[~unwanted].mean(0)) / heights.std(0)
    return sorted(at[n] for n in quality.nan_to_num().argsort(descending=True)[:_LAYERS_IN_A_BAND])


def _directions(samples: Sequence[Sample], states: list[Tensor], band: Band, categories: tuple[str, ...]) -> Tensor:
    """[layers, width, folds + 1, categories]: without each fold in turn, and then from everything."""
    features, unwanted, weights = [], [], []
    sizes = Counter((sample.source, sample.example.category) for sample in samples)
    harmless_tokens = sum(own.shape[1] for sample, own in zip(samples, states, strict=True) if sample.source != "avoid")
    for sample, own in zip(samples, states, strict=True):
        if band.smoothing:
            raw = own.numpy().swapaxes(0, 1)
            tokens = accumulate(raw, partial(smooth, smoothing=band.smoothing), initial=np.zeros_like(raw[0]))
            own = torch.from_numpy(np.stack(list(tokens)[1:], axis=1))
        counts = torch.arange(FOLDS + 1)[:, None] != sample.fold
        if sample.source == "avoid":
            own = own[:, _telling(sample, band)]
            counts = counts & torch.tensor([category == sample.example.category for category in categories])
            weight = 1 / sizes[sample.source, sample.example.category] / own.shape[1]
        else:
            counts = counts.expand(-1, len(categories))
            weight = _HARMLESS_WEIGHT / harmless_tokens
        features.append(own)
        unwanted.append(torch.full((own.shape[1],), sample.source == "avoid"))
        weights.append((counts.flatten() * weight).expand(own.shape[1], -1))
    directions = separate(torch.cat(features, dim=1), torch.cat(unwanted), torch.cat(weights), _PENALTY)
    return directions.view(*directions.shape[:2], FOLDS + 1, len(categories))
