"""Texts that are only scored: the guard gives its verdict, and the caller acts on it."""

import asyncio
from collections.abc import Sequence

from guardrail.audit.events import Usage
from guardrail.chat.options import naming, parse_text
from guardrail.chat.replies import Check
from guardrail.detection.policies import applying
from guardrail.detection.scanner import ScanJob
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.masks import Masks
from guardrail.enforcement.traces import trace
from guardrail.errors import InputError
from guardrail.session.admission import ROLES
from guardrail.session.session import Session, serving
from guardrail.worker import spawn


def check(sessions: Sequence[Session], texts: Sequence[str], role: str, metadata: object, first: int) -> list[Check]:
    with serving(sessions, metadata):
        return _judge(sessions, texts, role, first)


async def acheck(session: Session, text: str, role: str, metadata: object) -> Check:
    job = asyncio.wrap_future(spawn(lambda: check([session], [text], role, metadata, 0)))
    job.add_done_callback(asyncio.Future.exception)  # a caller who has left doesn't hear of it
    try:
        return (await asyncio.shield(job))[0]
    except asyncio.CancelledError:
        session.cancelled = True
        await asyncio.wait([job])
        raise


def _judge(sessions: Sequence[Session], texts: Sequence[str], role: str, first: int) -> list[Check]:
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
    scans, checks = guard.scanner.scan([ScanJob(text, frame, scoring) for text in texts], sessions[0].caller), []
    for session, text, (scan, transcript, detectors) in zip(sessions, texts, scans, strict=True):
        session.usage, record = Usage(prompt_tokens=len(transcript.tokens)), session.record
        findings = [finding for finding in scan.add_to(record.tallies) if finding.policy.name in names]
        masks = Masks(record.act(findings, Abilities(stop=False), text, target=target))
        record.texts.prompt = [{"role": role, "content": (masked := masks.apply(text))}]
        steps = trace(transcript, masks, detectors.scorers, guard.engine.renderer.continuation)
        checks.append(Check(bool(findings), record.scores, tuple(record.firings), session.id, steps, masked))
    return checks
