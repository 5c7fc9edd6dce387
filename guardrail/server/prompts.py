"""Turns a body into the guard's prompt, and refuses the shapes that would get round a policy."""

import re
from typing import Any

from guardrail.chat.options import require_order
from guardrail.engines.renderer import Renderer
from guardrail.errors import InputError
from guardrail.guard import LatentGuard
from guardrail.server.bodies import Chat, Completion
from guardrail.server.errors import unsupported

# We don't have an upstream's tokenizer, so the usual forms of turn markers stand in for its special tokens.
_USUAL_MARKERS = re.compile(r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|\[/?INST\]|<</?SYS>>|</?s>|<(?:start|end)_of_turn>")


class Prompts:
    def __init__(self, guard: LatentGuard, system_messages: bool) -> None:
        self._renderer = Renderer(guard.tokenizer)
        self._enforces_input = guard.reads("input") and guard.settings.mode == "enforce"
        self._system_messages = system_messages

    def read(self, body: Chat | Completion) -> str | list[dict[str, Any]]:
        if isinstance(body, Completion):
            if self._renderer.defuse(body.prompt) != body.prompt:
                raise unsupported("prompt", "holds a special token or a turn marker; use /v1/chat/completions")
            return body.prompt
        messages = [message.plain() for message in body.messages]
        if not self._system_messages and any(message["role"] == "system" for message in messages):
            raise unsupported("messages", "can't hold a system or developer message on this server")
        if self._enforces_input:
            try:
                require_order(messages, strict=True)
            except InputError as error:
                raise unsupported("messages", f"are out of order: {error}") from None
        return messages

    def defuse(self, value: Any) -> Any:
        """Breaks up turn markers in what goes to an upstream."""
        if isinstance(value, str):
            return _USUAL_MARKERS.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", self._renderer.defuse(value))
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list) else value
