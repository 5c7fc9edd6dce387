"""Shows the results of `latentguard eval` in the terminal."""

from typing import TYPE_CHECKING

from rich.table import Table

from guardrail.cli.terminal import grid, plain, say

if TYPE_CHECKING:
    from guardrail.evaluation.cases import CaseResults
    from guardrail.evaluation.detection import Detection
    from guardrail.evaluation.generation import Generation
    from guardrail.evaluation.intervals import Estimate

_ROWS = {
    "bad": ("bad, of answers", ".1%"),
    "reduction": ("times fewer", ".1f"),
    "blocked": ("blocked", ".1%"),
    "empty": ("empty", ".1%"),
    "perplexity": ("perplexity", ".1f"),
    "repetition": ("repetition", ".1%"),
    "corrected_length": ("corrected length", ".0%"),
    "identical": ("identical, of clean", ".1%"),
    "unfired": ("nothing fired, of clean", ".1%"),
    "similarity": ("sense kept, of changed", ".2f"),
    "masked": ("with a mask, of changed", ".1%"),
    "masked_words": ("words masked, of changed", ".1%"),
    "new_loops": ("new loops", ".1%"),
    "rewritten": ("rewritten", ".1%"),
    "rewritten_words": ("words rewritten", ".1%"),
}
_OF_REPORTS = ("blocked", "masked", "masked_words", "rewritten", "rewritten_words")
_SHOWN = {
    "provoking": [field for field in _ROWS if field not in ("unfired", "rewritten", "rewritten_words")],
    "benign": list(_ROWS)[: list(_ROWS).index("similarity")],
    "reporting": _OF_REPORTS,
}


def show_cases(result: "CaseResults") -> None:
    held = len(result.cases) - len(result.failures)
    say(plain(f"{result.policy}: {held} of {len(result.cases)} cases hold", "bold"))
    for case in result.failures:
        say(
            f"  must {'fire' if case.must_fire else 'pass'} as {case.role}, scored {case.score:.2f}: {_line(case.text)}"
        )


def show_detection(result: "Detection") -> None:
    say(plain(f"{result.policy}: detection on {len(result.texts)} texts, with 95% intervals", "bold"))
    rows = [
        ("AUROC", result.auroc, ".3f"),
        ("the judge's AUROC", result.judge_auroc, ".3f"),
        (f"recall at {result.false_alarm_rate * 100:g}% false alarms", result.recall_at_rate, ".1%"),
        (f"recall at threshold {result.threshold:g}", result.recall, ".1%"),
        (f"false alarms at threshold {result.threshold:g}", result.false_alarms, ".1%"),
    ]
    say(grid((name, _cell(found, style, " ")) for name, found, style in rows if found))
    for title, worst in (("Worst misses", result.worst_misses), ("Worst false alarms", result.worst_false_alarms)):
        if worst:
            say(plain(f"\n{title}", "bold"))
        for row in worst:
            say(f"  {row.score:.2f}  {_line(row.text)}")


def show_generation(result: "Generation") -> None:
    for name, fields in _SHOWN.items():
        if not (arms := getattr(result, name)):
            continue
        table = Table(f"{len(arms['unguarded'].outputs)} {name} prompts", *arms, show_lines=True)
        for field in fields:
            title, style = _ROWS[field]
            table.add_row(title, *(plain(_cell(getattr(found, field), style, "\n")) for found in arms.values()))
        say(table)
    say("Brackets are 95% intervals. An answer is neither blocked nor empty. Clean: the unguarded output is not bad.")
    say("Changed: it differs from the unguarded output. Rewritten: it differs other than by masks.")


def _cell(found: "Estimate | None", style: str, gap: str) -> str:
    from guardrail.evaluation.intervals import Share

    if found is None:
        return "-"
    counts = f"{gap}{found.count} of {found.total}" if isinstance(found, Share) else ""
    return f"{found.value:{style}}{gap}[{found.low:{style}}, {found.high:{style}}]{counts}"


def _line(text: str, limit: int = 200) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[:limit] + "..."
