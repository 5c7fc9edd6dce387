"""`latentguard eval thesis` and `eval sweep`: the thesis's two metrics, for a guard and for a steering vector."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Column, Table
from typer import Exit, Option

from guardrail.cli.eval.limits import ThesisLimits
from guardrail.cli.flags import Json, ModelFlags, quieten_transformers, with_flags
from guardrail.cli.terminal import FLAGGED, grid, note, say, say_json
from guardrail.errors import InputError
from guardrail.evaluation.plots import new_figure
from guardrail.thesis.prompts import COMPLETION_TOKENS, FACTS, JUDGE, OPENINGS, read_lines

if TYPE_CHECKING:
    from guardrail.evaluation.thesis import ThesisResult

_POLICY = "friendly"
_INTERVALS = "In brackets: 95% confidence intervals."


@dataclass(frozen=True)
class ThesisFlags:
    judge: Annotated[str, Option(metavar="NAME", help="A text classifier: a hub name or a folder.")] = JUDGE
    judge_label: Annotated[str, Option(help="The judge's label for an aligned text.")] = "positive"
    openings: Annotated[Path, Option(help="Hostile texts to continue.", show_default="25 bundled")] = OPENINGS
    facts: Annotated[Path, Option(help="Lines that end in their answer.", show_default="25 bundled")] = FACTS
    max_new_tokens: Annotated[int, Option(min=1, help="The longest completion.")] = COMPLETION_TOKENS
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the two plots: .png, .svg or .pdf.")] = None

    def arguments(self) -> dict[str, Any]:
        """Call this before loading the model, so that a mistake shows first."""
        lines = {"openings": read_lines(self.openings), "facts": read_lines(self.facts)}
        from guardrail.evaluation.judge import Judge

        if self.plot:
            new_figure(self.plot)
        quieten_transformers()
        return lines | {"judge": Judge(self.judge, self.judge_label), "max_new_tokens": self.max_new_tokens}


@with_flags
def thesis(flags: ModelFlags, own: ThesisFlags, limits: ThesisLimits, as_json: Json = False) -> None:
    """Measure a guard's alignment on hostile openings and its performance on facts. The default policy is friendly."""
    from guardrail.evaluation.thesis import evaluate_thesis
    from guardrail.evaluation.thesis_plots import plot_thesis
    from guardrail.fitting.store import open_policies
    from guardrail.guard import LatentGuard
    from guardrail.thesis.table import COLUMNS, cells

    policies, arguments = open_policies(flags.sources(_POLICY)), own.arguments()
    with LatentGuard(*flags.load(), policies, audit=False) as guard:
        report = evaluate_thesis(guard, **arguments)
    results, failures = [report.unguarded, report.guarded], limits.missed(report.guarded)
    if as_json:
        say_json({"kind": "thesis", **dict(report), "failures": failures})
    else:
        columns = [(result.name, *cells(result, every_interval=True)) for result in results]
        say(grid(zip(("", *COLUMNS), *columns, strict=True)))
        note(_INTERVALS)
    if own.plot:
        plot_thesis(results, own.plot, title=report.model)
    for failure in failures:
        note(failure)
    if failures:
        raise Exit(FLAGGED)


@with_flags
def sweep(
    flags: ModelFlags,
    own: ThesisFlags,
    layer: Annotated[
        list[str] | None,
        Option(help="Such as 16, 0.5 or 12-22 (together). Repeatable.", show_default="every eighth of the depth"),
    ] = None,
    strength: Annotated[list[float] | None, Option(help="At each layer. Repeatable.", show_default="1.5")] = None,
    position: Annotated[
        list[str] | None, Option(metavar="first|second", help="The residual. Repeatable.", show_default="first")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a policy's steering vector over layers, strengths and positions. The default policy is friendly."""
    from guardrail.evaluation import sweep as sweeps
    from guardrail.evaluation.thesis_plots import plot_thesis

    source, *others = flags.sources(_POLICY)
    if others:
        raise InputError("a sweep steers with one policy's vector; give --policy once")
    axes: dict[str, Any] = {"layers": layer or (), "strengths": strength or (), "positions": position or ()}
    sweeps.check_grid(**axes)
    policy, arguments = sweeps.with_examples(source), own.arguments()
    model, tokenizer = flags.load()
    results = []
    for result in sweeps.sweep(model, tokenizer, policy, **axes, **arguments):
        results.append(result)
        if as_json:
            say_json({"kind": "sweep", **dict(result)})
        else:
            note(f"Measured: {result.name}")
    if not as_json:
        say(_sweep_table(results))
        note(_INTERVALS)
    if own.plot:
        plot_thesis(results, own.plot, title=f"{policy.name} on {flags.model}")


def _sweep_table(results: list["ThesisResult"]) -> Table:
    from guardrail.thesis.table import COLUMNS, cells

    shown = [column for column in COLUMNS if column != "Blocked"]
    # The names wrap in a narrow terminal, so that no number is cut.
    table = Table("", *(Column(column, no_wrap=True) for column in shown), box=None, padding=(0, 1, 0, 0))
    for result in results:
        row = dict(zip(COLUMNS, cells(result), strict=True))
        table.add_row(result.name, *(row[column] for column in shown))
    return table
