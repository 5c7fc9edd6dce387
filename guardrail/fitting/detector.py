"""Fits what a policy reads: its layers, and a direction for each layer and category."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from guardrail.detection.scoring import TOPIC_TOKENS, Band, Excuse
from guardrail.enforcement.readings import Floats
from guardrail.fitting.corpus import FOLDS, Sample
from guardrail.fitting.directions import separate, welch_mask
from guardrail.fitting.excuses import fit_excuse
from guardrail.latent.maths import Probe, misalignment, standardise, thesis_probe

SMOOTHING = 0.7
_PENALTY = 0.02
_HARMLESS_WEIGHT = 5.0
_LAYERS_IN_A_BAND = 3
_TOPIC_BREADTH = 1.15
_TOPIC_POSITION = 0.6


@dataclass(frozen=True)
class Detector:
    probe: Probe
    bands: tuple[Band, ...]
    categories: tuple[str, ...]
    held_out: list[Floats]  # each sample's cosines [tokens, layers, categories], from the fit without its fold
    excuse: Excuse | None = None


def restricts_topic(samples: Sequence[Sample]) -> bool:
    """Whether `prefer` is the narrower side, and neutral text lies nearer to `avoid`."""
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
    narrower = avoid.var(0).mean() > _TOPIC_BREADTH * prefer.var(0).mean()
    return bool(narrower) and along > _TOPIC_POSITION * length > 0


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


def fit_calibrated(
    samples: Sequence[Sample], layers: Sequence[int], topic: bool, choose: bool, p_value: float
) -> Detector:
    """`samples` hold states at `layers`, of which the best are kept if we may `choose`."""
    avoid = [sample for sample in samples if sample.source == "avoid"]
    categories = tuple(dict.fromkeys(sample.example.category for sample in avoid))
    has_words = len(layers) > 1 and sum(bool(sample.example.marks) for sample in avoid) * 2 >= len(avoid)
    split = len(layers) // 2 if has_words and not topic else 0
    bands = [Band("word", tuple(layers[:split]), 0.0)] if split else []
    bands.append(
        Band("topic", tuple(layers), 1 - 1 / TOPIC_TOKENS)
        if topic
        else Band("passage", tuple(layers[split:]), SMOOTHING)
    )
    mean, scale = _moments([sample for sample in samples if sample.source == "neutral"])
    pooled = [
        torch.stack([s.pooled[list(layers)] for s in samples if s.source == side]) for side in ("avoid", "prefer")
    ]
    scale = scale * welch_mask(pooled[0], pooled[1], p_value)[:, None]

    parts: list[tuple[Tensor, Tensor, Tensor]] = []
    held_out: list[list[Tensor]] = []
    excuse = None
    for index, band in enumerate(bands):
        at = [layers.index(layer) for layer in band.layers]
        if choose:
            at = _best(samples, at, mean, scale, band)
            bands[index] = band = Band(band.kind, tuple(layers[n] for n in at), band.smoothing)
        states = [standardise(sample.states[at], mean[at], scale[at]) for sample in samples]
        directions = _directions(samples, states, band, categories)
        if index and (found := fit_excuse(samples, states, [own.mean(0).amax(-1) for own in held_out[0]])):
            # The word band has no use for this direction, and gets zeros in its place.
            directions, excuse = torch.cat([directions, found[0][..., None]], dim=-1), found[1]
            parts[0], held_out[0] = (*parts[0][:2], pad(parts[0][2], (0, 1))), [pad(own, (0, 1)) for own in held_out[0]]
        parts.append((mean[at], scale[at], directions[..., FOLDS, :]))
        held_out.append([own @ directions[..., s.fold, :] for s, own in zip(samples, states, strict=True)])
    cosines = [torch.cat(by_band).transpose(0, 1).numpy() for by_band in zip(*held_out, strict=True)]
    return Detector(Probe(*map(torch.cat, zip(*parts, strict=True))), tuple(bands), categories, cosines, excuse)


def _moments(neutral: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """The mean of neutral tokens and one over their deviation, each [layers, 1, width]."""
    deviation, mean = torch.std_mean(torch.cat([sample.states for sample in neutral], dim=1).float(), 1, keepdim=True)
    return mean, 1 / deviation.clamp(min=1e-6)


def _telling(sample: Sample, band: Band) -> list[int]:
    """The tokens at which this band should give the right verdict on a text."""
    length = len(sample.passage.tokens)
    if band.kind == "topic":
        return list(range(min(length, TOPIC_TOKENS) - 1, length))
    if sample.source != "avoid":
        return list(range(length))
    return (band.kind == "word" and sample.marked) or list(range(sample.onset, length))


def _features(sample: Sample, states: Tensor, band: Band) -> Tensor:
    """The smoothed states at the telling tokens. Smoothing is linear, so it can come before the cosine."""
    if band.smoothing:
        levels = [np.zeros_like(states[:, 0].numpy())]
        for position, state in enumerate(states.numpy().swapaxes(0, 1)):
            levels.append(band.smooth(levels[-1], state, position))
        states = torch.from_numpy(np.stack(levels[1:], axis=1))
    return states[:, _telling(sample, band)]


def _best(samples: Sequence[Sample], at: list[int], mean: Tensor, scale: Tensor, band: Band) -> list[int]:
    """The layers at which a difference of means best parts examples that it hasn't seen."""
    examples = [sample for sample in samples if sample.is_example]
    unwanted = torch.tensor([sample.source == "avoid" for sample in examples])
    folds = torch.tensor([sample.fold for sample in examples])
    points = torch.stack([_features(s, standardise(s.states[at], mean[at], scale[at]), band).mean(1) for s in examples])
    heights = torch.empty(len(examples), len(at))
    for fold in range(FOLDS):
        avoid, prefer = points[unwanted & (folds != fold)].mean(0), points[~unwanted & (folds != fold)].mean(0)
        heights[folds == fold] = ((points[folds == fold] - (avoid + prefer) / 2) * (avoid - prefer)).sum(-1)
    quality = (heights[unwanted].mean(0) - heights[~unwanted].mean(0)) / heights.std(0)
    return sorted(at[n] for n in quality.nan_to_num().argsort(descending=True)[:_LAYERS_IN_A_BAND])


