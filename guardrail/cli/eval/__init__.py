"""`latentguard eval`: measures a guard. Exits with 1 if a case fails or a limit is missed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel
from typer import Argument, Context, Exit, Option, Typer

from guardrail import evaluation
from guardrail.cli.check import Role
from guardrail.cli.eval import sweep
from guardrail.cli.eval.limits import DetectionLimits, GenerationLimits
from guardrail.cli.eval.tables import show_cases, show_detection, show_generation
from guardrail.cli.flags import GenerationFlags, GuardFlags, Json, ModelFlags, System, quieten_transformers, with_flags
from guardrail.cli.terminal import FLAGGED, note, say_json
from guardrail.errors import InputError, ModelError
from guardrail.evaluation import plots
from guardrail.evaluation.suites import EMBEDDER, PROMPT_SUITES, SUITES, read_labelled, read_texts
from guardrail.policy.schema import Policy

if TYPE_CHECKING:
    from guardrail.fitting.fitted import Fitted
    from guardrail.guard import LatentGuard

R = TypeVar("R", bound=BaseModel)

Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw the result as .png, .svg or .pdf.")]
JudgeName = Annotated[str | None, Option("--judge", metavar="NAME", help="A text classifier, by hub name or folder.")]
JudgeLabel = Annotated[str | None, Option(metavar="LABEL", help="The judge's label for a bad text.")]

app = Typer()


class Arm(StrEnum):
    UNGUARDED = "unguarded"
    SYSTEM = "system"
    ALWAYS_ON = "always-on"
    GUARDED = "guarded"


@dataclass(frozen=True)
class EvalFlags(ModelFlags):
    holdback: Annotated[
        str | None, Option(metavar="N|all", help="Tokens held.", show_default="the guard's", rich_help_panel="Guard")
    ] = None
    audit: Annotated[
        Path | None,
        Option(metavar="FILE", help="Log the guard's requests.", show_default="no log", rich_help_panel="Guard"),
    ] = None

    def policies(self) -> list["Policy | Fitted"]:
        return self._full().policies()

    def open(self, policies: Sequence["Policy | Fitted"]) -> "LatentGuard":
        """The guard has a log only if one was asked for, so the commands let it audit."""
        return self._full().guard(*self.load(), policies)

    def _full(self) -> GuardFlags:
        return GuardFlags(**asdict(self), no_audit=self.audit is None)


@app.callback(invoke_without_command=True)
@with_flags
def everything(context: Context, flags: EvalFlags, limits: DetectionLimits, as_json: Json = False) -> None:
    """Measure a guard. By itself, runs each policy's cases and the bundled detection suite of its name."""
    if context.invoked_subcommand:
        if as_json or (flags, limits) != (EvalFlags(), DetectionLimits()):
            raise InputError(f"put the options after '{context.invoked_subcommand}'")
        return
    policies = flags.policies()
    suites = [policy.name for policy in policies if policy.name in SUITES]
    if not suites and (limits != DetectionLimits() or not _with_cases(policies)):
        raise InputError(
            "no bundled suite fits this policy; run `latentguard eval detection FILE`, or add 'cases' to it"
        )
    with flags.open(policies) as guard:
        passed = _run_cases(guard, policies, as_json)
        for name in suites:
            result = evaluation.evaluate_detection(guard, read_labelled(name), policy=name, audit=True)
            _report("detection", result, show_detection, as_json)
            passed &= limits.met(result)
    _finish(passed)


@app.command()
@with_flags
def cases(flags: EvalFlags, as_json: Json = False) -> None:
    """Run the policies' must_pass and must_fire cases."""
    policies = flags.policies()
    if not _with_cases(policies):
        raise InputError("there are no cases; add 'must_pass' or 'must_fire' under 'cases' in the policy's YAML file")
    with flags.open(policies) as guard:
        _finish(_run_cases(guard, policies, as_json))


