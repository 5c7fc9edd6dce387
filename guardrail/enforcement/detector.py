"""What enforcement asks of a detector. Each detector follows one text for one policy."""

from typing import Protocol

from guardrail.chat.replies import PolicyTrace
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.readings import Reading
from guardrail.enforcement.transcript import Transcript


class Detector(Protocol):
    example: Finding
    """A finding of the kind that it gives, from which a route learns what it may have to do."""
    settled: int
    """No later finding will start before this character."""

    def find(self, text: Transcript, ended: bool) -> list[Finding]:
        """The findings that the text has shown since the last call."""

    def take_back(self, text: Transcript) -> None:
        """The text has lost its last tokens."""


class TokenScorer(Detector, Protocol):
    """A detector that scores the model's states, token by token."""

    alerts: bool
    """Whether an alert may lower its threshold."""

    def read(self, reading: Reading) -> None:
        """Takes the states of the text's next tokens."""

    def alert(self, prompt: Reading | None = None) -> None:
        """Lowers the threshold after a violation, or as far as the end of this `prompt` calls for."""

    def trace(self, token: int) -> PolicyTrace: ...
