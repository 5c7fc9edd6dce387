"""The parts of an upstream's answer that we read. Any other, such as reasoning, is dropped here."""

from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator


def _or_none(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


# These leave unchecked, so one with room for prose is dropped.
Label = Annotated[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/@+=-]{1,256}$")] | None, WrapValidator(_or_none)]


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class Call(BaseModel):
    index: int | None = None
    id: Label = None
    function: Function = Function()


class Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = None


class Choice(BaseModel):
    delta: Delta = Field(default=Delta(), validation_alias=AliasChoices("delta", "message"))
    text: str | None = None
    finish_reason: str | None = None


class Details(BaseModel):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    audio_tokens: int | None = None
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Event(BaseModel):
    """A chunk of a stream, or a whole answer."""

    id: Label = None
    model: Label = None
    system_fingerprint: Label = None
    created: int | None = None
    choices: Annotated[list[Choice], Field(max_length=1)] = []
    usage: Usage | None = None
    error: None = None


class Model(BaseModel):
    id: Label = None
    created: int | None = None
    owned_by: Label = None


class Models(BaseModel):
    data: list[Model]
