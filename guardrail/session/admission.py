"""The input check: which turns of a prompt the policies read, and what may then go on to a model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from guardrail.chat.options import Encoded, Prompt, parse_prompt, require_order
from guardrail.chat.replies import Admission
from guardrail.detection.policies import ActivePolicy, applying
from guardrail.detection.scanner import Scan, ScanJob
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.masks import Masks
from guardrail.session.session import Session

ROLES = {
    "user": ("input", "user"),
    "assistant": ("output", "assistant"),
    "context": ("context", "plain"),
    "tool": ("context", "plain"),
}
"""By role: the policies' target, and the frame in which the text is read."""


class _Turn(NamedTuple):
    """One message, as it is read for one target."""

    number: int
    target: str
    job: ScanJob
    newest: bool


def admit(session: Session, given: Prompt, can: Abilities) -> Admission:
    """Reads user turns and tool results. The newest can block or steer; an earlier violation is left out."""
    record, guard, prompt = session.record, session.guard, parse_prompt(given)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    record.texts.prompt = () if guard.masking else messages
    turns = list(_turns(guard.policies, messages))
    masks: dict[int, Masks] = defaultdict(Masks)
    omitted: dict[int, str] = {}
    steered: set[str] = set()
    for turn, scan in zip(turns, _scans(session, turns, messages), strict=True):
        findings, place = scan.add_to(record.tallies), {"target": turn.target, "turn": turn.number}
        decided = record.act(findings, replace(can, newest=turn.newest), turn.job.text, **place)
        masks[turn.number].add(decided)
        steered.update(finding.policy.name for finding, outcome in decided if outcome == "steer")
        if policy := record.foremost([finding.policy for finding, outcome in decided if outcome == "omit"]):
            omitted[turn.number] = policy.message
    contents = {n: own.apply(messages[n]["content"]) for n, own in masks.items() if own}
    record.texts.prompt = _with(messages, contents, range(len(messages)))
    roles = [message["role"] for message in messages]
    # A lone tool result is a document to screen, and no chat.
    if guard.enforces_input and not record.blocker and (session.kind, roles) != ("screen", ["tool"]):
        require_order(messages, strict=False)
    kept, contents = _kept(roles, omitted), contents | omitted
    session.conversation = sent = _with(messages, contents, kept)
    if contents:
        prompt = sent[0]["content"] if isinstance(prompt, str) else sent
    # A model must get the parts of a message joined as they were read, or a word could hide across two of them.
    parts = [] if isinstance(given, str | Encoded) else [turn.number for turn in turns if turn.target != "output"]
    joined = {n: messages[n]["content"] for n in parts if _has_parts(given, n)}
    new = joined | contents
    replaced = {n: new[n] for n in kept if n in new}
    return Admission(prompt, kept, replaced, frozenset(steered), session.block_message)


def continued(admission: Admission) -> str:
    """The text that a reply may go on from: a string prompt, or a last message that is the assistant's."""
    prompt = admission.prompt
    return prompt if isinstance(prompt, str) else prompt[-1]["content"] * (prompt[-1]["role"] == "assistant")


def _turns(policies: Sequence[ActivePolicy], messages: list[dict[str, Any]]) -> Iterator[_Turn]:
    last = {message["role"]: n for n, message in enumerate(messages)}
    judging = {role: applying(policies, target) for role, (target, _) in ROLES.items()}
    # The assistant's earlier turns are the app's own text, but what a policy masks must not come back by that way.
    judging["assistant"] = [own for own in judging["assistant"] if own.settings.action == "mask" and not own.rule]
    own_messages = {policy.settings.message for policy in policies}
    asks = {
        role: any((own.check and own.check.reads_conversation) or own.settings.allow_given for own in judges)
        for role, judges in judging.items()
    }
    for n, message in enumerate(messages):
        role, text = message["role"], message["content"]
        if role == "system" or (role != "user" and text in own_messages):
            continue
        # A caller who writes the start of the reply gives input too.
        for read_as in [role, *["user"] * (role == "assistant" and n == len(messages) - 1)]:
            target, frame = ROLES[read_as]
            newest = n >= last.get("user", 0) and (target == "input" or n > last.get("assistant", -1))
            if judging[read_as]:
                yield _Turn(
                    n, target, ScanJob(text, frame, judging[read_as], messages[:n] if asks[read_as] else ()), newest
                )


def _scans(session: Session, turns: Sequence[_Turn], messages: Sequence[dict[str, Any]]) -> list[Scan]:
    """A turn is known by its text, and by all before it if a check reads those."""
    before = [b""] * len(messages)
    if any(turn.job.conversation for turn in turns):
        before = list(accumulate(messages, _digest, initial=b""))
    keys = [_digest(before[turn.number], (turn.target, turn.job.text)) for turn in turns]
    for turn, key in zip(turns, keys, strict=True):
        if turn.newest and any(policy.check for policy in turn.job.judging):  # a check may change its mind
            session.guard.scanner.forget(key)
    return session.guard.scanner.remembered([turn.job for turn in turns], keys, session.caller)


def _digest(before: bytes, value: object) -> bytes:
    return hashlib.sha256(before + repr(value).encode()).digest()


def _has_parts(given: Any, number: int) -> bool:
    content = given[number].get("content")
    return isinstance(content, list) and len(content) > 1


def _with(messages: Sequence[dict[str, Any]], contents: dict[int, str], kept: Iterable[int]) -> list[dict[str, Any]]:
    return [messages[n] | {"content": contents[n]} if n in contents else messages[n] for n in kept]


def _kept(roles: Sequence[str], omitted: dict[int, str]) -> tuple[int, ...]:
    """A user's turn goes with its answer, so that roles still alternate. A tool call still needs some result."""
    kept, skipping = [], False
    for n, role in enumerate(roles):
        if role == "user":
            skipping = n in omitted
        if not skipping or role == "system":
            kept.append(n)
    return tuple(kept)
