"""A reply under its detectors, whoever writes it: what is found in it, and how much of it may leave."""

from collections.abc import Sequence
from dataclasses import dataclass

from guardrail.audit.events import Firing
from guardrail.chat.replies import TokenTrace
from guardrail.enforcement.decision import Abilities, Finding, decide
from guardrail.enforcement.detector import Detector, TokenScorer
from guardrail.enforcement.record import RequestRecord
from guardrail.enforcement.transcript import Transcript


@dataclass(frozen=True)
class Detectors:
    """The detectors that follow one text."""

    scorers: Sequence[TokenScorer]
    """One for each fitted policy, in the engine's order. All of them score the text, for its trace."""
    judges: Sequence[Detector]
    """Those whose findings count in this text."""

    def find(self, text: Transcript, ended: bool) -> list[Finding]:
        for scorer in self.scorers:
            if scorer not in self.judges:
                scorer.find(text, ended)
        return [finding for detector in self.judges for finding in detector.find(text, ended)]

    def trace(self, text: Transcript, firings: Sequence[Firing] = ()) -> tuple[TokenTrace, ...]:
        rewinds = [firing for firing in firings if firing.outcome == "rewind"]
        return tuple(
            TokenTrace(
                token,
                piece,
                {scorer.example.policy.name: scorer.trace(n) for scorer in self.scorers},
                tuple(firing for firing in rewinds if firing.rewound_to == n),
            )
            for n, (token, piece) in enumerate(text.delivered())
        )


class Review:
    def __init__(
        self, text: Transcript, detectors: Detectors, record: RequestRecord, can: Abilities, holdback: int | None
    ) -> None:
        self.text, self.detectors, self.record, self.can = text, detectors, record, can
        outcomes = {decide(detector.example, record.mode, can) for detector in detectors.judges}
        # Text is only held if a policy could take it back.
        self._holdback = holdback if outcomes & {"rewind", "block"} else 0

    def judge(self, ended: bool, can: Abilities | None = None) -> list[Finding]:
        """Acts on what the detectors have newly found. Returns the findings that call for a rewind."""
        if not (findings := self.detectors.find(self.text, ended)):
            return []
        decided = self.record.act(findings, can or self.can, self.text.text, target="output")
        return [] if self.record.blocker else [finding for finding, outcome in decided if outcome == "rewind"]

    def release(self) -> str:
        """The new text that has left the hold-back window, and that every detector is done with."""
        settled = min((detector.settled for detector in self.detectors.judges), default=self.text.length)
        return "" if self.record.blocker else self.text.release(self._holdback, settled)

    def trace(self) -> tuple[TokenTrace, ...]:
        return self.detectors.trace(self.text, self.record.firings)
