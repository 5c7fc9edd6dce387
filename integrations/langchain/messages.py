"""LangChain's messages as the guard reads them, and the guard's verdict as LangChain carries it."""

from collections.abc import Sequence
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage

from guardrail.chat.replies import Reply
from guardrail.errors import InputError

M = TypeVar("M", bound=BaseMessage)

VERDICT = "latentguard"
"""The key of the verdict in a message's `response_metadata`."""

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}


def to_prompt(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    """One guard message for each of `messages`, at the same index."""
    return [_turn(index, message) for index, message in enumerate(messages)]


def with_text(message: M, text: str) -> M:
    """The message with other text, and with its other blocks. Log-probabilities would show the old text."""
    content: str | list[Any] = text
    if isinstance(message.content, list):
        others = [block for block in message.content if isinstance(block, dict) and block.get("type") != "text"]
        content = [*others, {"type": "text", "text": text}] if text else others
    metadata = {key: value for key, value in message.response_metadata.items() if key != "logprobs"}
    return message.model_copy(update={"content": content, "response_metadata": metadata})


def verdict(reply: Reply) -> dict[str, Any]:
    """The entry for `response_metadata`, as plain JSON. After a block, `message` replaces all text streamed before."""
    blocked = reply.finish_reason == "content_filter"
    fields = {
        "action": reply.action,
        "blocked": blocked,
        "message": reply.text if blocked else None,
        "request_id": reply.request_id,
        "scores": dict(reply.scores),
        "firings": [firing.model_dump(mode="json") for firing in reply.firings],
    }
    return {VERDICT: fields}


def _turn(index: int, message: BaseMessage) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": _role(index, message), "content": _text(index, message)}
    if message.name:
        turn["name"] = message.name
    if isinstance(message, ToolMessage):
        turn["tool_call_id"] = message.tool_call_id
    if isinstance(message, AIMessage) and message.tool_calls:
        turn["tool_calls"] = [
            {"type": "function", "id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}}
            for call in message.tool_calls
        ]
    return turn


def _role(index: int, message: BaseMessage) -> str:
    if isinstance(message, ChatMessage):
        return message.role
    for kind, role in _ROLES.items():
        if isinstance(message, kind):
            return role
    raise InputError(f"message {index} is a {type(message).__name__}; use a system, human, AI or tool message")


def _text(index: int, message: BaseMessage) -> str | list[dict[str, str]]:
    if isinstance(message.content, str):
        return message.content
    parts = []
    for block in message.content:
        if isinstance(block, str):
            parts.append(block)
        elif block.get("type") in ("text", "text-plain") and isinstance(block.get("text"), str):
            parts.append(block["text"])
        # A model's other blocks are its reasoning and its tool calls. Anyone else's would pass unread.
        elif not isinstance(message, AIMessage):
            raise InputError(f"message {index} has a block that is not text, and the guard reads only text")
    return [{"type": "text", "text": part} for part in parts]
