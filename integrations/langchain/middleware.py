"""A guard for agents made by `create_agent`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import StructuredOutputError
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from guardrail import Admission, Blocked, InputError, LatentGuard, Reply, Structured
from guardrail.session.screening import Item

from . import wrapping
from .messages import to_prompt, with_text
from .wrapping import ContextText, aoutcome, audit_metadata, blocked, inheriting, outcome, quiet

ToolResult = ToolMessage | Command[Any]


class GuardMiddleware(AgentMiddleware):
    """Checks an agent's user input, model output, tool-call arguments and tool results.

    A blocked model call ends the run with the policy's message, or raises `Blocked` if the agent has a
    `response_format`. A blocked tool result is replaced by the policy's message, and the agent goes on.
    """

    def __init__(self, guard: LatentGuard) -> None:
        self.guard = guard

    def wrap_model_call(self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]) -> ModelResponse:
        call = _ModelCall(request)

        def source(admission: Admission) -> Iterator[Item]:
            with call.running():
                call.response = handler(call.admitted(admission))
            yield from call.written()

        return call.result(outcome(self.guard, source, to_prompt(request.messages), audit_metadata()))

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        call = _ModelCall(request)

        async def source(admission: Admission) -> AsyncIterator[Item]:
            with call.running():
                call.response = await handler(call.admitted(admission))
            for item in call.written():
                yield item

        return call.result(await aoutcome(self.guard, source, to_prompt(request.messages), audit_metadata()))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]) -> ToolResult:
        with _quiet_tool(request):
            result = handler(request)
        messages, metadata = _messages(result), audit_metadata()
        return _checked(result, messages, [_context(m).screen(self.guard, metadata) for m in messages])

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        with _quiet_tool(request):
            result = await handler(request)
        messages, metadata = _messages(result), audit_metadata()
        return _checked(result, messages, [await _context(m).ascreen(self.guard, metadata) for m in messages])


class _ModelCall:
    """Keeps back the model's response, or the error that quotes it, until the guard has decided."""

    def __init__(self, request: ModelRequest) -> None:
        self.request, self.config = request, quiet()
        self.response = ModelResponse(result=[])
        self.error: Exception | None = None

    def admitted(self, admission: Admission) -> ModelRequest:
        return self.request.override(messages=wrapping.admitted(self.request.messages, admission))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with inheriting(self.config):
                yield
        except StructuredOutputError as error:
            self.error = error

    def written(self) -> Iterator[Item]:
        values = wrapping.parser_error_text(self.error) if self.error else []
        for message in self.response.result:
            if isinstance(message, AIMessage):
                yield str(message.text)
                values += wrapping.beside_text(message)
        yield Structured(values)
        yield Structured(self.response.structured_response, editable=True)
        yield from wrapping.cut_off(self.response.result)

    def result(self, reply: Reply) -> ModelResponse:
        messages = self.response.result
        if blocked(reply):
            if self.request.response_format is not None:
                raise Blocked(reply)
            return ModelResponse(result=[wrapping.refusal(reply, messages[0] if messages else None)])
        if self.error:
            raise self.error
        written = [n for n, message in enumerate(messages) if isinstance(message, AIMessage)]
        masked, checked = reply.text != "".join(str(messages[n].text) for n in written), list(messages)
        for n in written:
            message = with_text(messages[n], reply.text * (n == written[0])) if masked else messages[n]
            checked[n] = wrapping.with_verdict(message, reply)
        return replace(self.response, result=checked, structured_response=reply.values[1])


@contextmanager
def _quiet_tool(request: ToolCallRequest) -> Iterator[None]:
    # The tool node calls the tool with this very dict, whatever request it is handed, so a copy would do nothing.
    config = request.runtime.config
    original = config.copy()
    config.update(quiet(config))
    try:
        with inheriting(config):
            yield
    finally:
        config.update(original)


def _messages(result: ToolResult) -> list[BaseMessage]:
    if isinstance(result, ToolMessage):
        return [result]
    if not isinstance(result, Command) or not isinstance(result.update, dict | None):
        raise InputError("the guard can read a tool's message, or one Command whose update is a dict")
    messages = (result.update or {}).get("messages", [])
    return convert_to_messages(messages if isinstance(messages, list) else [messages])


def _context(message: BaseMessage) -> ContextText:
    return ContextText(to_prompt([message])[0]["content"])


def _checked(result: ToolResult, messages: Sequence[BaseMessage], contexts: Sequence[ContextText]) -> ToolResult:
    if not any(own.reply.action in ("mask", "block") for own in contexts):
        return result
    checked: list[Any] = [_in_place_of(message, own) for message, own in zip(messages, contexts, strict=True)]
    # The rest of a command's update may repeat the withheld text.
    return replace(result, update={"messages": checked}) if isinstance(result, Command) else checked[0]


def _in_place_of(message: BaseMessage, context: ContextText) -> BaseMessage:
    reply = context.reply
    if reply.action not in ("mask", "block"):
        return message
    update: dict[str, Any] = {"content": reply.text if blocked(reply) else context.replacement}
    if isinstance(message, ToolMessage):
        update |= {"artifact": None, "status": "error" if blocked(reply) else message.status}
    return wrapping.with_verdict(message.model_copy(update=update), reply)
