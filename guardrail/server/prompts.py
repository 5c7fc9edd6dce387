"""Turns a body into the guard's prompt, and refuses the shapes that would get round a policy."""

import re
from typing import Any

from guardrail.engines.renderer import Renderer
from guardrail.guard import LatentGuard
from guardrail.server.bodies import Chat, Completion
from guardrail.server.errors import unsupported

# We don't have an upstream's tokenizer, so the usual forms of turn markers stand in for its special tokens.
_USUAL_MARKERS = re.compile(r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|\[/?INST\]|<</?SYS>>|</?s>|<(?:start|end)_of_turn>")


class Prompts:
    def __init__(self, guard: LatentGuard, system_messages: bool) -> None:
        self._renderer = Renderer(guard.tokenizer)
        reads_input = any("input" in policy.applies_to for policy in guard.settings.policies)
        self._reads_input = reads_input and guard.settings.mode == "enforce"
        self._system_messages = system_messages

    def read(self, body: Chat | Completion) -> str | list[dict[str, Any]]:
        if isinstance(body, Completion):
            if self._renderer.defuse(body.prompt) != body.prompt:
                raise unsupported("prompt", "holds a special token or a turn marker; use /v1/chat/completions")
            return body.prompt
        messages = [message.plain() for message in body.messages]
        roles = [message["role"] for message in messages]
        if "system" in roles and not self._system_messages:
            raise unsupported("messages", "can't hold a system or developer message on this server")
        # Input policies read the user's turns, so no other role may take the user's place.
        if self._reads_input and ("user" not in roles or roles[-1] not in ("user", "tool")):
            raise unsupported("messages", "must have a user's turn, and end with one or with a tool's result")
        if self._reads_input and "system" in roles[roles.count("system") :]:
            raise unsupported("messages", "can have system and developer messages only at the start")
        if self._reads_input:
            _match_results(messages)
        return messages

    def defuse(self, value: Any) -> Any:
        """Breaks up turn markers in what goes to an upstream."""
        if isinstance(value, str):
            return _USUAL_MARKERS.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", self._renderer.defuse(value))
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list) else value


def _match_results(messages: list[dict[str, Any]]) -> None:
    called: set[str] = set()
    for message in messages:
        called.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and message.get("tool_call_id") not in called:
            raise unsupported("messages", "holds a tool's result that answers no tool call")
