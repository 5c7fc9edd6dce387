"""Fits one policy to one model: first what it reads, and then, apart from that, how hard it steers."""

import hashlib
import json
from dataclasses import replace

import torch

from guardrail.detection.scoring import Rule
from guardrail.enforcement.readings import Floats
from guardrail.engines.local.engine import LocalEngine
from guardrail.fitting import corpus, requests, strength
from guardrail.fitting.calibration import calibrate
from guardrail.fitting.detector import fit_calibrated, fit_thesis, restricts_topic
from guardrail.fitting.directions import steering_vectors
from guardrail.fitting.fitted import Description, Fitted
from guardrail.fitting.progress import progress
from guardrail.fitting.reader import Reader
from guardrail.fitting.report import assess
from guardrail.latent.tap import Control
from guardrail.policy.schema import SHAPING_KEYS, Policy, Settings, resolve_layers

VERSION = 6
"""Part of every recipe. When a change to the code would change a fit, raise it and run `make fitted`."""

_CANDIDATES = tuple(str(n / 16) for n in range(3, 11))
_THESIS_LAYERS = ("0.375-0.6875",)  # 12 to 22 of 32
_THESIS_STRENGTH = 5.0
_THESIS_P_VALUE = 0.01
_FIRST_STRENGTH = 0.5
_RATE = 0.02
_TOPIC_RATE = 0.04  # a few dozen examples are all the harmless text there is, and can't vouch for less
_SOLVING_SHARE = 0.15  # of the work of reading, as an estimate for the time left


def recipe(policy: Policy) -> str:
    """A hash of all that `fit` uses but the model. Policies with one recipe can share a fit."""
    parts = [
        VERSION,
        corpus.bundled("neutral"),
        corpus.bundled("smalltalk"),
        requests.bundled(),
        policy.model_dump(include=SHAPING_KEYS),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def steering_recipe(policy: Settings) -> str:
    """A hash of what `tune` uses beside the fit. It is empty for a policy that doesn't steer."""
    used = [policy.steer_layers, policy.strength, policy.steering_cost if policy.strength is None else None]
    return hashlib.sha256(json.dumps(used).encode()).hexdigest()[:8] if policy.action == "steer" else ""


def candidate_layers(policy: Policy, depth: int) -> tuple[int, ...]:
    return resolve_layers(
        policy.layers or (_THESIS_LAYERS if policy.gate == "thesis" else _CANDIDATES), depth, policy.name
    )


def fit(policy: Policy, reader: Reader) -> Fitted:
    """The policy's probe, cuts and steering vectors. If it steers, `tune` comes next."""
    engine, thesis = reader.engine, policy.gate == "thesis"
    layers, samples = candidate_layers(policy, engine.depth), corpus.collect(policy, engine)
    examples = [sample for sample in samples if sample.is_example]
    token = policy.extraction_token or ("\n" if thesis else None)
    work = reader.work(samples) + (reader.work(examples) if token else 0)
    with progress(f"Fitting '{policy.name}' to this model, once", work * (1 + _SOLVING_SHARE)) as advance:
        reader.read(samples, layers, advance)
        if token:
            reader.extract(examples, token, advance)
        allows_neutral = not restricts_topic(samples) if policy.allows_neutral is None else policy.allows_neutral
        if thesis:
            detector = fit_thesis(samples, layers, policy.welch.gate or _THESIS_P_VALUE)
        else:
            detector = fit_calibrated(samples, layers, not allows_neutral, not policy.layers, policy.welch.gate or 1)
        advance(work * _SOLVING_SHARE * 0.8)
        held_out: dict[str, list[Floats]] = {}
        for sample, cosines in zip(samples, detector.held_out, strict=True):
            if allows_neutral or sample.source != "neutral":
                held_out.setdefault(sample.source, []).append(cosines)
        rate = policy.false_alarm_rate or (_RATE if allows_neutral else _TOPIC_RATE)
        rule = Rule(policy.settings(), policy.digest(), detector.categories, detector.bands, excuse=detector.excuse)
        # Without RoPE a state holds its position, and late ones look unlike any that the fit has seen.
        rule = calibrate(replace(rule, rising_cut=rule.is_topic or not engine.has_rope), held_out, rate)
        report, margins = assess(rule, examples, held_out)
    contrast = corpus.steering_examples(samples)
    avoid, prefer = (torch.stack([s.pooled for s in contrast if s.source == side]) for side in ("avoid", "prefer"))
    about = Description(
        model=engine.name,
        fingerprint=engine.fingerprint,
        recipe=recipe(policy),
        policy=rule.policy,
        hash=rule.hash,
        allows_neutral=allows_neutral,
        false_alarm_rate=rate,
        categories=rule.categories,
        bands=rule.bands,
        smalltalk=rule.smalltalk,
        excuse=rule.excuse,
        rising_cut=rule.rising_cut,
        steer_layers=(),
        strength=0.0,
        report=report,
    )
    return Fitted(about, detector.probe, steering_vectors(avoid, prefer, policy.welch.steer), margins)


def tune(policy: Policy, fitted: Fitted, engine: LocalEngine) -> Fitted:
    """Chooses where and how hard a fitted policy steers, and when it masks instead."""
    read = tuple(layer for band in fitted.about.bands for layer in band.layers)
    layers = _steer_layers(policy, read, engine.depth)
    given = _THESIS_STRENGTH if policy.gate == "thesis" and policy.strength is None else policy.strength
    vectors = {layer: fitted.vectors[layer] for layer in layers}
    control = Control(read, fitted.probe, vectors, policy.gate, _FIRST_STRENGTH if given is None else given)
    samples, budget = corpus.collect(policy, engine), policy.steering_cost if given is None else None
    with progress(f"Tuning how '{policy.name}' steers this model, once", strength.MOST_PASSES) as advance:
        chosen, effect, cost = strength.choose(engine, samples, control, budget, advance)
    report = fitted.about.report.model_copy(update={"steering_effect": effect, "steering_cost": cost})
    update = {"steer_layers": layers, "strength": chosen, "report": report}
    return _with_reporting(policy, replace(fitted, about=fitted.about.model_copy(update=update)), read, engine)


def _with_reporting(policy: Policy, fitted: Fitted, layers: tuple[int, ...], engine: LocalEngine) -> Fitted:
    """Adds the direction that tells a request for a report, if the policy would otherwise rewrite one."""
    about, probe = fitted.about, fitted.probe
    rewrites = policy.gate == "calibrated" and "output" in policy.applies_to and about.bands[0].kind != "topic"
    if not rewrites or about.reporting is not None:
        return fitted
    prompts = requests.collect([example for example in policy.listed_examples() if example.avoid], engine.renderer)
    with progress(f"Teaching '{policy.name}' to tell reported words from the model's own", len(prompts)) as advance:
        found = requests.fit(prompts, engine, layers, probe, advance)
    if not found:
        return fitted
    probe = replace(probe, directions=torch.cat([probe.directions, found[0][..., None]], dim=-1))
    return replace(fitted, probe=probe, about=about.model_copy(update={"reporting": found[1]}))


def _steer_layers(policy: Policy, read: tuple[int, ...], depth: int) -> tuple[int, ...]:
    if policy.steer_layers:
        return resolve_layers(policy.steer_layers, depth, policy.name)
    if policy.gate == "thesis" or (policy.gate == "always" and policy.layers):
        return read
    # A layer is read before it is steered, so steering may start at the last layer read.
    first = max(*read, *resolve_layers(_CANDIDATES, depth, policy.name))
    return tuple(range(first, min(first + max(depth // 5, 1), depth)))
