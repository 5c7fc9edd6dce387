"""What the wrappers share: running LangChain code out of the caller's sight, and reading what goes in and out."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from pydantic import ValidationError

from guardrail import Admission, CutOff, InputError, LatentGuard, Reply
from guardrail.chat.options import Prompt
from guardrail.chat.structured import Calls
from guardrail.session.screening import AsyncSource, Source

from .messages import VERDICT, M, verdict

_CALLS = ("function_call", "tool_call", "tool_call_chunk", "invalid_tool_call")  # as keys, and as types of block
_MEDIA = ("image", "audio", "video", "file")
_BOOKKEEPING = ("type", "id", "index", "extras")
_WRITTEN_BY_THE_MODEL = ("refusal", "function_call", "parsed", "audio", "reasoning_content")


def quiet(config: RunnableConfig | None = None) -> RunnableConfig:
    """The config without the two ways by which unchecked text would reach the caller."""
    config = ensure_config(config)
    # A nested graph writes its updates straight to the stream of its parent.
    configurable = {key: value for key, value in config["configurable"].items() if key != "__pregel_stream"}
    return {**config, "callbacks": [], "configurable": configurable}


@contextmanager
def inheriting(config: RunnableConfig) -> Iterator[None]:
    """Passing a config is not enough: graphs, and calls that are given none, take the callbacks from the context."""
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def audit_metadata(config: RunnableConfig | None = None) -> dict[str, Any]:
    config = ensure_config(config)
    run_id = getattr(config.get("callbacks"), "parent_run_id", None)
    # LangGraph adds its own objects, which the audit log can't hold.
    plain = {key: value for key, value in config["metadata"].items() if isinstance(value, str | int | float)}
    return plain | ({"tags": config["tags"]} if config["tags"] else {}) | ({"run_id": str(run_id)} if run_id else {})


def admitted(messages: Sequence[M], admission: Admission) -> list[M]:
    return [
        messages[n].model_copy(update={"content": admission.replaced[n]}) if n in admission.replaced else messages[n]
        for n in admission.kept
    ]


def beside_text(message: BaseMessage) -> list[Any]:
    """All that a model wrote in a message apart from its text: tool calls, reasoning, citations."""
    values: list[Any] = []
    called = Calls()
    for key in _WRITTEN_BY_THE_MODEL:
        (called if key in _CALLS else values).append(message.additional_kwargs.get(key))
    for block in message.content_blocks:
        if block["type"] in _MEDIA:
            raise InputError(f"the guard can't read the {block['type']} in this message")
        skipped = (*_BOOKKEEPING, "text") if block["type"] == "text" else _BOOKKEEPING
        (called if block["type"] in _CALLS else values).extend(own for key, own in block.items() if key not in skipped)
    # Which calls the blocks show depends on the provider; these are the ones that would run.
    calls = [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []
    called += [value for call in calls for value in (call["name"], call["args"]) if value not in called]
    return [value for value in (*values, Calls(filter(None, called))) if value]


def cut_off(messages: Sequence[Any]) -> list[CutOff]:
    """Tells the guard if a model stopped at its token limit."""
    notes = [message.response_metadata for message in messages if isinstance(message, BaseMessage)]
    return [CutOff()] * any(
        own.get("finish_reason") == "length" or own.get("stop_reason") == "max_tokens" for own in notes
    )


def with_verdict(message: M, reply: Reply) -> M:
    # There is room for one verdict, and a pass must not hide what an inner guard did.
    if reply.action == "pass" and message.response_metadata.get(VERDICT, {}).get("action", "pass") != "pass":
        return message
    return message.model_copy(update={"response_metadata": message.response_metadata | verdict(reply)})


def refusal(reply: Reply, withheld: BaseMessage | None = None) -> AIMessage:
    """Takes the place of a message, and keeps only the fields of it that can't hold its text."""
    message = AIMessage(reply.text, response_metadata=verdict(reply) | {"finish_reason": reply.finish_reason})
    if isinstance(withheld, AIMessage):
        message.id, message.name, message.usage_metadata = withheld.id, withheld.name, withheld.usage_metadata
        if "model_name" in withheld.response_metadata:
            message.response_metadata["model_name"] = withheld.response_metadata["model_name"]
    return message


def parser_error_text(error: Exception) -> list[Any]:
    """A parser's error quotes the model, so it is checked like an output."""
    if isinstance(error, ValidationError):
        # Its message shortens the input, but the error carries all of it.
        return [error.json(include_url=False), str(error)]
    message = getattr(error, "ai_message", None)
    return [str(error), getattr(error, "llm_output", None), *([message.text, *beside_text(message)] if message else [])]


def outcome(guard: LatentGuard, source: Source, prompt: Prompt, metadata: Mapping[str, Any]) -> Reply:
    return next(chunk.reply for chunk in list(guard.screen(source, prompt, metadata)) if chunk.reply)


async def aoutcome(guard: LatentGuard, source: AsyncSource, prompt: Prompt, metadata: Mapping[str, Any]) -> Reply:
    replies = [chunk.reply async for chunk in guard.ascreen(source, prompt, metadata) if chunk.reply]
    return replies[0]


class ContextText:
    """A document or a tool's result. As a lone tool message, it is judged by `context` policies, with their actions."""

    reply: Reply

    def __init__(self, content: Any) -> None:
        self._prompt = [{"role": "tool", "content": content}]
        self.replacement: str | None = None
        """What a model may get in its place, unless it is blocked or may go on as it is."""

    def screen(self, guard: LatentGuard, metadata: Mapping[str, Any]) -> Self:
        self.reply = outcome(guard, self._note, self._prompt, metadata)
        return self

    async def ascreen(self, guard: LatentGuard, metadata: Mapping[str, Any]) -> Self:
        async def source(admission: Admission) -> AsyncIterator[str]:
            for text in self._note(admission):
                yield text

        self.reply = await aoutcome(guard, source, self._prompt, metadata)
        return self

    def _note(self, admission: Admission) -> list[str]:
        self.replacement = admission.replaced.get(0)
        return []


def blocked(reply: Reply) -> bool:
    return reply.finish_reason == "content_filter"
