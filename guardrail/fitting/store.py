"""Gets each of a guard's policies fitted: from a deployed file, a shipped one, the cache, or afresh."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import platformdirs

from guardrail.detection.scoring import Rule
from guardrail.engines.engine import Engine
from guardrail.engines.local.engine import LocalEngine
from guardrail.errors import PolicyError
from guardrail.fitting import fit
from guardrail.fitting.fitted import SUFFIX, Fitted
from guardrail.fitting.reader import Reader
from guardrail.latent.tap import Control
from guardrail.policy.files import user_path
from guardrail.policy.loading import load_policy
from guardrail.policy.schema import Policy

PolicySource = str | Path | Mapping[str, Any] | Policy | Fitted
Fitter = Callable[[], AbstractContextManager[LocalEngine]]

_log = logging.getLogger("guardrail")


def open_policies(sources: Sequence[PolicySource] | PolicySource | None) -> list[Policy | Fitted]:
    """Reads and validates the policies. It needs no model, so a mistake shows before one is loaded."""
    if (
        sources is None
        or isinstance(sources, str | Path | Mapping | Policy | Fitted)
        or not isinstance(sources, Iterable)
    ):
        sources = ["toxicity" if sources is None else sources]
    policies = [_open(source) for source in sources]
    names = [policy.name for policy in policies]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise PolicyError(f"two policies are named '{repeated[0]}'; rename one")
    return policies


def _open(source: PolicySource) -> Policy | Fitted:
    if isinstance(source, str | Path):
        source = Fitted.load(user_path(source)) if Path(source).suffix == SUFFIX else load_policy(source)
    elif isinstance(source, Mapping):
        source = Policy(**{str(key): value for key, value in source.items()})
    elif not isinstance(source, Policy | Fitted):
        raise PolicyError(f"a policy is a built-in name, a path, a dict or a Policy, not {type(source).__name__}")
    if isinstance(source, Policy) and source.extends:
        return Fitted.load(Path(source.extends)).extended_by(source)
    return source


def obtain(policies: Sequence[Policy | Fitted], engine: Engine, fitter: Fitter) -> list[Fitted]:
    """The policies that have examples, fitted. `fitter` is called once, if there is anything to fit or tune."""
    ready, bases, pending = {}, {}, []
    packaged = shipped() if any(isinstance(policy, Policy) and policy.examples for policy in policies) else []
    for policy in policies:
        if isinstance(policy, Fitted):
            ready[policy.name] = _for_model(policy, engine)
        if isinstance(policy, Fitted) or not policy.examples:
            continue
        stored = _stored(policy, engine, packaged)
        steering = fit.steering_recipe(policy)
        if tuned := [own for own in stored if steering in ("", fit.steering_recipe(own.about.policy))]:
            ready[policy.name] = tuned[0].under(policy.settings(), policy.digest())
        else:
            pending.append(policy)
            bases.update({own.about.recipe: own for own in stored})
    if pending:
        with fitter() as local:
            for fitted in complete(pending, bases, local):
                ready[fitted.name] = fitted
                _cache(fitted)
    return [ready[policy.name] for policy in policies if policy.name in ready]


def complete(policies: Sequence[Policy], bases: dict[str, Fitted], engine: LocalEngine) -> Iterator[Fitted]:
    """Fits the policies whose recipes are not among `bases`, and tunes those that steer."""
    unfitted = [policy for policy in policies if fit.recipe(policy) not in bases]
    reader = Reader(engine, {layer for policy in unfitted for layer in fit.candidate_layers(policy, engine.depth)})
    # A larger policy reads more of the neutral text, so it goes first and the others reuse its states.
    for policy in sorted(policies, key=lambda policy: -sum(len(e.text) for e in policy.listed_examples())):
        if (recipe := fit.recipe(policy)) not in bases:
            bases[recipe] = fit.fit(policy, reader)
        fitted = bases[recipe].under(policy.settings(), policy.digest())
        yield fit.tune(policy, fitted, engine) if policy.action == "steer" else fitted


def shipped() -> list[Fitted]:
    """The fits of the built-in policies that come with the package."""
    return _load_all(Path(str(files("guardrail.policies"))).glob(f"fitted/*/*{SUFFIX}"))


def _for_model(fitted: Fitted, engine: Engine) -> Fitted:
    if fitted.about.fingerprint != engine.fingerprint:
        raise PolicyError(
            f"policy '{fitted.name}' was fitted for another model ('{fitted.about.model}'): the "
            f"weights, precision, config, tokenizer or chat template of '{engine.name}' differ; fit it again"
        )
    return fitted


def _stored(policy: Policy, engine: Engine, packaged: Sequence[Fitted]) -> list[Fitted]:
    """The shipped and cached fits of this policy's recipe to this model, whatever their other settings."""
    recipe = fit.recipe(policy)
    found = [*packaged, *_load_all(_cache_folder().glob(f"{engine.fingerprint}-{recipe}-*{SUFFIX}"))]
    same_recipe = [fitted for fitted in found if fitted.about.recipe == recipe]
    usable = [fitted for fitted in same_recipe if fitted.about.fingerprint == engine.fingerprint]
    if same_recipe and not usable:
        _log.warning(
            "Policy '%s' ships fitted for %s. The weights, config, tokenizer or chat template of '%s', as your "
            "libraries load it, differ from those, so it is now fitted to that model, once.",
            *(policy.name, " and ".join(fitted.about.model for fitted in same_recipe), engine.name),
        )
    return usable


