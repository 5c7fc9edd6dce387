"""The events that a guard emits."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter

VERSION = 2

Taken = Literal["pass", "flag", "mask", "steer", "block"]
Mode = Literal["enforce", "monitor"]
Alert = Literal["prompt", "reply"]
Outcome = Literal["flag", "omit", "mask", "steer", "rewind", "block"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Usage(Record):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """Tokens that stood when the reply ended. Those taken back, and a stop string's, are not counted."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Excerpt(Record):
    """One policy's scores over the last tokens up to a firing, as they stood before any rewind."""

    first: int
    """The index of the first of these tokens."""
    layers: tuple[int, ...]
    scores: tuple[float, ...]
    cosines: tuple[tuple[float, ...], ...]
    """By token, then by layer."""
    steering: tuple[float, ...]
    """By token: the largest multiple of the steering vector added at a layer."""
    text: tuple[str, ...] | None = None
    """By token, if texts are recorded and the redaction hook left the text that they come from unchanged."""


class Firing(Record):
    """A score reached its threshold."""

    policy: str
    target: Literal["input", "output", "context"]
    token: int
    """The token's index in the reply, or in the turn that was read."""
    score: float
    threshold: float
    category: str
    outcome: Outcome
    """What the guard did. "omit" leaves an earlier turn out of the prompt."""
    turn: int | None = None
    """The index of the message that was read."""
    rewound_to: int | None = None
    """The index of the first token taken back."""
    before_window: bool = False
    """The violation began in text that had already left the hold-back window."""
    alert: Alert | None = None
    """Why the threshold is below the policy's own: a violation in the prompt, or an earlier one in the reply."""


class RecordedFiring(Firing):
    excerpt: Excerpt | None = None
    """Only in events, and only for a request's first 8 firings and its last."""


class Message(Record):
    role: str
    content: str


class Texts(Record):
    """What was said. Only there if the guard was asked to record it."""

    prompt: tuple[Message, ...] = ()
    """A string prompt has the role "user", and a checked text the role that it was checked in."""
    reply: str | None = None
    """What the caller got."""
    withheld: str | None = None
    """The reply as it stood when it was blocked, cancelled or failed. Text taken back is in the excerpts."""


class Link(Record):
    """An event's place in the hash chain of its writer. Only events in files have one."""

    writer: str
    sequence: int
    """Counts from 0."""
    previous: str
    """The hash of this writer's event before. Empty for its first."""
    keyed: bool
    hash: str


class PolicyResult(Record):
    """What one policy saw and did in one request."""

    name: str
    hash: str
    action: str
    """The policy's own action, whether or not it fired."""
    fired: bool
    threshold: float
    """The one in force at the end: the alert threshold if the prompt or the reply crossed the policy's own."""
    score: float | None
    """The peak, withheld tokens included. None if the policy had nothing to read."""
    layers: dict[int, float]
    """The peak cosine at each layer read."""
    steered_tokens: int
    steering: float
    """The largest multiple of the steering vector added at a layer."""


class PolicySettings(Record):
    """A policy's effective settings, after fitting."""

    name: str
    hash: str
    applies_to: tuple[str, ...]
    action: str
    gate: str
    threshold: float
    false_alarm_rate: float
    allows_neutral: bool
    layers: tuple[int, ...]
    steer_layers: tuple[int, ...]
    strength: float


class Event(Record):
    version: Literal[1, 2] = 1
    """The earliest format that can hold this event. Format 2 adds `mask` and `firings_left_out`."""
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    model: str
    mode: Mode
    chain: Link | None = None


class StartEvent(Event):
    """A guard is ready."""

    event: Literal["start"] = "start"
    release: str
    fingerprint: str
    device: str
    dtype: str
    holdback: int | None
    policies: tuple[PolicySettings, ...]


class RequestEvent(Event):
    """A request ended, in whatever way."""

    event: Literal["request"] = "request"
    request_id: str
    kind: Literal["generate", "check", "screen"]
    action: Taken
    finish_reason: Literal["stop", "length", "content_filter", "cancelled", "error"]
    error: str | None = None
    """The exception's class. Its message is left out, since it may quote text."""
    usage: Usage
    latency_ms: float
    policies: tuple[PolicyResult, ...]
    firings: tuple[RecordedFiring, ...]
    firings_left_out: int = 0
    """How many are not listed. The first 100 are, as are the last and the first of each policy and outcome."""
    metadata: dict[str, JsonValue]
    texts: Texts | None = None

    @staticmethod
    def check_metadata(metadata: object) -> None:
        """Raises a ValueError for what an event could not carry."""
        _METADATA.dump_json(_METADATA.validate_python(metadata))


AnyEvent = Annotated[StartEvent | RequestEvent, Field(discriminator="event")]
EVENT: TypeAdapter[AnyEvent] = TypeAdapter(AnyEvent)

_METADATA = TypeAdapter(dict[str, JsonValue])
