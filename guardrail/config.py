"""What a guard is told beside its model and policies. It is checked before any model is loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from pydantic import ByteSize, TypeAdapter, ValidationError

from guardrail.audit.events import Mode
from guardrail.audit.log import Audit
from guardrail.audit.recording import Redact
from guardrail.detection.checks import CheckSource
from guardrail.errors import InputError

HOLDBACK = 12
HOLDBACK_WITH_CHECKS = 64  # a card number alone can be 19 tokens


class GuardArguments(TypedDict, total=False):
    audit: Audit
    mode: Mode
    holdback: int | Literal["auto"] | None
    checks: Sequence[CheckSource]
    record_text: bool
    redact: Redact | None
    kv_cache_size: int | str | None
    cuda_graphs: bool


@dataclass(frozen=True)
class Arguments:
    audit: Audit = None
    mode: Mode = "enforce"
    holdback: int | Literal["auto"] | None = "auto"
    checks: Sequence[CheckSource] = ()
    record_text: bool = False
    redact: Redact | None = None
    kv_cache_size: int | str | None = None
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise InputError(f"unknown mode {self.mode!r:.40}; use 'enforce' or 'monitor'")
        if self.holdback not in ("auto", None) and not (type(self.holdback) is int and self.holdback >= 0):
            raise InputError("'holdback' must be a number of tokens, or None for the whole reply")
        if not isinstance(self.checks, list | tuple):
            raise InputError("'checks' must be a list of functions or TextChecks")
        if not isinstance(self.record_text, bool):  # "false" would record
            raise InputError("'record_text' must be True or False")
        if self.redact is not None and not (self.record_text and callable(self.redact)):
            raise InputError("'redact' is a function of one text, with nothing to redact without record_text=True")
        if not isinstance(self.cuda_graphs, bool):
            raise InputError("'cuda_graphs' must be True or False")
        _ = self.cache_bytes

    @property
    def cache_bytes(self) -> int | None:
        if self.kv_cache_size is None:
            return None
        with suppress(ValidationError):
            if (size := TypeAdapter(ByteSize).validate_python(self.kv_cache_size)) > 1:
                return int(size)
        raise InputError(f"'kv_cache_size' can't be {self.kv_cache_size!r:.40}; give bytes, or a size such as '8GiB'")

    @property
    def held(self) -> int | None:
        if self.holdback == "auto":
            return HOLDBACK_WITH_CHECKS if self.checks else HOLDBACK
        return self.holdback

    @property
    def recorder(self) -> Redact | None:
        """What a text passes through on its way to the log, or None if it doesn't go there."""
        return (self.redact or str) if self.record_text else None
