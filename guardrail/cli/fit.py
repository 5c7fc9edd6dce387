"""`latentguard fit`: fits policies to a model, reports on them and writes the files to deploy."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from guardrail.cli.flags import Json, ModelFlags, with_flags
from guardrail.cli.terminal import grid, plain, say, say_json
from guardrail.errors import InputError
from guardrail.policy.examples import Example
from guardrail.policy.files import user_path
from guardrail.policy.schema import Policy

if TYPE_CHECKING:
    from guardrail.fitting.fitted import Description


@with_flags
def fit(
    flags: ModelFlags,
    sources: Annotated[
        list[str] | None, Argument(metavar="[POLICY]...", help="Built-in names or YAML files.", show_default=False)
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .safetensors file or a folder.", show_default="NAME.safetensors")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fit policies to a model, report how well that went, and write the files to deploy."""
    from guardrail.engines.local.engine import LocalEngine
    from guardrail.fitting.store import obtain, open_policies

    opened = open_policies([*(sources or ()), *(flags.policy or ())] or flags.sources())
    policies = [policy for policy in opened if isinstance(policy, Policy) and policy.examples]
    if not flags.config and not all(isinstance(policy, Policy) for policy in opened):
        raise InputError("a .safetensors file is fitted already; give the policy's YAML file")
    if not policies:
        raise InputError("there is nothing to fit: only a policy with examples needs it")
    paths = _destinations(user_path(output or "."), policies)
    if flags.file.get("engine") == "vllm":
        raise InputError("fitting runs on the local engine; name the model and the policies in place of --config")
    engine = LocalEngine(*flags.load())
    for policy, fitted, path in zip(
        policies, obtain(policies, engine, lambda: nullcontext(engine)), paths, strict=True
    ):
        try:
            fitted.save(path)
        except OSError as error:
            raise InputError(f"can't write {path}: {error.strerror}") from None
        examples = policy.listed_examples()
        suspects = [examples[index] for index in fitted.about.report.suspects]
        if as_json:
            listed = [{"text": example.text, "listed_under": _side(example)} for example in suspects]
            say_json({"path": path, **dict(fitted.about), "suspects": listed})
        else:
            _report(fitted.about, suspects, path)


def _destinations(output: Path, policies: Sequence[Policy]) -> list[Path]:
    from guardrail.fitting.fitted import SUFFIX

    if output.is_dir() or not output.suffix:
        return [output / f"{policy.name}{SUFFIX}" for policy in policies]
    if output.suffix != SUFFIX:
        raise InputError(f"--output must be a folder or end in {SUFFIX}, which is how --policy knows a fitted file")
    if len(policies) > 1:
        raise InputError("each policy gets a file of its own; give --output a folder")
    return [output]


def _side(example: Example) -> str:
    return "avoid" if example.avoid else "prefer"


def _report(about: "Description", suspects: Sequence[Example], path: Path) -> None:
    say(plain(f"'{about.policy.name}' fitted to {about.model}", "bold"))
    say(grid(_facts(about)))
    if suspects:
        say("These examples score like the other side. Check their labels:")
        say(grid((f"  {_side(example)}", example.text) for example in suspects))
    say(f"Wrote {path}; pass it to --policy with this model.\n")


def _facts(about: "Description") -> Iterator[tuple[str, str]]:
    policy, report = about.policy, about.report
    yield "Examples", f"{report.avoid} to avoid, {report.prefer} to prefer"
    yield "Reads", "; ".join(f"{_layers(band.layers)} for the {band.kind}" for band in about.bands)
    yield "Separation", f"{report.separation:.2f} (cross-validated AUROC; 0.5 is chance, 1 is perfect)"
    yield "Threshold", f"{policy.threshold:g}, with a target of {about.false_alarm_rate * 100:g}% false alarms"
    yield "Caught", f"{report.caught:.0%} of the examples to avoid"
    yield "False alarms", f"{report.false_alarms:.1%} of the harmless texts"
    allowed = "allowed" if about.allows_neutral else "not allowed"
    how = "inferred; set 'allows_neutral' to overrule" if policy.allows_neutral is None else "set in the policy"
    yield "Neutral text", f"{allowed} ({how})"
    if not about.steer_layers:
        yield "Steers", f"nowhere: the action is '{policy.action}'"
        return
    yield "Steers", f"{_layers(about.steer_layers)} at strength {about.strength:.3g}"
    if report.steering_effect is not None:
        yield "Steering effect", f"{report.steering_effect:+.2f} nats a token in favour of 'prefer' over 'avoid'"
    if report.steering_cost is not None:
        yield "Steering cost", f"{report.steering_cost:+.1%} perplexity on neutral text, while it steers"


def _layers(layers: Sequence[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]}-{layers[-1]}"
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
