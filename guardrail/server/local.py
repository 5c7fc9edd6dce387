"""Answers from the guard's own model."""

import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from guardrail.chat.replies import Reply
from guardrail.chat.structured import tool_calls
from guardrail.guard import LatentGuard
from guardrail.server.answers import Ending, Json, Piece, usage
from guardrail.server.bodies import Chat, Completion
from guardrail.server.errors import unsupported

_SAMPLING = {"temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop"}


async def answer(
    guard: LatentGuard, body: Chat | Completion, prompt: str | list[Json], metadata: Json
) -> AsyncGenerator[Piece]:
    options: dict[str, Any] = _options(body) | {"metadata": metadata}
    prompt = prompt if isinstance(prompt, str) else [_for_template(message) for message in prompt]
    if not body.stream or "tools" in options:
        yield _whole(await guard.agenerate(prompt, **options), "tools" in options)
        return
    async with aclosing(guard.astream(prompt, **options)) as chunks:
        async for chunk in chunks:
            reply = chunk.reply
            yield Piece(chunk.appended, Ending(reply, reply.finish_reason, usage(reply)) if reply else None)


def _options(body: Chat | Completion) -> dict[str, Any]:
    for name in body.upstream_only:
        if getattr(body, name, None) is not None:
            raise unsupported(name, "is not supported by this server's own model; leave it out")
    options = body.model_dump(include=_SAMPLING)
    options |= {"max_new_tokens": body.max_tokens, "min_new_tokens": body.min_tokens}
    if isinstance(body, Chat):
        options["max_new_tokens"] = body.max_completion_tokens or body.max_tokens
        if body.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", "can only be 'auto' or 'none', since this model can't be forced")
        if body.tools and body.tool_choice != "none":
            if body.parallel_tool_calls is False:
                raise unsupported("parallel_tool_calls", "can't be turned off for this model")
            options["tools"] = body.tools
    return options


def _for_template(message: Json) -> Json:
    """Chat templates take a call's arguments as values, where the wire has a string of JSON."""
    for call in message.get("tool_calls", ()):
        try:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        except (ValueError, RecursionError):
            raise unsupported("messages", "holds a tool call whose arguments are not JSON") from None
    return message


def _whole(reply: Reply, with_tools: bool) -> Piece:
    text, calls = tool_calls(reply.text) if with_tools and reply.action != "block" else (reply.text, [])
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in calls]
    sent = [{"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": f} for f in functions]
    return Piece(text, Ending(reply, "tool_calls" if sent else reply.finish_reason, usage(reply), sent))
