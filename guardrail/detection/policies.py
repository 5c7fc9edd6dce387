"""A guard's policies and checks in one form, from which each text gets its detectors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from guardrail.detection.checks import Caller, CheckDetector, Conversation, TextCheck
from guardrail.detection.matches import Finders, MatchDetector
from guardrail.detection.probe import ProbeDetector
from guardrail.detection.scoring import Rule
from guardrail.enforcement.decision import EXACT_THRESHOLD
from guardrail.enforcement.detector import Detector, Detectors
from guardrail.enforcement.record import Tally
from guardrail.policy.schema import Settings


@dataclass(frozen=True, eq=False)
class ActivePolicy:
    """One way in which a policy detects: by a fitted `rule`, by a user's `check`, or else by words and patterns."""

    settings: Settings
    hash: str
    finders: Finders
    rule: Rule | None = None
    check: TextCheck | None = None

    @property
    def matches(self) -> bool:
        return not (self.rule or self.check)

    def tally(self) -> Tally:
        if self.rule:
            return Tally(self.settings, self.hash, self.settings.threshold, self.rule.layers)
        return Tally(self.settings, self.hash, EXACT_THRESHOLD)


def activate(settings: Settings, digest: str, rule: Rule | None, check: TextCheck | None) -> list[ActivePolicy]:
    """A policy with both examples and words gives two."""
    finders = Finders(settings)
    first = [ActivePolicy(settings, digest, finders, rule, check)] if rule or check else []
    return first + [ActivePolicy(settings, digest, finders)] * bool(finders.words or finders.patterns)


def applying(policies: Sequence[ActivePolicy], target: str) -> list[ActivePolicy]:
    return [policy for policy in policies if target in policy.settings.applies_to]


def tallies_for(policies: Collection[ActivePolicy]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    for policy in policies:
        tallies.setdefault(policy.settings.name, policy.tally())
    return tallies


def detectors_for(
    policies: Sequence[ActivePolicy],
    judging: Collection[ActivePolicy],
    tallies: dict[str, Tally],
    caller: Caller,
    conversation: Conversation,
    is_reply: bool = True,
) -> Detectors:
    """Fresh detectors for one text. Only those of the `judging` policies give findings and add to `tallies`."""
    scorers = []
    judges: list[Detector] = []
    for policy in policies:
        counts = policy in judging
        tally = tallies[policy.settings.name] if counts else policy.tally()
        if policy.rule:
            scorers.append(ProbeDetector(policy.rule, tally, policy.finders.exceptions))
            judges += scorers[-1:] * counts
        elif counts and policy.check:
            judges.append(CheckDetector(policy.check, tally, caller, conversation))
        elif counts:
            judges.append(MatchDetector(policy.finders, tally, conversation=conversation if is_reply else ()))
    return Detectors(scorers, judges)


def crossing(policies: Sequence[ActivePolicy], tallies: dict[str, Tally], lead: str) -> list[Detector]:
    """Detectors for the words and patterns that begin in `lead` and go on in the text after it."""
    return [MatchDetector(own.finders, tallies[own.settings.name], lead) for own in policies if own.matches and lead]
