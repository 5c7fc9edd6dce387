import asyncio
import copy
import json
from dataclasses import replace

import tiny
from fastapi.testclient import TestClient

from guardrail.server import limits
from guardrail.server.app import create_app
from guardrail.server.settings import Settings

CHAT = "/v1/chat/completions"
ASK = {"messages": tiny.chat("the water"), "max_tokens": 2}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


def serving(guard, **settings):
    return TestClient(create_app(guard, Settings(**settings)), base_url="http://127.0.0.1")


def test_tools_need_a_template_that_has_them(guarded):
    assert serving(guarded()).post(CHAT, json=ASK | {"tools": TOOLS}).status_code == 400


def test_min_tokens_keeps_a_reply_going(guarded):
    model, tokenizer = copy.deepcopy(tiny.shared())
    model.generation_config.eos_token_id = tiny.tokens(guarded().generate(ASK["messages"], max_new_tokens=1))
    client = serving(guarded(model=(model, tokenizer)))
    lengths = [
        client.post(CHAT, json=ASK | more).json()["usage"]["completion_tokens"] for more in ({}, {"min_tokens": 2})
    ]
    assert lengths == [0, 2]


def test_a_local_tool_call_comes_in_openai_form(guarded, monkeypatch):
    model, tokenizer = tiny.shared()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.CHATML
    guard = guarded(model=(model, tokenizer))
    generate = guard.agenerate

    async def calling(prompt, **options):
        return replace(await generate(prompt, **options), text='{"name": "find", "arguments": {"q": 1}}')

    monkeypatch.setattr(guard, "agenerate", calling)
    (choice,) = serving(guard).post(CHAT, json=ASK | {"tools": TOOLS}).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"q": 1}'}


def test_system_messages_can_be_refused(guarded):
    ask = ASK | {"messages": [{"role": "developer", "content": "the house"}, *ASK["messages"]]}
    assert serving(guarded()).post(CHAT, json=ask).status_code == 200
    assert serving(guarded(), system_messages=False).post(CHAT, json=ask).status_code == 400


async def test_a_client_that_stops_reading_is_dropped(guarded, events, monkeypatch):
    monkeypatch.setattr(limits, "_PATIENCE_SECONDS", 0.01)
    incoming, unread = asyncio.Queue(), asyncio.Queue(maxsize=1)
    incoming.put_nowait({"type": "http.request", "body": json.dumps(ASK | {"stream": True}).encode()})
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [(b"host", b"localhost")], "query_string": b""}
    await asyncio.wait_for(create_app(guarded(), Settings())(scope, incoming.get, unread.put), 60)
    assert len(events) == 1


def test_a_log_that_cannot_be_written_fails_the_request(guarded):
    guard = guarded(audit=lambda event: 1 / (event["event"] == "start"))
    response = serving(guard).post(CHAT, json=ASK)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "audit_failed")
