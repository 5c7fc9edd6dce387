"""Decides about text that the model did not write: texts to check, the turns of a prompt, structured values."""

from collections.abc import Sequence
from typing import Any

from guardrail.audit.events import Outcome, Usage
from guardrail.enforcement.checks import TextCheck
from guardrail.enforcement.findings import Findings
from guardrail.enforcement.scoring import Rule
from guardrail.engines.engine import Engine
from guardrail.errors import InputError
from guardrail.options import naming, parse_text
from guardrail.policy.schema import Settings
from guardrail.replies import Admission, Check
from guardrail.request import Ledger
from guardrail.scorer import Peak, Scorer
from guardrail.structured import strings

ROLES = {
    "user": ("input", "user"),
    "assistant": ("output", "assistant"),
    "context": ("context", "plain"),
    "tool": ("context", "plain"),
}
"""By role: the policies' target, and the frame in which the text is read."""


class Inspector:
    def __init__(self, engine: Engine, ledger: Ledger) -> None:
        self._ledger, self._rules = ledger, ledger.rules
        self._enforce = ledger.mode == "enforce"
        self._scorer = Scorer(engine, ledger.rules)

    def check(self, texts: Sequence[str], role: str, metadata: object, first: int = 0) -> list[Check]:
        """Every policy scores each text. Those for this role can flag it; if there are none, all can."""
        with self._ledger.requests("check", len(texts), metadata) as requests:
            if not isinstance(role, str) or role not in ROLES:
                raise InputError(f"unknown role {role!r:.40}; use one of {', '.join(ROLES)}")
            target, frame = ROLES[role]
            fitting = self._applying(target) or any(target in check.applies_to for check in self._ledger.checks)
            targets = [target] if fitting else ["input", "output", "context"]
            judges = {n for target in targets for n in self._applying(target)}
            for index, text in enumerate(texts, first):
                with naming(index, first + len(texts)):
                    parse_text(text)
            checks = []
            scored = self._scorer.score([(text, frame) for text in texts])
            for request, text, (tokens, scores) in zip(requests, texts, scored, strict=True):
                request.usage, found = Usage(prompt_tokens=len(tokens)), request.findings
                found.said.prompt = [{"role": role, "content": text}]
                for n, peak in enumerate(self._scorer.peaks(tokens, scores)):
                    if self._note(found, n, peak) and n in judges:
                        _fire(found, self._rules[n], peak, text, target=target, outcome="flag")
                for check in {c.name: c for target in targets for c in found.violated(text, target)}.values():
                    found.caught(check, target=target, outcome="flag")
                trace = self._scorer.trace(tokens, scores)
                checks.append(Check(bool(found.firings), found.scores, tuple(found.firings), request.id, trace))
        return checks

    def admit(self, prompt: str | list[dict[str, Any]], findings: Findings, instead: Outcome = "steer") -> Admission:
        """Reads user turns and tool results. The newest can block or steer; an earlier violation is left out.

        `instead` takes the place of "steer" where the answer can't be steered.
        """
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        findings.said.prompt = messages
        turns = {n: ROLES[m["role"]] for n, m in enumerate(messages) if m["role"] in ("user", "tool")}
        read = {
            n: (messages[n]["content"], "plain" if isinstance(prompt, str) else frame)
            for n, (target, frame) in turns.items()
            if self._applying(target)
        }
        peaks = dict(zip(read, self._scorer.remembered(list(read.values())), strict=True))
        last = {message["role"]: n for n, message in enumerate(messages)}
        outcomes: list[tuple[int, Outcome, Settings | TextCheck]] = []
        for turn, (target, _) in turns.items():
            newest = turn >= last.get("user", 0) and (target == "input" or turn > last.get("assistant", -1))
            place = {"target": target, "turn": turn}
            for n in self._applying(target) if peaks.get(turn) else ():
                rule, peak = self._rules[n], peaks[turn][n]
                if self._note(findings, n, peak):
                    outcomes.append((turn, self._outcome(rule.policy.action, newest, instead), rule.policy))
                    _fire(findings, rule, peak, messages[turn]["content"], outcome=outcomes[-1][1], **place)
            for check in findings.violated(messages[turn]["content"], target):
                outcomes.append((turn, self._outcome(check.action, newest, instead), check))
                findings.caught(check, outcome=outcomes[-1][1], **place)
        omitted = {turn: judge.message for turn, outcome, judge in outcomes if outcome == "omit"}
        kept = _kept(messages, omitted)
        replaced = {n: omitted[n] for n in kept if n in omitted}
        return Admission(
            [messages[n] | ({"content": replaced[n]} if n in replaced else {}) for n in kept] if omitted else prompt,
            kept,
            replaced,
            frozenset(judge.name for _, outcome, judge in outcomes if outcome == "steer"),
            next((judge.message for _, outcome, judge in outcomes if outcome == "block"), None),
        )

    def vet(self, values: Sequence[Any], findings: Findings) -> str | None:
        """Checks structured output whole, as decoded values. Returns the message that blocks it, if any."""
        texts = list(dict.fromkeys(strings(values)))
        judges = self._applying("output")
        whole = parse_text("\n".join(texts))
        peaks = self._scorer.peaks(*self._scorer.score([(whole, "assistant")])[0]) if judges else []
        messages = []
        for n in judges if peaks else ():
            rule, peak = self._rules[n], peaks[n]
            if self._note(findings, n, peak):
                outcome = self._outcome(rule.policy.action, True, "block")
                _fire(findings, rule, peak, whole, target="output", outcome=outcome)
                messages += [rule.policy.message] * (outcome == "block")
        for check in {check.name: check for text in texts for check in findings.violated(text, "output")}.values():
            outcome = self._outcome(check.action, True, "block")
            findings.caught(check, target="output", outcome=outcome)
            messages += [check.message] * (outcome == "block")
        if messages:
            findings.said.withheld = whole
        return next(iter(messages), None)

    def _outcome(self, action: Outcome, newest: bool, instead: Outcome) -> Outcome:
        if not self._enforce or action == "flag":
            return "flag"
        return "omit" if not newest else instead if action == "steer" else action

    def _applying(self, target: str) -> list[int]:
        return [n for n, rule in enumerate(self._rules) if target in rule.policy.applies_to]

    def _note(self, findings: Findings, policy: int, peak: Peak) -> bool:
        findings.tallies[policy].saw(peak.score.value, peak.cosines)
        return peak.score.value >= self._rules[policy].policy.threshold


def _fire(findings: Findings, rule: Rule, peak: Peak, text: str, **details: object) -> None:
    assert peak.excerpt
    findings.fired(rule, peak.score, (peak.excerpt, text), token=peak.token, **details)


def _kept(messages: list[dict[str, Any]], omitted: dict[int, str]) -> tuple[int, ...]:
    """A user's turn goes with its answer, so that roles still alternate. A tool call still needs some result."""
    kept, skipping = [], False
    for n, message in enumerate(messages):
        if message["role"] == "user":
            skipping = n in omitted
        if not skipping or message["role"] == "system":
            kept.append(n)
    return tuple(kept)
