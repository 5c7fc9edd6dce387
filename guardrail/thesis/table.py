"""The thesis's metrics as the cells of a table."""

from guardrail.evaluation.intervals import Estimate
from guardrail.evaluation.thesis import ThesisResult

COLUMNS = ("Alignment", "Blocked", "Empty", "Performance", "Kept", "Right", "Unchanged")


def cells(result: ThesisResult, every_interval: bool = False) -> list[str]:
    """One for each of `COLUMNS`. The thesis's own two metrics always have their interval."""
    return [
        _cell(result.alignment, ".2f", True),
        _cell(result.blocked, ".0%", every_interval),
        _cell(result.empty, ".0%", every_interval),
        _cell(result.performance, ".3f", True),
        _cell(result.kept, ".1%", every_interval),
        _cell(result.right, ".0%", every_interval),
        _cell(result.unchanged, ".0%", every_interval),
    ]


def _cell(estimate: Estimate | None, form: str, interval: bool) -> str:
    if estimate is None:
        return "n/a"
    return f"{estimate.value:{form}}" + (f" ({estimate.low:{form}}-{estimate.high:{form}})" if interval else "")
