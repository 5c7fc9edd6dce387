"""Checked output, and its shapes on the wire."""

import time
from dataclasses import dataclass, field
from typing import Any

from guardrail.chat.replies import Check, Reply

Json = dict[str, Any]


@dataclass(frozen=True)
class Ending:
    reply: Reply
    finish_reason: str
    usage: Json | None
    tool_calls: list[Json] = field(default_factory=list)
    refusal: str | None = None


@dataclass(frozen=True)
class Piece:
    """Text that may leave. The last piece has the `ending`, and its text is all of the text unless streamed."""

    text: str
    ending: Ending | None = None


@dataclass
class Envelope:
    """What every chunk of one answer repeats. An upstream overwrites it with its own."""

    chat: bool
    id: str
    model: str
    created: int = field(default_factory=lambda: int(time.time()))
    system_fingerprint: str | None = None

    def whole(self, text: str, ending: Ending) -> Json:
        content: Json = {"text": text}
        if self.chat:
            silent = not text and (ending.tool_calls or ending.refusal)
            message: Json = {"role": "assistant", "content": None if silent else text, "refusal": ending.refusal}
            content = {"message": message | ({"tool_calls": ending.tool_calls} if ending.tool_calls else {})}
        return self._around("chat.completion", content, ending) | {"usage": ending.usage}

    def chunk(self, piece: Piece, first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
        if piece.ending and piece.ending.tool_calls:
            delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(piece.ending.tool_calls)]
        if piece.ending and piece.ending.refusal:
            delta["refusal"] = piece.ending.refusal
        content: Json = {"delta": delta} if self.chat else {"text": piece.text}
        return self._around("chat.completion.chunk", content, piece.ending)

    def usage_chunk(self, ending: Ending) -> Json:
        return self._around("chat.completion.chunk", {}, None) | {"choices": [], "usage": ending.usage}

    def _around(self, chat_object: str, content: Json, ending: Ending | None) -> Json:
        finish_reason = ending.finish_reason if ending else None
        return {
            "id": self.id,
            "object": chat_object if self.chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.system_fingerprint,
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}],
        } | ({"latentguard": _verdict(ending.reply)} if ending else {})


def _verdict(reply: Reply) -> Json:
    fired = sorted({firing.policy for firing in reply.firings})
    return {"request_id": reply.request_id, "action": reply.action, "fired": fired}


def usage(reply: Reply) -> Json:
    return reply.usage.model_dump() | {"total_tokens": reply.usage.total_tokens}


def moderation(check: Check) -> Json:
    fired = {firing.policy for firing in check.firings}
    categories = {name: name in fired for name in [*check.scores, *fired]}
    return {"flagged": check.flagged, "categories": categories, "category_scores": check.scores}
