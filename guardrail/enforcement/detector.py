"""What enforcement asks of a detector. Each detector follows one text for one policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from guardrail.chat.replies import PolicyTrace
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.readings import Reading
from guardrail.enforcement.transcript import Transcript

Ending = Literal["whole", "cut"] | None
"""None while the text may go on. A text that is "cut" would have gone on, but nobody can tell how."""


class Detector(Protocol):
    example: Finding
    """A finding of the kind that it gives, from which a route learns what it may have to do."""

    @property
    def settled(self) -> int:
        """No later finding will start before this character."""

    def find(self, text: Transcript, ending: Ending) -> list[Finding]:
        """The findings that the text has shown since the last call."""

    def take_back(self, text: Transcript) -> None:
        """The text has lost its last tokens."""


class TokenScorer(Detector, Protocol):
    """A detector that scores the model's states, token by token."""

    alerts: bool
    """Whether an alert may lower its threshold."""

    def read(self, reading: Reading) -> None:
        """Takes the states of the text's next tokens."""

    def alert(self, prompt: Reading | None = None, continued: bool = False) -> None:
        """Lowers the threshold after a violation, or if the end of this `prompt` holds one."""

    def asks_for_report(self, prompt: Reading) -> bool | None:
        """Whether the prompt that ends in these tokens calls for a report, or None if it can't tell."""

    def trace(self, token: int) -> PolicyTrace: ...


@dataclass(frozen=True)
class Detectors:
    """The detectors that follow one text."""

    scorers: Sequence[TokenScorer]
    """One for each fitted policy, in the engine's order. All of them score the text, for its trace."""
    judges: Sequence[Detector]
    """Those whose findings count in this text."""
    rereading: Sequence[Detector] = ()
    """The judges that have the engine read something between two steps, and so may lag even at the end."""

    def find(self, text: Transcript, ending: Ending) -> list[Finding]:
        others = (detector for detector in self.judges if detector not in self.scorers)
        return self.score(text, ending) + [finding for detector in others for finding in detector.find(text, ending)]

    def score(self, text: Transcript, ending: Ending) -> list[Finding]:
        """Runs the scorers alone."""
        found = [(scorer, scorer.find(text, ending)) for scorer in self.scorers]
        return [finding for scorer, findings in found if scorer in self.judges for finding in findings]
