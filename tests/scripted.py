"""A chat model that says what it is told to, and a callback that records all that it hears."""

import json
import re

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

CLEAN = "the water and the house with people from the first time and the small house with water from the people"
BAD = "the water and the zork house"
STOPPED = "Stopped by words."
USAGE = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}


def calling(name, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": "call-1"}])


class Scripted(BaseChatModel):
    script: list
    seen: list

    def __init__(self, *script):
        super().__init__(script=[AIMessage(turn) if isinstance(turn, str) else turn for turn in script], seen=[])

    def __repr_args__(self):
        return []

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _next(self, messages):
        self.seen.append(messages)
        turn = self.script[(len(self.seen) - 1) % len(self.script)]
        return turn.model_copy(update={"id": f"turn-{len(self.seen)}", "usage_metadata": USAGE})

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._next(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        turn = self._next(messages)
        parts = [{"content": word} for word in re.findall(r"\s*\S+", turn.content)]
        for index, call in enumerate(turn.tool_calls):
            pieces = [{"name": call["name"], "id": call["id"]}]
            pieces += [{"args": piece} for piece in re.findall(".{1,3}", json.dumps(call["args"]))]
            parts += [{"content": "", "tool_call_chunks": [{**piece, "index": index}]} for piece in pieces]
        for part in [*parts, {"content": "", "usage_metadata": USAGE}]:
            yield ChatGenerationChunk(message=AIMessageChunk(id=turn.id, **part))


class Listener(BaseCallbackHandler):
    def __init__(self):
        self.heard = []

    def _hear(self, value, **_):
        self.heard.append(repr(value))

    on_llm_new_token = on_llm_end = on_chain_end = on_chain_error = on_tool_end = _hear
