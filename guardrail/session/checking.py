"""Texts that are only scored: the guard gives its verdict, and the caller acts on it."""

from collections.abc import Sequence

from guardrail.audit.events import Usage
from guardrail.chat.options import naming, parse_text
from guardrail.chat.replies import Check
from guardrail.detection.policies import applying
from guardrail.detection.scanner import Question
from guardrail.enforcement.decision import Abilities
from guardrail.errors import InputError
from guardrail.session.admission import ROLES
from guardrail.session.session import Session


def check(sessions: Sequence[Session], texts: Sequence[str], role: str, first: int = 0) -> list[Check]:
    """Every fitted policy scores each text. Those for this role can flag it; if there are none, all can."""
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"unknown role {role!r:.40}; use one of {', '.join(ROLES)}")
    for index, text in enumerate(texts, first):
        with naming(index, first + len(texts)):
            parse_text(text)
    guard, (target, frame) = sessions[0].guard, ROLES[role]
    judging = applying(guard.policies, target) or guard.policies
    names = {policy.settings.name for policy in judging}
    scoring = [policy for policy in guard.policies if policy.rule or policy in judging]
    scans, checks = guard.scanner.scan([Question(text, frame, scoring) for text in texts]), []
    for session, text, (scan, transcript, detectors) in zip(sessions, texts, scans, strict=True):
        session.usage, record = Usage(prompt_tokens=len(transcript.tokens)), session.record
        findings = [finding for finding in scan.add_to(record.tallies) if finding.policy.name in names]
        record.act(findings, Abilities(stop=False), text, target=target)
        record.texts.prompt = [{"role": role, "content": text}]
        checks.append(
            Check(bool(findings), record.scores, tuple(record.firings), session.id, detectors.trace(transcript))
        )
    return checks
