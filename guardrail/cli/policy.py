"""`latentguard policy`: commands that need no model."""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Exit, Option, Typer

from guardrail.cli.flags import Json
from guardrail.cli.terminal import MISTAKE, complain, grid, say, say_json
from guardrail.errors import InputError, PolicyError
from guardrail.policy.loading import FITTED_SUFFIX, built_in_policies, load_policy
from guardrail.policy.schema import Policy, Settings

app = Typer(no_args_is_help=True, help="Write, validate and list policies. Needs no model.")


@app.command()
def init(
    name: Annotated[str, Argument(help="The policy's name, or the path of its YAML file.")] = "my-policy",
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write.", show_default="NAME.yaml")
    ] = None,
) -> None:
    """Write a starter policy to edit. Never overwrites a file."""
    path = Path(name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml")
    try:
        Settings(name=path.stem)
    except ValidationError:
        raise InputError("a policy's name holds up to 80 letters, digits, spaces and the marks . - _") from None
    starter = files("guardrail.cli").joinpath("starter.yaml").read_text(encoding="utf-8")
    text = starter.replace("my-policy", json.dumps(path.stem, ensure_ascii=False), 1)
    path = output or path
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists already; choose another name") from None
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from None
    say(f"Wrote {path}. Put your own examples in it, then run: latentguard fit {shlex.quote(str(path))}")


@app.command()
def validate(
    sources: Annotated[list[str], Argument(metavar="FILE...", help="YAML files or built-in names.")],
    as_json: Json = False,
) -> None:
    """Check policies and the files that they name. Exits with 2 if any is not valid."""
    results = [_validated(source) for source in sources]
    for result in results:
        if as_json:
            say_json(result)
        elif result["valid"]:
            counts = f"{result['avoid']} examples to avoid and {result['prefer']} to prefer"
            if result["words"] or result["patterns"]:
                exact = f"{result['words']:,} words and {result['patterns']:,} patterns"
                counts = f"{counts}, and {exact}" if result["avoid"] else exact
            say(f"{result['file']}: '{result['name']}' is valid, with {counts}")
        for error in () if as_json else result["errors"]:
            complain(error)
    if not all(result["valid"] for result in results):
        raise Exit(MISTAKE)


@app.command("list")
def list_policies(as_json: Json = False) -> None:
    """List the built-in policies."""
    policies = {path: load_policy(path) for path in built_in_policies().values()}
    if as_json:
        for path, policy in policies.items():
            say_json({"file": path, **_summary(policy)})
    else:
        say(grid((p.name, f"{p.action}s {', '.join(p.applies_to)}", p.description) for p in policies.values()))


@app.command()
def schema(_: Annotated[bool, Option("--json", hidden=True)] = False) -> None:
    """Print the JSON Schema of a policy, for editors and linters."""
    say_json(Policy.model_json_schema(), indent=2)


def _validated(source: str) -> dict[str, Any]:
    try:
        if Path(source).suffix == FITTED_SUFFIX:
            raise PolicyError(f"{source} is a fitted file, which is checked when it is loaded; give the YAML file")
        return {"file": source, "valid": True, "errors": [], **_summary(load_policy(source))}
    except PolicyError as error:
        return {"file": source, "valid": False, "errors": str(error).splitlines()}


def _summary(policy: Policy) -> dict[str, Any]:
    sides = [example.avoid for example in policy.listed_examples()]
    settings = policy.model_dump(include={"name", "description", "applies_to", "action"})
    settings |= {key: sum(map(len, getattr(policy, key).values())) for key in ("words", "patterns")}
    return settings | {"avoid": sides.count(True), "prefer": sides.count(False)}
