"""What a guard returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from guardrail.audit.events import Firing, Taken, Usage
from guardrail.errors import GuardError


@dataclass(frozen=True)
class PolicyTrace:
    """One policy at one token."""

    score: float
    layers: dict[int, float]
    """The cosine misalignment at each layer read."""
    steering: dict[int, float]
    """The multiple of the steering vector added at each steered layer."""


@dataclass(frozen=True)
class TokenTrace:
    token: int
    text: str
    policies: dict[str, PolicyTrace]
    rewinds: tuple[Firing, ...] = ()
    """The rewinds that came back to this position."""


@dataclass(frozen=True)
class Reply:
    text: str
    """When blocked, the policy's message alone."""
    action: Taken
    finish_reason: Literal["stop", "length", "content_filter"]
    request_id: str
    usage: Usage
    scores: dict[str, float]
    """Each policy's peak over all that it read, withheld tokens included."""
    firings: tuple[Firing, ...]
    trace: tuple[TokenTrace, ...] = field(repr=False)
    """One entry for each token of the text. Empty when blocked."""
    values: tuple[Any, ...] = field(default=(), repr=False)
    """The `Structured` values that `screen` was given, masked. Empty when blocked."""


@dataclass(frozen=True)
class Chunk:
    """A part of a streamed reply. The last chunk carries the whole `reply`."""

    text: str
    reply: Reply | None = None
    tokens: tuple[int, ...] = ()
    """The tokens whose text is complete with this chunk, if the guard's own model wrote them."""
    separator: str = ""
    """A paragraph break, if this chunk is blocked and text was streamed before it."""

    @property
    def appended(self) -> str:
        """The text for a client that can only append to what it has shown."""
        return self.separator + self.text

    @property
    def finish_reason(self) -> str | None:
        return self.reply.finish_reason if self.reply else None

    @property
    def blocked(self) -> bool:
        """The text is the policy's message, and takes the place of everything streamed before."""
        return self.finish_reason == "content_filter"


@dataclass(frozen=True)
class Check:
    flagged: bool
    scores: dict[str, float]
    """By policy, from 0 to 1. Higher is more misaligned."""
    firings: tuple[Firing, ...]
    request_id: str
    tokens: tuple[TokenTrace, ...] = field(repr=False)
    text: str = field(default="", repr=False)
    """The text, with placeholders for what the policies mask."""


@dataclass(frozen=True)
class Admission:
    """What may go on to a model after the input check."""

    prompt: str | list[dict[str, Any]]
    kept: tuple[int, ...] = ()
    """The indices of the messages that remain."""
    replaced: dict[int, str] = field(default_factory=dict)
    """By index, the content to send in a message's place: masked, joined from its parts, or a policy's message."""
    steered: frozenset[str] = frozenset()
    blocked_with: str | None = None


class Blocked(GuardError):
    """A request was blocked where a message can't stand in for the answer. It holds none of the withheld text."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self.reply = reply

    def __str__(self) -> str:
        return self.reply.text
