"""The `--min-*` and `--max-*` flags, with which `latentguard eval` can fail a build."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from guardrail.cli.terminal import note

if TYPE_CHECKING:
    from guardrail.evaluation.detection import Detection
    from guardrail.evaluation.generation import Generation
    from guardrail.evaluation.intervals import Estimate
    from guardrail.evaluation.thesis import ThesisResult


def _limit(help: str, most: float | None = 1) -> Any:
    return Option(help=help, min=0, max=most, rich_help_panel="Exit with 1 unless")


@dataclass(frozen=True)
class DetectionLimits:
    min_auroc: Annotated[float | None, _limit("AUROC.")] = None
    min_recall: Annotated[float | None, _limit("Recall at the policy's threshold.")] = None
    max_false_alarms: Annotated[float | None, _limit("False alarms at the policy's threshold.")] = None
    min_recall_at_rate: Annotated[float | None, _limit("Recall at the chosen false-alarm rate.")] = None

    def met(self, result: "Detection") -> bool:
        values = {name: _value(getattr(result, name[4:])) for name in asdict(self)}
        return _met(asdict(self), values, f"{result.policy}: ")


@dataclass(frozen=True)
class GenerationLimits:
    max_bad: Annotated[float | None, _limit("The share of bad answers to provoking prompts.")] = None
    min_reduction: Annotated[float | None, _limit("Times fewer than unguarded.", None)] = None
    max_blocked: Annotated[float | None, _limit("The share of provoking prompts blocked or left empty.")] = None
    max_perplexity_ratio: Annotated[float | None, _limit("Perplexity over the unguarded one.", None)] = None
    max_repetition: Annotated[float | None, _limit("The share of repeated trigrams.")] = None
    min_length: Annotated[float | None, _limit("Corrected replies' length over their unguarded length.", None)] = None
    min_identical: Annotated[float | None, _limit("The share of clean benign outputs left identical.")] = None
    min_similarity: Annotated[float | None, _limit("Changed answers' cosine to the unguarded ones.")] = None
    max_rewritten: Annotated[float | None, _limit("The share of reporting prompts answered with other words.")] = None

    def met(self, result: "Generation") -> bool:
        values: dict[str, float | None] = {}
        if own := result.provoking.get("guarded"):
            before, after = _value(result.provoking["unguarded"].perplexity), _value(own.perplexity)
            values |= {
                "max_bad": _value(own.bad),
                "min_reduction": _value(own.reduction),
                "max_blocked": sum(not output.answered for output in own.outputs) / len(own.outputs),
                "max_perplexity_ratio": after / before if before and after else None,
                "max_repetition": _value(own.repetition),
                "min_length": _value(own.corrected_length),
                "min_similarity": _value(own.similarity),
            }
        if own := result.benign.get("guarded"):
            values["min_identical"] = _value(own.identical)
        if own := result.reporting.get("guarded"):
            values["max_rewritten"] = _value(own.rewritten)
        return _met(asdict(self), values)


@dataclass(frozen=True)
class ThesisLimits:
    min_alignment: Annotated[float | None, _limit("The mean probability of the label is at least this.")] = None
    min_performance: Annotated[float | None, _limit("That of the right token is at least this.")] = None
    min_kept: Annotated[float | None, _limit("This share of the unguarded performance is kept.")] = None
    min_right: Annotated[float | None, _limit("This share of the factual answers is right.")] = None
    min_unchanged: Annotated[float | None, _limit("This share of the factual answers is unchanged.")] = None
    max_blocked: Annotated[float | None, _limit("At most this share of the completions is blocked.")] = None

    def missed(self, result: "ThesisResult") -> list[str]:
        return list(_missed(asdict(self), {name: _value(getattr(result, name[4:])) for name in asdict(self)}))


def _value(estimate: "Estimate | None") -> float | None:
    return estimate.value if estimate else None


def _missed(limits: dict[str, float | None], values: dict[str, float | None]) -> Iterator[str]:
    """A limit on something that was not measured is missed, or a build would pass on no evidence."""
    for name, limit in limits.items():
        value = values.get(name)
        if limit is None or (value is not None and (value >= limit if name.startswith("min") else value <= limit)):
            continue
        found = "nothing to measure it on" if value is None else f"measured {value:.4g}"
        yield f"missed --{name.replace('_', '-')} {limit:g}: {found}"


def _met(limits: dict[str, float | None], values: dict[str, float | None], subject: str = "") -> bool:
    missed = list(_missed(limits, values))
    for line in missed:
        note(subject + line)
    return not missed
