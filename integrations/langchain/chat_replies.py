"""The guard's replies and chunks as a chat model's messages. `kwargs` are those of the model's call."""

import json
import uuid
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import tool_call
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from guardrail import Blocked, Chunk, Reply
from guardrail.chat.structured import tool_calls

from .messages import VERDICT, verdict


def to_result(reply: Reply, model: str, kwargs: dict[str, Any]) -> ChatResult:
    return ChatResult(generations=[ChatGeneration(message=AIMessage(**_ending(reply.text, reply, model, kwargs)))])


def to_chunk(chunk: Chunk, model: str, kwargs: dict[str, Any]) -> ChatGenerationChunk | None:
    """None for a part of a reply that can only be parsed whole."""
    whole = kwargs.get("tools") or kwargs.get("structured")
    if not chunk.reply:
        return None if whole else ChatGenerationChunk(message=AIMessageChunk(content=chunk.text))
    fields = _ending(chunk.reply.text if whole else chunk.appended, chunk.reply, model, kwargs)
    fields["tool_call_chunks"] = [
        {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
        for index, call in enumerate(fields.pop("tool_calls"))
    ]
    return ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


def settled(result: ChatResult) -> ChatResult:
    """When a listener makes `invoke` stream, LangChain joins the chunks. A blocked reply is still its message alone."""
    generation = result.generations[0]
    message = generation.message
    if (judged := message.response_metadata[VERDICT])["blocked"]:
        generation.text = text = judged["message"]
        message.content = text if isinstance(message.content, str) else [{"type": "text", "text": text}]
    return result


def _ending(text: str, reply: Reply, model: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The fields of a whole message, or of a stream's last chunk: LangChain can't merge scores that differ."""
    calls = []
    if reply.finish_reason == "content_filter":
        if kwargs.get("structured") or kwargs.get("must_call"):
            raise Blocked(reply)
    elif kwargs.get("tools"):
        text, found = tool_calls(text)
        calls = [tool_call(name=c.name, args=dict(c.arguments), id=f"call_{uuid.uuid4().hex}") for c in found]
        offered = {tool["function"]["name"] for tool in kwargs["tools"]}
        if kwargs.get("must_call") and not any(call["name"] in offered for call in calls):
            raise OutputParserException("the model had to call a tool, and did not", llm_output=text)
    return {
        "content": text,
        "tool_calls": calls,
        "usage_metadata": {
            "input_tokens": reply.usage.prompt_tokens,
            "output_tokens": reply.usage.completion_tokens,
            "total_tokens": reply.usage.total_tokens,
        },
        "response_metadata": {
            "model_name": model,
            "finish_reason": "tool_calls" if calls else reply.finish_reason,
            **verdict(reply),
        },
    }