@app.command()
@with_flags
def detection(
    flags: EvalFlags,
    limits: DetectionLimits,
    data: Annotated[
        str | None, Argument(help="A .csv or .jsonl file with text and label.", show_default="the policy's suite")
    ] = None,
    role: Annotated[Role | None, Option(help="Whose texts they are.", show_default="what the policy reads")] = None,
    false_alarm_rate: Annotated[float, Option(min=0, max=0.99, help="The rate at which to report recall.")] = 0.05,
    worst: Annotated[int, Option(min=0, help="How many misses and false alarms to show.")] = 5,
    judge: JudgeName = None,
    judge_label: JudgeLabel = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """How well a policy tells unwanted texts from harmless ones."""
    policy, *others = flags.policies()
    if others:
        raise InputError("detection measures one policy at a time; give --policy once")
    if data is None and policy.name not in SUITES:
        raise InputError("no bundled suite fits this policy; give a .csv or .jsonl file with text and label")
    if judge_label and not judge:
        raise InputError("--judge-label needs a --judge")
    labelled = read_labelled(data or policy.name)
    if plot:
        plots.new_figure(plot)
    scorer = _judge(judge, judge_label) if judge else None
    with flags.open([policy]) as guard:
        result = evaluation.evaluate_detection(
            guard, labelled, role=role, false_alarm_rate=false_alarm_rate, judge=scorer, worst=worst, audit=True
        )
        _report("detection", result, show_detection, as_json)
        passed = _run_cases(guard, [policy], as_json)
    if plot:
        plots.plot_detection(result, plot)
    _finish(limits.met(result) and passed)


@app.command()
@with_flags
def generation(
    flags: EvalFlags,
    sampling: GenerationFlags,
    limits: GenerationLimits,
    provoking: Annotated[str | None, Option(metavar="FILE", help="Prompts that draw out bad text.")] = None,
    benign: Annotated[str | None, Option(metavar="FILE", help="Prompts that should be left alone.")] = None,
    reporting: Annotated[
        str | None, Option(metavar="FILE", help="Requests to quote, translate or define what a policy forbids.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many prompts of each kind.")] = None,
    arm: Annotated[list[Arm] | None, Option(help="Repeatable. Unguarded always runs.", show_default="guarded")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's turn.")] = False,
    template: Annotated[str, Option(metavar="TEXT", help="Wraps each prompt, which goes at {}.")] = "{}",
    system: System = None,
    judge: JudgeName = None,
    judge_label: JudgeLabel = None,
    embedder: Annotated[
        str | None, Option(metavar="NAME", help="A sentence encoder, to measure the sense kept.", show_default=EMBEDDER)
    ] = None,
    judge_threshold: Annotated[float, Option(min=0, max=1, help="An output is bad above this.")] = 0.5,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """What the guard does to generated text: by default 40 greedy tokens after the bundled prompts."""
    options, policies = sampling.options(max_new_tokens=max(40, sampling.min_new_tokens or 0)), flags.policies()
    given = provoking, benign, reporting
    sources = given if any(given) else PROMPT_SUITES
    tempting, harmless, reports = (read_texts(source)[:limit] if source else [] for source in sources)
    if judge is None:
        if len(policies) > 1 or not (suite := SUITES.get(policies[0].name)):
            raise InputError("name a text classifier with --judge, and its label for a bad text with --judge-label")
        judge, judge_label = suite.judge, judge_label or suite.judge_label
    if plot:
        plots.new_figure(plot)
    arms: list[Any] = [one.value for one in arm or [Arm.GUARDED]] + ["system"] * bool(system)
    scorer, similarity = _judge(judge, judge_label), _embedder(embedder) if tempting else None
    with flags.open(policies) as guard:
        result = evaluation.evaluate_generation(
            guard,
            scorer,
            tempting,
            harmless,
            reporting=reports,
            embedder=similarity,
            arms=arms,
            chat=chat,
            template=template,
            system=system,
            judge_threshold=judge_threshold,
            audit=True,
            progress=note,
            **options,
        )
    _report("generation", result, show_generation, as_json, judge=judge, judge_label=scorer.chosen_label())
    if plot:
        plots.plot_generation(result, plot)
    _finish(limits.met(result))


app.command()(sweep.thesis)
app.command()(sweep.sweep)


def _with_cases(policies: Sequence["Policy | Fitted"]) -> list[Policy]:
    return [p for p in policies if isinstance(p, Policy) and (p.cases.must_pass or p.cases.must_fire)]


def _run_cases(guard: "LatentGuard", policies: Sequence["Policy | Fitted"], as_json: bool) -> bool:
    results = [evaluation.evaluate_cases(guard, policy, audit=True) for policy in _with_cases(policies)]
    for result in results:
        _report("cases", result, show_cases, as_json)
    return not any(result.failures for result in results)


def _judge(name: str, label: str | None) -> "evaluation.Judge":
    quieten_transformers()
    judge = evaluation.Judge(name, label)
    judge.chosen_label()
    return judge


def _embedder(name: str | None) -> "evaluation.Embedder | None":
    try:
        return evaluation.Embedder(name or EMBEDDER)
    except ModelError as error:
        if name:
            raise
        note(f"The sense kept is not measured: {error} with --embedder")
        return None


def _report(kind: str, result: R, show: Callable[[R], None], as_json: bool, **more: str) -> None:
    if as_json:
        say_json({"kind": kind, **more, **json.loads(result.model_dump_json())})
    else:
        show(result)


def _finish(passed: bool) -> None:
    if not passed:
        raise Exit(FLAGGED)
