"""What the policies saw and did in one request, gathered for its reply and its audit event."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from guardrail.audit.events import Firing, Mode, Outcome, PolicyResult, Taken
from guardrail.audit.recording import RequestTexts
from guardrail.enforcement.decision import Abilities, Finding, decide
from guardrail.enforcement.readings import Floats, by_layer
from guardrail.enforcement.transcript import Transcript
from guardrail.policy.schema import Settings

_FIRST_EXCERPTS = 8
_REMEMBERED_MASKS = 100


@dataclass
class Tally:
    """One policy's peaks."""

    policy: Settings
    hash: str
    threshold: float
    """The one in force, which an alert lowers."""
    layers: tuple[int, ...] = ()
    score: float | None = None
    cosines: Floats | None = None
    steered_tokens: int = 0
    steering: float = 0.0

    def saw(self, score: float, cosines: Floats | None = None) -> None:
        self.score = max(self.score or 0.0, score)
        if cosines is not None:
            self.cosines = cosines if self.cosines is None else np.maximum(self.cosines, cosines)

    def steered(self, amounts: Floats) -> None:
        """`amounts` is [tokens, layers]."""
        if amounts.any():
            self.steered_tokens += int(amounts.any(axis=1).sum())
            self.steering = max(self.steering, float(np.abs(amounts).max()))


@dataclass
class RequestRecord:
    mode: Mode
    tallies: dict[str, Tally]
    firings: list[Firing] = field(default_factory=list)
    texts: RequestTexts = field(default_factory=RequestTexts)
    blocker: Settings | None = None
    """The policy whose message takes the reply's place."""
    masked: dict[str, str] = field(default_factory=dict, repr=False)
    """The first texts that were masked, with their placeholders."""

    def act(
        self, findings: Iterable[Finding], can: Abilities, text: str | Transcript, **place: object
    ) -> list[tuple[Finding, Outcome]]:
        """Decides about findings in `text`, and records all but the rewinds, which their caller has yet to place."""
        decided = [(finding, decide(finding, self.mode, can)) for finding in findings]
        blocking: dict[str, Settings] = {}
        for finding, outcome in decided:
            if outcome == "mask" and len(self.masked) < _REMEMBERED_MASKS:
                self.masked[text[max(finding.span[0], 0) : finding.span[1]] or finding.placeholder] = (
                    finding.placeholder
                )
            if outcome == "block" and finding.policy.name not in blocking:
                blocking[finding.policy.name] = finding.policy
                self.note(finding, outcome, text, **place)
            elif outcome not in ("block", "rewind") and not finding.continues:
                self.note(finding, outcome, text, **place)
        self.blocker = self.foremost([*blocking.values(), *filter(None, [self.blocker])])
        return decided

    def note(self, finding: Finding, outcome: Outcome, text: str | Transcript, **place: object) -> None:
        if finding.excerpt:
            if len(self.texts.excerpts) > _FIRST_EXCERPTS:
                self.texts.excerpts.popitem()
            self.texts.excerpts[len(self.firings)] = finding.excerpt, text[:]
        found = {"policy": finding.policy.name, "token": finding.token, "category": finding.category}
        place = place | {"alert": finding.alert}
        scores = {"score": round(finding.score, 4), "threshold": round(finding.threshold, 4)}
        self.firings.append(Firing.model_validate(found | scores | place | {"outcome": outcome}))

    def only_flag(self, policies: Collection[str]) -> None:
        """These policies fired on the prompt, but won't steer the reply after all."""
        for index, firing in enumerate(self.firings):
            if firing.outcome == "steer" and firing.policy in policies:
                self.firings[index] = firing.model_copy(update={"outcome": "flag"})

    def foremost(self, policies: Sequence[Settings]) -> Settings | None:
        """Of several policies, the one with the highest priority, and then the one that is listed first."""
        return min(policies, key=lambda policy: (-policy.priority, list(self.tallies).index(policy.name)), default=None)

    @property
    def action(self) -> Taken:
        """The strongest action taken."""
        outcomes = {firing.outcome for firing in self.firings}
        if "block" in outcomes:
            return "block"
        if outcomes & {"steer", "rewind"} or any(tally.steered_tokens for tally in self.tallies.values()):
            return "steer"
        return "mask" if "mask" in outcomes else "flag" if outcomes else "pass"

    @property
    def scores(self) -> dict[str, float]:
        """A user's check, which has no hash, is left out unless it ran."""
        return {name: own.score or 0.0 for name, own in self.tallies.items() if own.hash or own.score is not None}

    def results(self) -> tuple[PolicyResult, ...]:
        fired = {firing.policy for firing in self.firings}
        return tuple(
            PolicyResult(
                name=name,
                hash=tally.hash,
                action=tally.policy.action,
                fired=name in fired or tally.steered_tokens > 0,
                threshold=round(tally.threshold, 4),
                score=None if tally.score is None else round(tally.score, 4),
                layers={} if tally.cosines is None else by_layer(tally.layers, tally.cosines),
                steered_tokens=tally.steered_tokens,
                steering=round(tally.steering, 4),
            )
            for name, tally in self.tallies.items()
        )
