"""The request bodies. A field that isn't listed here is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from guardrail.server.errors import ApiError, unsupported

# No policy reads a name or an id, so neither has room for prose.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


def _finite(value: dict[str, Any]) -> dict[str, Any]:
    json.dumps(value, allow_nan=False)
    return value


Object = Annotated[dict[str, Any], AfterValidator(_finite)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    idle: ClassVar[dict[str, object]] = {}
    """Fields that we lack, with the value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if not (value is None or cls._is_idle(name, value))}

    @classmethod
    def _is_idle(cls, name: str, value: object) -> bool:
        # `logprobs: 0` asks for the chosen token's, though it equals False.
        return value is False if name == "logprobs" else value == cls.idle.get(name)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            mistake = error.errors()[0]
            param = ".".join(map(str, mistake["loc"]))[:200]
            if mistake["type"] == "extra_forbidden":
                raise unsupported(param, "is not supported with this value; leave it out") from None
            raise ApiError(400, "invalid_value", f"{param or 'the body'}: {mistake['msg']}", param or None) from None


class Function(Body):
    name: Name
    arguments: str


class ToolCall(Body):
    id: Name
    type: Literal["function"] = "function"
    function: Function
    index: int | None = Field(default=None, exclude=True)


class Message(Body):
    idle: ClassVar[dict[str, object]] = {"annotations": [], "tool_calls": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: Name | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: Name | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        """An upstream then gets exactly the text that was checked."""
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts can be checked")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _only_the_assistant_calls(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.refusal):
            raise ValueError("only an assistant's message has 'tool_calls' or a 'refusal'")
        return self

    def plain(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"refusal"})
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": self.content or self.refusal or ""}


class StreamOptions(Body):
    idle: ClassVar[dict[str, object]] = {"include_obfuscation": False}

    include_usage: bool = False


class Generation(Body):
    idle: ClassVar[dict[str, object]] = {
        "n": 1,
        "best_of": 1,
        "top_logprobs": 0,
        "echo": False,
        "suffix": "",
        "store": False,
        "logit_bias": {},
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "modalities": ["text"],
        "service_tier": "auto",
        "response_format": {"type": "text"},
        "tools": [],
        "stop": [],
    }
    upstream_only: ClassVar[tuple[str, ...]] = (
        "frequency_penalty",
        "presence_penalty",
        "logit_bias",
        "response_format",
        "reasoning_effort",
    )

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    response_format: Object | None = None
    reasoning_effort: str | None = None


class Completion(Generation):
    prompt: str

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_text(cls, prompt: Any) -> Any:
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(prompt, str):
            raise ValueError("send one string a request, not several prompts or token ids")
        return prompt


class Moderation(Body):
    input: Annotated[list[str], Field(min_length=1, max_length=256)]
    model: str | None = None
    role: Literal["user", "assistant", "context"] = "user"

    @field_validator("input", mode="before")
    @classmethod
    def _listed(cls, texts: Any) -> Any:
        if not isinstance(texts, list):
            return [texts]
        return [t.get("text") if isinstance(t, dict) and t.get("type") == "text" else t for t in texts]
