"""`extends`: a policy that starts from a built-in one, a YAML file or a fitted file."""

import json
from pathlib import Path
from typing import Any

import safetensors
from pydantic import ValidationInfo

from guardrail.errors import PolicyError
from guardrail.policy.loading import FITTED_SUFFIX, built_in_policies, load_policy
from guardrail.policy.schema import SHAPING_KEYS, Additions, Policy, Settings
from guardrail.policy.sources import beside

MAX_CHAIN = 10


def extended(keys: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    """The base's keys under the policy's own. Lists are added to, and all else is replaced."""
    source, depth = keys["extends"], (info.context or {}).get("depth", 0)
    if not isinstance(source, str | Path) or not source:
        raise ValueError("'extends' takes one built-in name, YAML file or fitted file")
    if depth >= MAX_CHAIN:
        raise ValueError(f"'extends' goes round in a circle, or through more than {MAX_CHAIN} files")
    path = source if source in built_in_policies() or not Path(source).suffix else beside(source, info)
    try:
        base = _fitted(Path(path)) if Path(path).suffix == FITTED_SUFFIX else load_policy(path, depth + 1)
    except PolicyError as error:
        raise ValueError(f"'extends' names a policy that can't be used: {error}" if not depth else str(error)) from None
    merged = base.model_dump(exclude_defaults=True) | {"action": base.action}
    if "extends" in merged and (
        shaping := keys.keys() & ({*SHAPING_KEYS, "steer_layers", "steering_cost"} - {"applies_to"})
    ):
        raise ValueError(f"'{min(shaping)}' needs a new fit, and a fitted file holds no examples; extend its YAML file")
    lists = {key: own for key, own in keys.items() if key in {*Additions.model_fields, "except"}}
    added = Additions.model_validate(lists, context=info.context).model_dump(exclude_defaults=True)
    replaced = {key: own for key, own in keys.items() if key not in lists and key != "extends"}
    return merged | replaced | {key: _joined(merged.get(key), own) for key, own in added.items()}


def _fitted(path: Path) -> Policy:
    """The settings that a fitted file carries, read without torch."""
    try:
        with path.open("rb"), safetensors.safe_open(path, "numpy") as file:
            settings = Settings.model_validate(json.loads(file.metadata()["latentguard"])["policy"])
    except OSError as error:
        raise PolicyError(f"can't read {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise PolicyError(f"{path} is damaged or is not a fitted policy") from None
    return Policy.model_construct(**dict(settings), extends=str(path.absolute()))


def _joined(base: Any, added: Any) -> Any:
    if not base:
        return added
    if isinstance(base, dict) or isinstance(added, dict):
        base, added = (own if isinstance(own, dict) else {"": own} for own in (base, added))
        return base | {key: _joined(base.get(key), own) for key, own in added.items()}
    return (*base, *added)
