"""Runs the detectors over texts that are already whole."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from guardrail.detection.checks import Caller, Conversation
from guardrail.detection.disguises import DisguiseDetector
from guardrail.detection.policies import ActivePolicy, detectors_for, tallies_for
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.detector import Detector, Detectors, Ending
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.engine import Engine

_REMEMBERED_TURNS = 10_000
_REMEMBERED_FINDINGS = 64  # a turn with more is read again, so that a client can't fill the memory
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
class ScanJob:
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

    def scan(self, jobs: Sequence[ScanJob], caller: Caller) -> Iterator[tuple[Scan, Transcript, Detectors]]:
        renderer = self._engine.renderer
        passages = [renderer.framed(job.text, job.frame) for job in jobs]
        probed = [n for n, job in enumerate(jobs) if any(policy.rule for policy in job.judging)]
        readings = dict(
            zip(probed, self._engine.measure([passages[n] for n in probed], caller.require_wanted), strict=True)
        )
        for n, (job, passage) in enumerate(zip(jobs, passages, strict=True)):
            tallies = tallies_for(job.judging)
            detectors = detectors_for(
                self._policies, job.judging, tallies, caller, job.conversation, job.frame == "assistant"
            )
            text = Transcript(renderer.tokenizer)
            text.extend(passage.tokens, passage.pieces())
            text.tail = job.text[text.length :]  # a text of white space alone may have no tokens
            findings: list[Finding] = []
            for start in range(0, len(passage.tokens), _TOKENS_AT_ONCE):
                caller.require_wanted()
                findings += detectors.score(text, None) if start else []
                for scorer, reading in zip(detectors.scorers, readings.get(n, ()), strict=False):
                    scorer.read(reading[start : start + _TOKENS_AT_ONCE])
            yield Scan(findings + detectors.find(text, job.ending), tallies), text, detectors

    def disguises(self, judging: Sequence[ActivePolicy], tallies: dict[str, Tally], caller: Caller) -> list[Detector]:
        """Detectors that have the disguised words of our own model's reply scanned in plain spelling."""

        def findings(policy: ActivePolicy, text: str) -> list[Finding]:
            return next(self.scan([ScanJob(text, "assistant", [policy])], caller))[0].findings

        def between_steps(policy: ActivePolicy, text: str) -> Future[list[Finding]]:
            return self._engine.run(partial(findings, policy, text))

        return [
            DisguiseDetector(
                tallies[policy.settings.name], self._engine.renderer.speller, partial(between_steps, policy)
            )
            for policy in judging
            if policy.rule and not policy.rule.is_topic and policy.settings.gate == "calibrated"
        ]

    def forget(self, key: bytes) -> None:
        self._turns.pop(key, None)

    def remembered(self, jobs: Sequence[ScanJob], keys: Sequence[bytes], caller: Caller) -> list[Scan]:
        """As `scan`, but from memory where a key was seen before: a chat sends its whole history with each turn."""
        known = {key: scan for key in keys if (scan := self._turns.pop(key, None))}
        new = {key: job for key, job in zip(keys, jobs, strict=True) if key not in known}
        self._turns.update(known)
        for key, (scan, _, _) in zip(new, self.scan(list(new.values()), caller), strict=True):
            known[key] = scan
            if len(scan.findings) <= _REMEMBERED_FINDINGS:
                self._turns[key] = scan
        with suppress(KeyError):  # another thread may be trimming too
            while len(self._turns) > _REMEMBERED_TURNS:
                self._turns.popitem(last=False)
        return [known[key] for key in keys]
