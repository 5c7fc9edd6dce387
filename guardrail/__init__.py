"""LatentGuard: guardrails that read a language model's hidden states."""

from typing import TYPE_CHECKING

from guardrail.chat.options import Encoded
from guardrail.chat.replies import Admission, Blocked, Check, Chunk, Reply
from guardrail.chat.structured import CutOff, Structured
from guardrail.detection.checks import TextCheck
from guardrail.errors import AuditError, GuardError, InputError, ModelError, PolicyError
from guardrail.policy.loading import load_policy
from guardrail.policy.schema import Policy

if TYPE_CHECKING:
    from guardrail.guard import LatentGuard
    from guardrail.thesis.classifier import TokenClassifier

__all__ = [
    "Admission",
    "AuditError",
    "Blocked",
    "Check",
    "Chunk",
    "CutOff",
    "Encoded",
    "GuardError",
    "InputError",
    "LatentGuard",
    "ModelError",
    "Policy",
    "PolicyError",
    "Reply",
    "Structured",
    "TextCheck",
    "TokenClassifier",
    "load_policy",
]


def __getattr__(name: str) -> object:
    # The guard brings in torch, which takes seconds. Policies and audit logs don't need it.
    if name == "LatentGuard":
        from guardrail.guard import LatentGuard

        return LatentGuard
    if name == "TokenClassifier":
        from guardrail.thesis.classifier import TokenClassifier

        return TokenClassifier
    raise AttributeError(f"module 'guardrail' has no attribute '{name}'")
