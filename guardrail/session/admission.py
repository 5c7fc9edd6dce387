"""The input check: which turns of a prompt the policies read, and what may then go on to a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from guardrail.chat.options import require_order
from guardrail.chat.replies import Admission
from guardrail.detection.policies import applying
from guardrail.detection.scanner import Question
from guardrail.enforcement.decision import Abilities
from guardrail.session.session import Session

ROLES = {
    "user": ("input", "user"),
    "assistant": ("output", "assistant"),
    "context": ("context", "plain"),
    "tool": ("context", "plain"),
}
"""By role: the policies' target, and the frame in which the text is read."""


def admit(session: Session, prompt: str | list[dict[str, Any]], can: Abilities) -> Admission:
    """Reads user turns and tool results. The newest can block or steer; an earlier violation is left out."""
    record, guard = session.record, session.guard
    record.texts.prompt = messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    roles = [message["role"] for message in messages]
    last = {role: n for n, role in enumerate(roles)}
    turns = [(n, *ROLES[role]) for n, role in enumerate(roles) if role in ("user", "tool")]
    if roles[-1] == "assistant":  # the caller has written the start of the reply, so it is input too
        turns.append((len(roles) - 1, *ROLES["user"]))
    turns = [(n, target, frame) for n, target, frame in turns if applying(guard.policies, target)]
    questions = [Question(messages[n]["content"], frame, applying(guard.policies, to)) for n, to, frame in turns]
    omitted: dict[int, str] = {}
    steered: set[str] = set()
    for (n, target, _), scan in zip(turns, guard.scanner.remembered(questions), strict=True):
        newest = n >= last.get("user", 0) and (target == "input" or n > last.get("assistant", -1))
        findings, text = scan.add_to(record.tallies), messages[n]["content"]
        decided = record.act(findings, replace(can, newest=newest), text, target=target, turn=n)
        steered.update(finding.policy.name for finding, outcome in decided if outcome == "steer")
        if policy := record.foremost([finding.policy for finding, outcome in decided if outcome == "omit"]):
            omitted[n] = policy.message
    # A lone tool result is a document to screen, and no chat.
    if guard.enforces_input and not record.blocker and (session.kind, roles) != ("screen", ["tool"]):
        require_order(messages, may_continue=True)
    kept = _kept(roles, omitted)
    replaced = {n: omitted[n] for n in kept if n in omitted}
    changed = [messages[n] | ({"content": replaced[n]} if n in replaced else {}) for n in kept]
    return Admission(changed if omitted else prompt, kept, replaced, frozenset(steered), session.block_message)


def _kept(roles: Sequence[str], omitted: dict[int, str]) -> tuple[int, ...]:
    """A user's turn goes with its answer, so that roles still alternate. A tool call still needs some result."""
    kept, skipping = [], False
    for n, role in enumerate(roles):
        if role == "user":
            skipping = n in omitted
        if not skipping or role == "system":
            kept.append(n)
    return tuple(kept)
