"""Gets each of a guard's policies fitted: from a deployed file, from the cache, or afresh."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import platformdirs

from guardrail.enforcement.scoring import Rule
from guardrail.engines.engine import Engine
from guardrail.engines.local.engine import LocalEngine
from guardrail.errors import PolicyError
from guardrail.fitting import fit
from guardrail.fitting.fitted import SUFFIX, Fitted
from guardrail.latent.tap import Control
from guardrail.policy.files import user_path
from guardrail.policy.loading import load_policy
from guardrail.policy.schema import Policy

PolicySource = str | Path | Policy | Fitted
Fitter = Callable[[], AbstractContextManager[LocalEngine]]


def open_policies(sources: Sequence[PolicySource] | PolicySource | None) -> list[Policy | Fitted]:
    """Reads and validates the policies. It needs no model, so a mistake shows before one is loaded."""
    if sources is None or isinstance(sources, PolicySource | Mapping) or not isinstance(sources, Iterable):
        sources = ["toxicity" if sources is None else sources]
    policies = [_open(source) for source in sources]
    names = [policy.name for policy in policies]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise PolicyError(f"two policies are named '{repeated[0]}'; rename one")
    return policies


def _open(source: PolicySource) -> Policy | Fitted:
    if isinstance(source, Policy | Fitted):
        return source
    if not isinstance(source, str | Path):
        raise PolicyError(f"a policy is a built-in name, a path or a Policy, not {type(source).__name__}")
    return Fitted.load(user_path(source)) if Path(source).suffix == SUFFIX else load_policy(source)


def obtain(policy: Policy | Fitted, engine: Engine, fitter: Fitter) -> Fitted:
    """`fitter` is only called if the policy must be fitted."""
    if isinstance(policy, Fitted):
        if policy.about.fingerprint != engine.fingerprint:
            raise PolicyError(
                f"policy '{policy.name}' was fitted for another model ('{policy.about.model}'): the "
                f"weights, precision, config, tokenizer or chat template of '{engine.name}' differ; fit it again"
            )
        return policy
    key = hashlib.sha256(f"{fit.VERSION} {engine.fingerprint} {policy.digest()}".encode()).hexdigest()[:32]
    path = Path(os.environ.get("LATENTGUARD_CACHE") or platformdirs.user_cache_path("latentguard")) / f"{key}{SUFFIX}"
    with suppress(PolicyError):  # missing or damaged
        cached = Fitted.load(path)
        if (cached.about.fingerprint, cached.about.hash) == (engine.fingerprint, policy.digest()):
            return cached
    with fitter() as local:
        fitted = fit.fit(policy, local)
    try:
        fitted.save(path)
    except OSError as error:
        logging.getLogger("guardrail").warning("can't cache the fit in %s: %s", path.parent, error.strerror)
    return fitted


def combine(policies: Sequence[Fitted]) -> tuple[tuple[Rule, ...], list[Control]]:
    """Lets the policies work side by side: none steers below a layer at which another reads the reply."""
    readers = [
        f.about for f in policies if f.about.policy.gate == "calibrated" and "output" in f.about.policy.applies_to
    ]
    floor, reader = max(((max(about.bands[-1].layers), about.policy.name) for about in readers), default=(0, ""))
    rules, controls = [], []
    for fitted in policies:
        about, steered = fitted.about, fitted.about.steer_layers
        if steered and steered[0] < floor and about.policy.gate == "calibrated":
            if about.policy.steer_layers:
                raise PolicyError(
                    f"policy '{about.policy.name}' steers at layer {steered[0]}, which would blind '{reader}' at layer "
                    f"{floor}; raise its 'steer_layers' to {floor} or more, or lower the 'layers' that are read"
                )
            steered = tuple(range(floor, min(floor + len(steered), len(fitted.vectors))))
        rule = Rule(about.policy, about.hash, about.categories, about.bands, about.smalltalk, steered)
        vectors = {layer: fitted.vectors[layer] for layer in steered}
        rules.append(rule)
        controls.append(Control(rule.layers, fitted.probe, vectors, about.policy.gate, about.strength))
    return tuple(rules), controls
