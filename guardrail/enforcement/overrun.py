"""A reply that its limit or a stop string cuts off may end in half a card number.

So the model writes a few more tokens, which nobody gets, to show whether a match crosses the cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from guardrail.enforcement.decision import Finding
from guardrail.enforcement.detector import Detector, Ending
from guardrail.enforcement.transcript import Transcript

MAX_OVERRUN = 48  # tokens

Crossing = Callable[[str], Sequence[Detector]]
"""Makes detectors for the matches that begin in the given text, and go on in the next."""


class Overrun:
    def __init__(self, reply: Transcript, crossing: Crossing) -> None:
        self._reply, self.text = reply, reply.sequel()
        self._detectors = crossing(reply.text)

    @property
    def undecided(self) -> bool:
        return any(detector.settled < 0 for detector in self._detectors)

    def find(self, ending: Ending) -> list[Finding]:
        """The part of each crossing match that lies in the reply."""
        length = self._reply.length
        found = [finding for detector in self._detectors for finding in detector.find(self.text, ending)]
        starts = [max(length + finding.span[0], 0) for finding in found]
        return [
            replace(finding, span=(start, length), token=self._reply.token_at(start))
            for finding, start in zip(found, starts, strict=True)
        ]
