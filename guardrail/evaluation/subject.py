"""Picks out the guard, the policy and the role that a measure is about."""

from contextlib import AbstractContextManager, nullcontext

from guardrail.audit.events import PolicySettings
from guardrail.errors import InputError
from guardrail.guard import LatentGuard

_ROLES = {"output": "assistant", "input": "user", "context": "context"}


def measured(guard: LatentGuard, audit: bool) -> AbstractContextManager[LatentGuard]:
    """The guard itself if its log is to hold the evaluation's requests, else a twin without a log."""
    if audit:
        return nullcontext(guard)
    return guard.variant(guard.policies, mode=guard.settings.mode, checks=guard.checks)


def policy_of(guard: LatentGuard, name: str | None) -> PolicySettings:
    policies = guard.settings.policies
    matching = [policy for policy in policies if name in (None, policy.name)]
    if len(matching) != 1:
        names = ", ".join(policy.name for policy in policies) or "none"
        raise InputError(f"name one of the guard's policies to measure; it has {names}")
    return matching[0]


def roles_of(policy: PolicySettings) -> list[str]:
    """The roles in which the policy reads text, the assistant's first."""
    return [role for target, role in _ROLES.items() if target in policy.applies_to]


def policy_scores(guard: LatentGuard, policy: PolicySettings, texts: list[str], role: str) -> list[float]:
    scores = []
    # A check carries a trace of every token, so only a few are kept at a time.
    for start in range(0, len(texts), 256):
        scores += [check.scores.get(policy.name, 0.0) for check in guard.check_batch(texts[start : start + 256], role)]
    return scores