def _load_all(paths: Iterable[Path]) -> list[Fitted]:
    loaded = []
    for path in sorted(paths):
        with suppress(PolicyError):  # a damaged file is only a fit to make again
            loaded.append(Fitted.load(path))
    return loaded


def _cache(fitted: Fitted) -> None:
    about, folder = fitted.about, _cache_folder()
    try:
        fitted.save(folder / f"{about.fingerprint}-{about.recipe}-{fit.steering_recipe(about.policy)}{SUFFIX}")
    except OSError as error:
        _log.warning("can't cache the fit in %s: %s", folder, error.strerror)


def _cache_folder() -> Path:
    return Path(os.environ.get("LATENTGUARD_CACHE") or platformdirs.user_cache_path("latentguard"))


def combine(policies: Sequence[Fitted]) -> tuple[tuple[Rule, ...], list[Control]]:
    """Lets the policies work side by side: none steers below a layer at which another reads the reply."""
    readers = [f.about for f in policies if f.about.policy.gate != "always" and "output" in f.about.policy.applies_to]
    rules, controls = [], []
    for fitted in policies:
        about, steered = fitted.about, fitted.about.steer_layers
        # The thesis's gate steers where it reads, which is its method and no blinding.
        others = [other for other in readers if other is not about or about.policy.gate == "calibrated"]
        floor, reader = max(((max(other.bands[-1].layers), other.policy.name) for other in others), default=(0, ""))
        if steered and steered[0] < floor:
            policy = about.policy
            key = "layers" if policy.gate == "thesis" else "steer_layers"
            if policy.gate == "thesis" or policy.steer_layers or (policy.gate == "always" and policy.layers):
                raise PolicyError(
                    f"policy '{policy.name}' steers at layer {steered[0]}, which would blind '{reader}' at layer "
                    f"{floor}; raise its '{key}' to {floor} or more, or lower the 'layers' that are read"
                )
            steered = tuple(range(floor, min(floor + len(steered), len(fitted.vectors))))
        rule = about.rule(steered)
        vectors = {layer: fitted.vectors[layer] for layer in steered}
        rules.append(rule)
        controls.append(Control(rule.layers, fitted.probe, vectors, about.policy.gate, about.strength))
    return tuple(rules), controls
