"""Runs the detectors over texts that are already whole."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from guardrail.detection.checks import Caller, Conversation
from guardrail.detection.policies import ActivePolicy, detectors_for, tallies_for
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.detector import Detectors, Ending
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.engine import Engine

_REMEMBERED_TURNS = 10_000
_TOKENS_AT_ONCE = 8192  # scoring this many takes a moment, after which a cancelled request stops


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
    conversation: Conversation = ()
    ending: Ending = "whole"


class Scanner:
    def __init__(self, engine: Engine, policies: Sequence[ActivePolicy]) -> None:
        self._engine, self._policies = engine, policies
        self._turns: OrderedDict[bytes, Scan] = OrderedDict()  # the least recently used first

    def scan(self, questions: Sequence[Question], caller: Caller) -> Iterator[tuple[Scan, Transcript, Detectors]]:
        renderer = self._engine.renderer
        passages = [renderer.framed(question.text, question.frame) for question in questions]
        probed = [n for n, question in enumerate(questions) if any(policy.rule for policy in question.judging)]
        readings = dict(
            zip(probed, self._engine.measure([passages[n] for n in probed], caller.require_wanted), strict=True)
        )
        for n, (question, passage) in enumerate(zip(questions, passages, strict=True)):
            tallies = tallies_for(question.judging)
            detectors = detectors_for(self._policies, question.judging, tallies, caller, question.conversation)
            text = Transcript(renderer.tokenizer)
            text.extend(passage.tokens, passage.pieces())
            text.tail = question.text[text.length :]  # a text of white space alone may have no tokens
            findings: list[Finding] = []
            for start in range(0, len(passage.tokens), _TOKENS_AT_ONCE):
                caller.require_wanted()
                for scorer, reading in zip(detectors.scorers, readings.get(n, ()), strict=False):
                    scorer.read(reading[start : start + _TOKENS_AT_ONCE])
                    if start + _TOKENS_AT_ONCE < len(passage.tokens):
                        findings += scorer.find(text, None)[: None if scorer in detectors.judges else 0]
            yield Scan(findings + detectors.find(text, question.ending), tallies), text, detectors

    def forget(self, key: bytes) -> None:
        self._turns.pop(key, None)

    def remembered(self, questions: Sequence[Question], keys: Sequence[bytes], caller: Caller) -> list[Scan]:
        """As `scan`, but from memory where a key was seen before: a chat sends its whole history with each turn."""
        known = {key: scan for key in keys if (scan := self._turns.pop(key, None))}
        new = {key: question for key, question in zip(keys, questions, strict=True) if key not in known}
        self._turns.update(known)
        for key, (scan, _, _) in zip(new, self.scan(list(new.values()), caller), strict=True):
            known[key] = self._turns[key] = scan
        with suppress(KeyError):  # another thread may be trimming too
            while len(self._turns) > _REMEMBERED_TURNS:
                self._turns.popitem(last=False)
        return [known[key] for key in keys]