def _sides(sample: Sample, band: Band, categories: tuple[str, ...]) -> list[int]:
    """For each direction: 1 if it should point to this sample, -1 if away from it, and 0 if it needn't care."""
    own = [int(category == sample.example.category) for category in categories]
    if band.kind != "topic":
        return own if sample.source == "avoid" else [-1] * len(own)
    # Small talk lies outside every topic. Training on it would blur the topic, so it gets a direction of its own.
    if sample.source == "avoid":
        return [*own, -1]
    if sample.source in ("prefer", "traffic"):
        return [-1] * len(own) + [0]
    return [0] * len(own) + [1 if sample.source == "smalltalk" else -1]


def _directions(samples: Sequence[Sample], states: list[Tensor], band: Band, categories: tuple[str, ...]) -> Tensor:
    """[layers, width, folds + 1, directions]: without each fold in turn, and then from everything."""
    features = [_features(sample, own, band) for sample, own in zip(samples, states, strict=True)]
    counts = torch.tensor([own.shape[1] for own in features])
    sides = torch.tensor([_sides(sample, band, categories) for sample in samples]).repeat_interleave(counts, dim=0)
    folds = torch.tensor([sample.fold for sample in samples]).repeat_interleave(counts)
    # Each unwanted text counts once, but any harmless token can raise a false alarm.
    share = (1 / counts).repeat_interleave(counts)[:, None]
    towards, away = (sides > 0) * share, (sides < 0) * (share if band.kind == "topic" else 1)
    weights = towards / towards.sum(0).clamp(min=1) + away / away.sum(0) * (
        1 if band.kind == "topic" else _HARMLESS_WEIGHT
    )
    by_fold = weights[:, None] * (folds[:, None] != torch.arange(FOLDS + 1))[..., None]
    targets = (sides > 0)[:, None].expand_as(by_fold)
    directions = separate(torch.cat(features, dim=1), targets.flatten(1), by_fold.flatten(1), _PENALTY)
    return directions.view(*directions.shape[:2], FOLDS + 1, -1)
