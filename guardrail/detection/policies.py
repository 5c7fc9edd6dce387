"""A guard's policies and checks in one form, from which each text gets its detectors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from guardrail.detection.checks import CheckDetector, TextCheck
from guardrail.detection.probe import ProbeDetector
from guardrail.detection.scoring import Rule
from guardrail.enforcement.decision import EXACT_THRESHOLD
from guardrail.enforcement.detector import Detector
from guardrail.enforcement.record import Tally
from guardrail.enforcement.review import Detectors
from guardrail.policy.schema import Settings


@dataclass(frozen=True, eq=False)
class ActivePolicy:
    settings: Settings
    hash: str = ""
    rule: Rule | None = None
    check: TextCheck | None = None

    def tally(self) -> Tally:
        if self.rule:
            return Tally(self.settings, self.hash, self.settings.threshold, self.rule.layers)
        return Tally(self.settings, self.hash, EXACT_THRESHOLD)


def applying(policies: Sequence[ActivePolicy], target: str) -> list[ActivePolicy]:
    return [policy for policy in policies if target in policy.settings.applies_to]


def detectors_for(
    policies: Sequence[ActivePolicy], judging: Collection[ActivePolicy], tallies: dict[str, Tally]
) -> Detectors:
    """Fresh detectors for one text. Only those of the `judging` policies give findings and add to `tallies`."""
    scorers = []
    judges: list[Detector] = []
    for policy in policies:
        tally = tallies[policy.settings.name] if policy in judging else policy.tally()
        own: list[Detector] = []
        if policy.rule:
            scorers.append(ProbeDetector(policy.rule, tally))
            own.append(scorers[-1])
        if policy.check:
            own.append(CheckDetector(policy.check, tally))
        judges += own if policy in judging else []
    return Detectors(scorers, judges)
