"""Finds a policy by name or path, and validates it."""

from importlib.resources import files
from pathlib import Path

from pydantic import ValidationError

from guardrail.errors import PolicyError
from guardrail.policy.document import Document, parse
from guardrail.policy.files import is_file, user_path
from guardrail.policy.mistakes import explain, suggest
from guardrail.policy.schema import Policy

FITTED_SUFFIX = ".safetensors"


def built_in_policies() -> dict[str, Path]:
    folder = Path(str(files("guardrail.policies")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_policy(source: str | Path, _depth: int = 0) -> Policy:
    """The built-in policy of this name, or the policy in this YAML file."""
    built_in = built_in_policies()
    path = built_in[source] if isinstance(source, str) and source in built_in else user_path(source)
    if not path.suffix and not is_file(path):
        advice = suggest(str(source), built_in, "the built-in policies are")
        raise PolicyError(f"'{source}' is neither a file nor a built-in policy; {advice}")
    document = parse(path)
    if not isinstance(document.value, dict):
        raise PolicyError(f"{path}:1: a policy needs the keys 'name' and 'examples'; try `latentguard policy init`")
    return validate_policy(document, _depth)


def validate_policy(document: Document, depth: int = 0) -> Policy:
    """`depth` is the number of policies that extend this one on the way here."""
    try:
        return Policy.model_validate(document.value, context={"folder": document.path.parent, "depth": depth})
    except ValidationError as error:
        raise PolicyError(explain(error, Policy, document)) from None
