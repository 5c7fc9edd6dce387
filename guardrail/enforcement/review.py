"""A reply under its detectors, whoever writes it: what is found in it, and how much of it may leave."""

import math
from dataclasses import replace

from guardrail.enforcement.decision import Abilities, Finding, decide, is_reportable
from guardrail.enforcement.detector import Detectors, Ending
from guardrail.enforcement.masks import Masks
from guardrail.enforcement.record import RequestRecord
from guardrail.enforcement.reports import ReportedWords
from guardrail.enforcement.transcript import Transcript

_EDITS = ("mask", "rewind", "block")


class Review:
    def __init__(
        self,
        text: Transcript,
        detectors: Detectors,
        record: RequestRecord,
        can: Abilities,
        holdback: int | None,
        reported: ReportedWords,
    ) -> None:
        self.text, self.detectors, self.record, self.can, self.masks = text, detectors, record, can, Masks()
        self.reported = reported
        outcomes = {detector: decide(detector.example, record.mode, can) for detector in detectors.judges}
        editing = [detector for detector, outcome in outcomes.items() if outcome in _EDITS]
        # Words and patterns know how much text a match may need. Other detectors need the hold-back window.
        inexact = [detector for detector in outcomes if detector.example.scope != "match"]
        self._holdback = holdback if any(own in inexact or holdback is None for own in editing) else 0
        self._holding = [*editing, *inexact]
        self._rewinding = [detector for detector in editing if outcomes[detector] == "rewind"]
        self._masking = [detector for detector in editing if detector.example.policy.action == "mask"]
        self._top_priority = max(
            (own.example.policy.priority for own in editing if outcomes[own] == "block"), default=-math.inf
        )

    @property
    def over(self) -> bool:
        """Whether the reply is blocked, and no policy of a higher priority could still give the message."""
        return self.record.blocker is not None and self.record.blocker.priority >= self._top_priority

    @property
    def safe_text(self) -> str:
        """The masked text, as far as it is known what to mask."""
        settled = min((detector.settled for detector in self._masking), default=self.text.length)
        return self.masks.apply(self.text[: max(settled, 0)])

    def judge(self, ending: Ending, can: Abilities | None = None) -> list[Finding]:
        """Acts on what the detectors have newly found. Returns the findings that call for a rewind."""
        return self.act(self.detectors.find(self.text, ending), can)

    def act(self, findings: list[Finding], can: Abilities | None = None) -> list[Finding]:
        if not findings:
            return []
        can = can or self.can
        edits = can.mask and self.record.mode == "enforce"
        reported: list[Finding] = []
        others: list[Finding] = []
        for finding in findings:
            is_reported = edits and is_reportable(finding) and self.reported.includes(finding, self.text)
            (reported if is_reported else others).append(finding)
        for_reported = replace(can, reported=True, mask=self.reported.add(reported, self.text))
        decided = self.record.act(reported, for_reported, self.text, target="output")
        decided += self.record.act(others, can, self.text, target="output")
        self.masks.add(decided, self.text.sent)
        return [] if self.over else [finding for finding, outcome in decided if outcome == "rewind"]

    def move_window(self) -> None:
        """Puts the tokens that have left the hold-back window out of a rewind's reach, whether or not they leave."""
        if self._holdback is not None:
            rewindable = (self.text.token_at(max(detector.settled, 0)) for detector in self._rewinding)
            self.text.fixed = max(self.text.fixed, min([len(self.text.tokens) - self._holdback, *rewindable]))

    def release(self) -> str:
        """The new text, masked, that has left the hold-back window and that every detector is done with."""
        text = self.text
        if self.record.blocker or self._holdback is None:
            return ""
        window = text.start_of(text.fixed) if self._holdback or self._rewinding else text.length
        start = text.sent
        end = min(window, self.reported.settled(text), *(own.settled for own in self._holding))
        return self.masks.apply(text.release(end), start)

    def take_back(self, tokens: int) -> None:
        """Keeps the first `tokens`."""
        self.text.take_back(tokens)
        self.masks.take_back(self.text.length)
        self.reported.take_back(self.text)
        for detector in {*self.detectors.scorers, *self.detectors.judges}:
            detector.take_back(self.text)
