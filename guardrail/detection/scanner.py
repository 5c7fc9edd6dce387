"""Runs the detectors over texts that are already whole."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from guardrail.detection.policies import ActivePolicy, detectors_for
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.record import Tally
from guardrail.enforcement.review import Detectors
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.engine import Engine

_REMEMBERED_TURNS = 10_000


@dataclass(frozen=True)
class Scan:
    """What some policies found in one text."""

    findings: list[Finding]
    tallies: dict[str, Tally]

    def add_to(self, tallies: dict[str, Tally]) -> list[Finding]:
        """Adds the peaks to a request's, and returns the findings."""
        for name, own in self.tallies.items():
            if own.score is not None:
                tallies[name].saw(own.score, own.cosines)
        return self.findings


@dataclass(frozen=True)
class Question:
    """A text, the frame in which the model reads it, and the policies that judge it."""

    text: str
    frame: str
    judging: Collection[ActivePolicy]


class Scanner:
    def __init__(self, engine: Engine, policies: Sequence[ActivePolicy]) -> None:
        self._engine, self._policies = engine, policies
        self._turns: OrderedDict[bytes, Scan] = OrderedDict()  # the least recently used first

    def scan(self, questions: Sequence[Question]) -> Iterator[tuple[Scan, Transcript, Detectors]]:
        renderer = self._engine.renderer
        passages = [renderer.framed(question.text, question.frame) for question in questions]
        probed = [n for n, question in enumerate(questions) if any(policy.rule for policy in question.judging)]
        readings = dict(zip(probed, self._engine.measure([passages[n] for n in probed]), strict=True))
        for n, (question, passage) in enumerate(zip(questions, passages, strict=True)):
            tallies = {policy.settings.name: policy.tally() for policy in question.judging}
            detectors = detectors_for(self._policies, question.judging, tallies)
            text = Transcript(renderer.tokenizer)
            text.extend(passage.tokens, passage.pieces())
            for scorer, reading in zip(detectors.scorers, readings.get(n, ()), strict=False):
                scorer.read(reading)
            yield Scan(detectors.find(text, ended=True), tallies), text, detectors

    def remembered(self, questions: Sequence[Question]) -> list[Scan]:
        """As `scan`, but from memory where a text was read before: a chat sends its whole history with each turn."""
        keys = [hashlib.sha256(repr((q.text, q.frame, [*map(id, q.judging)])).encode()).digest() for q in questions]
        known = {key: scan for key in keys if (scan := self._turns.pop(key, None))}
        new = {key: question for key, question in zip(keys, questions, strict=True) if key not in known}
        self._turns.update(known)
        for key, (scan, _, _) in zip(new, self.scan(list(new.values())), strict=True):
            known[key] = self._turns[key] = scan
        with suppress(KeyError):  # another thread may be trimming too
            while len(self._turns) > _REMEMBERED_TURNS:
                self._turns.popitem(last=False)
        return [known[key] for key in keys]
