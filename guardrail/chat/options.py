"""What a caller passes in, and the limits on it: texts, prompts, batches and the options of a request."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, TypedDict, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticKnownError

from guardrail.errors import InputError

T = TypeVar("T")
Schema = Mapping[str, Any] | type[BaseModel]


@dataclass(frozen=True)
class Encoded:
    """A prompt that is tokenised already. `prompt` is what the tokens stand for, and gets the input check."""

    tokens: Sequence[int]
    prompt: str | Sequence[Mapping[str, Any]]


Prompt = str | Sequence[Mapping[str, Any]] | Encoded
"""A string is continued as it is; a list of messages is a chat."""

MAX_CHARACTERS = 2_000_000
MAX_MESSAGES = 10_000
MAX_DEPTH = 64
ROLES = ("system", "user", "assistant", "tool")


class OptionArguments(TypedDict, total=False):
    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    structured: bool | Schema | None
    metadata: Mapping[str, Any] | None


class Options(BaseModel):
    """Sampling options left unset come from the model's generation config."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=1)] = 256
    min_new_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...],
        Field(max_length=64),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = ()
    tools: tuple[dict[str, Any], ...] = ()
    structured: bool | Schema = False

    @field_validator(
        "max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed", mode="before"
    )
    @classmethod
    def _no_bool(cls, value: object) -> object:
        if isinstance(value, bool):
            raise PydanticKnownError("float_type")
        return value


def parse_options(defaults: Options, arguments: Mapping[str, Any]) -> Options:
    try:
        options = Options(**dict(defaults) | {name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        mistake = error.errors()[0]
        name = mistake["loc"][0]
        if mistake["type"] == "extra_forbidden":
            raise InputError(f"unknown option '{name}'; use {', '.join(OptionArguments.__annotations__)}") from None
        raise InputError(f"the option '{name}' is not valid: {mistake['msg'].lower()}") from None
    if options.min_new_tokens > options.max_new_tokens:
        raise InputError(f"min_new_tokens is more than max_new_tokens ({options.max_new_tokens})")
    _limit(options.tools, "the tools")
    return options


def parse_text(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"expected a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a text of {len(text):,} characters is past the limit of {MAX_CHARACTERS:,}")
    require_unicode(text)
    return text


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds half of a Unicode surrogate pair, near character {error.start}") from None


def parse_tokens(tokens: object, vocabulary: int) -> list[int]:
    try:
        parsed = [operator.index(token) for token in tokens]  # type: ignore[attr-defined]
    except TypeError:
        raise InputError("tokens must be a list of whole numbers") from None
    if not all(0 <= token < vocabulary for token in parsed):
        raise InputError(f"there is a token that this model lacks; it has 0 to {vocabulary - 1:,}")
    return parsed


def parse_prompt(prompt: object) -> str | list[dict[str, Any]]:
    """The string, or a copy of the messages in which every content is one string."""
    if isinstance(prompt, Encoded):
        prompt = prompt.prompt
    if isinstance(prompt, str):
        return parse_text(prompt)
    if not isinstance(prompt, list | tuple) or not 0 < len(prompt) <= MAX_MESSAGES:
        raise InputError(f"a prompt is a string or a list of 1 to {MAX_MESSAGES:,} messages")
    messages = []
    for index, message in enumerate(prompt):
        # A role that we don't know might be a user's turn that no input policy would read.
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise InputError(f"message {index} must be a dict whose 'role' is one of {', '.join(ROLES)}")
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InputError(f"the 'content' of message {index} must be a string or a list of text parts")
        messages.append({**message, "content": content})
    _limit(messages, "the messages")
    return messages


def require_order(messages: Sequence[Mapping[str, Any]], strict: bool) -> None:
    """Input policies read the user's turns, so no other role may take the user's place.

    `strict` is OpenAI's format, in which a reply can't be continued and a tool's result names its call.
    """
    roles = [message["role"] for message in messages]
    if "system" in roles[roles.count("system") :]:
        raise InputError("under an input policy, a chat can have system and developer messages only at the start")
    if "user" not in roles or (roles[-1] == "assistant" and strict):
        raise InputError("under an input policy, a chat needs a user's turn, and ends with one or a tool's result")
    called: set[str] = set()
    for before, message in pairwise([{"role": "system"}, *messages]):
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            called.update(str(call.get("id")) for call in calls if isinstance(call, Mapping))
        answered = message.get("tool_call_id")
        follows = (
            before["role"] in ("assistant", "tool") if answered is None and not strict else str(answered) in called
        )
        if message["role"] == "tool" and not follows:
            raise InputError("under an input policy, a chat can't hold a tool's result that answers no tool call")


def parse_batch(items: Iterable[T]) -> Iterator[T]:
    """Python would take a string's characters for its items, and a dict's keys."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"a batch is a list, not one {'string' if isinstance(items, str) else type(items).__name__}")
    return iter(items)


@contextmanager
def naming(index: int, count: int) -> Iterator[None]:
    """Says which item a mistake is in, if it is one of several."""
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        raise InputError(f"item {index} of the batch: {error}") from None


def _limit(values: Sequence[Any], what: str) -> None:
    """A chat template may write out any part of these, so every part counts."""
    size, left = 0, [(value, 1) for value in values]
    while left:
        value, depth = left.pop()
        size += len(value) if isinstance(value, str) else 1
        if size > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise InputError(f"{what} are past the limit of {MAX_CHARACTERS:,} characters or {MAX_DEPTH} levels")
        if isinstance(value, str):
            require_unicode(value)
        elif isinstance(value, Mapping | list | tuple):
            left += [(part, depth + 1) for part in ([*value, *value.values()] if isinstance(value, Mapping) else value)]
