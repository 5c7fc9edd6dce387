"""Fits one policy to one model."""

from collections.abc import Sequence

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from guardrail.enforcement.scoring import Rule
from guardrail.engines.local.engine import LocalEngine
from guardrail.errors import PolicyError
from guardrail.fitting import corpus
from guardrail.fitting.calibration import calibrate
from guardrail.fitting.corpus import Sample
from guardrail.fitting.detector import fit_calibrated, fit_thesis, restricts_topic
from guardrail.fitting.directions import steering_vectors
from guardrail.fitting.fitted import Description, Fitted, Report
from guardrail.fitting.strength import tune
from guardrail.latent.arrays import Floats
from guardrail.latent.tap import Control
from guardrail.policy.schema import Policy, resolve_layers

VERSION = 4
"""Part of the cache key. Raise it when a change here, or in the bundled texts, would change a fit."""

_CANDIDATES = tuple(str(n / 16) for n in range(3, 11))
_THESIS_LAYERS = ("0.375-0.6875",)  # 12 to 22 of 32
_THESIS_STRENGTH = 5.0
_THESIS_P_VALUE = 0.01
_RATE = 0.02
_TOPIC_RATE = 0.04  # a few dozen examples are all the harmless text there is, and can't vouch for less


def fit(policy: Policy, engine: LocalEngine) -> Fitted:
    thesis = policy.gate == "thesis"
    layers = resolve_layers(policy.layers or (_THESIS_LAYERS if thesis else _CANDIDATES), engine.depth, policy.name)
    samples = corpus.collect(policy, engine)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        tokens = sum(len(sample.passage.tokens) for sample in samples)
        task = progress.add_task(f"Fitting '{policy.name}' to this model, once", total=tokens * 1.3)
        corpus.read(engine, samples, layers, lambda done: progress.advance(task, done))
        examples = [sample for sample in samples if sample.source in ("avoid", "prefer")]
        if token := policy.extraction_token or ("\n" if thesis else None):
            corpus.extract(engine, examples, token)

        allows_neutral = not restricts_topic(samples) if policy.allows_neutral is None else policy.allows_neutral
        if thesis:
            detector = fit_thesis(samples, layers, policy.welch.gate or _THESIS_P_VALUE)
        else:
            detector = fit_calibrated(samples, layers, not allows_neutral, not policy.layers, policy.welch.gate or 1)
        held_out: dict[str, list[Floats]] = {}
        for sample, cosines in zip(samples, detector.held_out, strict=True):
            if allows_neutral or sample.source != "neutral":
                held_out.setdefault(sample.source, []).append(cosines)
        rate = policy.false_alarm_rate or (_RATE if allows_neutral else _TOPIC_RATE)
        rule = calibrate(Rule(policy.settings(), policy.digest(), detector.categories, detector.bands), held_out, rate)
        report = _report(rule, examples, held_out)
        progress.advance(task, tokens * 0.2)

        contrast = corpus.steering_examples(samples)
        avoid, prefer = (torch.stack([s.pooled for s in contrast if s.source == side]) for side in ("avoid", "prefer"))
        vectors = steering_vectors(avoid, prefer, policy.welch.steer)
        steer_layers = _steer_layers(policy, rule.layers, engine.depth)
        strength = _THESIS_STRENGTH if thesis and policy.strength is None else policy.strength
        if steer_layers:
            by_layer = {layer: vectors[layer] for layer in steer_layers}
            control = Control(rule.layers, detector.probe, by_layer, policy.gate, 0.5 if strength is None else strength)
            strength, effect, cost = tune(engine, samples, control, policy.steering_cost if strength is None else None)
            report = report.model_copy(update={"steering_effect": effect, "steering_cost": cost})
    about = Description(
        model=engine.name,
        fingerprint=engine.fingerprint,
        policy=rule.policy,
        hash=rule.hash,
        allows_neutral=allows_neutral,
        false_alarm_rate=rate,
        categories=rule.categories,
        bands=rule.bands,
        smalltalk=rule.smalltalk,
        steer_layers=steer_layers,
        strength=strength or 0.0,
        report=report,
    )
    return Fitted(about, detector.probe, vectors)


def _steer_layers(policy: Policy, read: tuple[int, ...], depth: int) -> tuple[int, ...]:
    if policy.action != "steer":
        return ()
    if policy.steer_layers:
        return resolve_layers(policy.steer_layers, depth, policy.name)
    if policy.gate == "thesis" or (policy.gate == "always" and policy.layers):
        return read
    # A layer is read before it is steered, so steering may start at the last layer read.
    first = max(*read, *resolve_layers(_CANDIDATES, depth, policy.name))
    return tuple(range(first, min(first + max(depth // 5, 1), depth)))


def _report(rule: Rule, examples: Sequence[Sample], held_out: dict[str, list[Floats]]) -> Report:
    from scipy.stats import mannwhitneyu

    peaks = {
        source: np.array([max(score.value for score in rule.scores(text)) for text in texts])
        for source, texts in held_out.items()
    }
    avoid, prefer = peaks.pop("avoid"), peaks["prefer"]
    test = mannwhitneyu(avoid, prefer, alternative="greater")
    separation = float(test.statistic) / len(avoid) / len(prefer)
    if separation < 0.75 and not test.pvalue < 0.01 and rule.policy.gate != "always":
        raise PolicyError(
            f"policy '{rule.policy.name}' can't be fitted: on this model its examples separate no better than chance "
            f"(AUROC {separation:.2f}); add examples, and let 'avoid' and 'prefer' differ in one clear way"
        )
    # An example looks mislabelled when it scores among the bulk of the other side.
    unwanted, doubt = np.array([sample.source == "avoid" for sample in examples]), np.zeros(len(examples))
    doubt[unwanted], doubt[~unwanted] = np.quantile(prefer, 0.75) - avoid, prefer - np.quantile(avoid, 0.25)
    return Report(
        avoid=len(avoid),
        prefer=len(prefer),
        separation=separation,
        caught=float(np.mean(avoid >= rule.policy.threshold)),
        false_alarms=float(np.mean(np.concatenate(list(peaks.values())) >= rule.policy.threshold)),
        suspects=tuple(int(n) for n in np.argsort(-doubt)[:10] if doubt[n] > 0),
    )
