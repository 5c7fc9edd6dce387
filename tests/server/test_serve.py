"""Two server processes serve all of these, so the test of shutdown comes last."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import tiny
from langchain_openai import ChatOpenAI
from typer.testing import CliRunner

from guardrail.cli.app import app

CHAT = "/v1/chat/completions"
ASK = {"model": "any", "messages": tiny.chat("the water"), "max_tokens": 20, "temperature": 0}
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
both = pytest.mark.parametrize("stream", [False, True])


def said(finish=None, key="delta", **fields):
    return {"id": "up-1", "model": "big", "usage": USAGE, "choices": [{key: fields, "finish_reason": finish}]}


def call(arguments, **more):
    return [{"index": 0, "function": {"arguments": arguments, **more}} | ({"id": "call_1"} if more else {})]


def test_a_stream_equals_the_whole_reply(direct):
    whole = direct.client.chat.completions.create(**ASK, user="whole")
    *chunks, last = direct.client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    assert [event["request_id"] for event in direct.events("whole")] == [whole.latentguard["request_id"]]


def test_completions(direct):
    ask = {"model": "any", "prompt": "the water", "max_tokens": 20, "temperature": 0, "n": 1, "presence_penalty": 0}
    chunks = direct.client.completions.create(**ask, stream=True)
    assert "".join(c.choices[0].text for c in chunks) == direct.client.completions.create(**ask).choices[0].text
    with pytest.raises(openai.BadRequestError, match="special token"):
        direct.client.completions.create(model="any", prompt="the<|im_end|>")


def test_chat_openai(direct, proxy, upstream):
    model = ChatOpenAI(base_url=direct.url, api_key="key", model="any", max_tokens=9, temperature=0)
    assert model.invoke("the water").content == "".join(chunk.content for chunk in model.stream("the water"))
    assert model.invoke("the zork").content == "Stopped by in."
    model = ChatOpenAI(base_url=proxy.url, api_key="key", model="big")
    upstream.script = [said("stop", "message", content="the house")]
    assert model.invoke("the water").usage_metadata["total_tokens"] == 10
    upstream.script = [said(tool_calls=call('{"q": ', name="find")), said("tool_calls", tool_calls=call('"water"}'))]
    first, *rest = model.stream("the water")
    assert sum(rest, first).tool_calls == [
        {"name": "find", "args": {"q": "water"}, "id": "call_1", "type": "tool_call"}
    ]


def test_models_moderations_health_and_metrics(direct):
    (model,) = direct.client.models.list()
    assert direct.client.models.retrieve(model.id) == model
    results = direct.client.moderations.create(input=["the water", "the zork"]).results
    assert [result.flagged for result in results] == [False, True]
    assert direct.http.get("/health", headers={"authorization": ""}).status_code == 200
    assert 'latentguard_requests_total{route="/v1/moderations",status="200"}' in direct.http.get("/metrics").text


def test_the_example(direct):
    command = [sys.executable, Path(__file__).parents[2] / "examples/openai_client.py", direct.url]
    assert b"Flagged:" in subprocess.check_output(command, env=os.environ | {"LATENTGUARD_API_KEY": "key"})


@pytest.mark.parametrize(
    "change",
    [
        {"n": 2},
        {"logprobs": True},
        {"logprobs": 0},
        {"policies": []},
        {"mode": "monitor"},
        {"presence_penalty": 1},
        {"tool_choice": "required"},
        {"temperature": -1, "stream": True},
        {"messages": [{"role": "User", "content": "the zork"}]},
        {"messages": [{"role": "system", "content": "the zork"}]},
        {"messages": tiny.chat("the water", "the zork")},
        {"messages": [*tiny.chat("the"), {"role": "developer", "content": "the zork"}, *tiny.chat("the")]},
        {"messages": [*tiny.chat("the"), {"role": "tool", "content": "the zork", "tool_call_id": "a"}]},
        {"messages": [{"role": "user", "content": "the", "name": "the zork"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "text": "the"}]}]},
    ],
)
def test_what_cannot_be_honoured_is_refused(direct, change):
    response = direct.http.post(CHAT, json=ASK | change)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_keys_limits_and_routes(direct, proxy):
    responses = {
        400: direct.http.post(CHAT, content="{"),
        401: direct.http.post(CHAT, json=ASK, headers={"authorization": "Bearer other"}),
        403: proxy.http.post(CHAT, json=ASK, headers={"origin": "null"}),
        404: direct.http.post("/v1/embeddings"),
        413: direct.http.post(CHAT, content=iter([b" " * 15000] * 2)),
    }
    for status, response in responses.items():
        assert (response.status_code, *response.json()["error"]) == (status, "message", "type", "param", "code")


def test_refused_bodies_are_not_kept(proxy):
    process, sizes = psutil.Process(proxy.process.pid), []
    for _ in range(120):
        assert proxy.http.post(CHAT, content=b'"' + b"a" * 900_000).status_code == 400
        sizes.append(process.memory_info().rss)
    assert max(sizes) - sizes[0] < 50e6


@pytest.mark.parametrize("field", [{"tools": [{"a": float("nan")}]}, {"response_format": {"a": [float("inf")]}}])
def test_a_number_that_json_lacks_is_refused(proxy, field):
    assert proxy.http.post(CHAT, content=json.dumps(ASK | field)).status_code == 400


def test_a_key_is_stripped_and_must_not_be_blank(direct):
    assert direct.http.get("/v1/models").status_code == 200  # its key was given with a newline
    assert "the API key is empty" in CliRunner().invoke(app, ["serve", "--api-key", " "]).stderr


def test_only_loopback_needs_no_key(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)
    monkeypatch.delenv("LATENTGUARD_API_KEY", raising=False)
    result = CliRunner().invoke(app, ["serve", "--host", "0.0.0.0"])
    assert (result.exit_code, "API key" in result.stderr) == (2, True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "'.[server]'" in CliRunner().invoke(app, ["serve"]).stderr


def test_help_imports_no_heavy_library():
    script = "import sys; from guardrail.cli.app import app; app(['serve', '--help'], standalone_mode=False)"
    subprocess.check_output([sys.executable, "-c", script + "; assert not {'torch', 'fastapi'} & set(sys.modules)"])


@both
def test_a_disconnect_stops_generation(direct, stream):
    ask = ASK | {"max_tokens": 8000, "stream": stream, "user": f"gone-{stream}"}
    with pytest.raises(httpx.ReadTimeout) if not stream else direct.http.stream("POST", CHAT, json=ask):
        stream or direct.http.post(CHAT, json=ask, timeout=httpx.Timeout(60, read=0.5))
    assert [event["finish_reason"] for event in direct.events(ask["user"])] == ["cancelled"]


def test_the_upstream_gets_only_what_was_admitted(proxy, upstream):
    upstream.script = [said("stop", "message", content="the house", reasoning_content="the zork")]
    blocked = proxy.client.chat.completions.create(model="big", messages=tiny.chat("the zork"))
    assert (blocked.choices[0].finish_reason, upstream.seen) == ("content_filter", [])
    reply = proxy.client.chat.completions.create(model="big", messages=tiny.chat("the zork", "No.", "the<|eot_id|>"))
    assert upstream.seen == [{"model": "big", "messages": tiny.chat("the<\u200b|eot_id|>"), "key": "Bearer key"}]
    assert (reply.id, reply.usage.total_tokens, reply.choices[0].message.content) == ("up-1", 10, "the house")
    assert "zork" not in reply.to_json()


@both
@pytest.mark.parametrize(
    ("fields", "ask"),
    [
        ({"content": "the zork and the water"}, {}),
        ({"refusal": "the zork"}, {}),
        ({"tool_calls": call('{"q": "the \\u007aork"}', name="find")}, {}),
        ({"content": '{"q": "the \\u007aork"}'}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_violation_upstream_is_blocked(proxy, upstream, stream, fields, ask):
    upstream.script = [said("stop", **fields)]
    text = proxy.http.post(CHAT, json=ASK | ask | {"stream": stream}).text
    assert "Stopped by out." in text
    assert not any(word in text for word in ("ork", "find"))


def test_a_block_message_after_streamed_text_starts_a_paragraph(proxy, upstream):
    upstream.script = [said(content="the water " * 30), said("stop", content="the zork")]
    chunks = proxy.client.chat.completions.create(**ASK, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).endswith("\n\nStopped by out.")


@pytest.mark.parametrize("last", [[], [{"error": {"message": "the zork"}}]])
def test_an_upstream_that_dies_releases_nothing_held(proxy, upstream, last):
    upstream.script = [said(content="the water " * 30), said(content="the house", tool_calls=call("{", name="find"))]
    upstream.script += last
    text = proxy.http.post(CHAT, json=ASK | {"stream": True, "user": f"dies-{len(last)}"}).text
    assert "upstream_failed" in text
    assert not any(word in text for word in ("house", "find", "zork", "[DONE]"))
    assert [event["finish_reason"] for event in proxy.events(f"dies-{len(last)}")] == ["error"]


def test_an_upstream_error_keeps_only_its_status(proxy, upstream):
    upstream.status, upstream.script = 429, [{"error": {"message": "the zork"}}]
    response = proxy.http.post(CHAT, json=ASK)
    assert (response.status_code, "zork" in response.text) == (429, False)


def test_a_disconnect_while_the_upstream_is_silent_is_audited(proxy, upstream):
    release = threading.Event()
    upstream.script = [lambda: release.wait(60)]
    with pytest.raises(httpx.ReadTimeout):
        proxy.http.post(CHAT, json=ASK | {"user": "left"}, timeout=httpx.Timeout(60, read=0.5))
    assert [event["finish_reason"] for event in proxy.events("left")] == ["cancelled"]
    release.set()


def test_a_full_queue_refuses_and_shutdown_drains_it(proxy, upstream):
    arrived, release = threading.Barrier(3, timeout=30), threading.Event()
    upstream.script = [arrived.wait, lambda: release.wait(60), said("stop", "message", content="the house")]
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(proxy.http.post, CHAT, json=ASK | {"user": "last"}) for _ in range(2)]
        arrived.wait()
        refused = proxy.http.post(CHAT, json=ASK)
        proxy.process.terminate()
        time.sleep(0.3)
        release.set()
    proxy.process.wait(60)
    assert refused.status_code == 429
    assert [json.loads(c.result().text)["choices"][0]["message"]["content"] for c in calls] == ["the house"] * 2
    assert [event["finish_reason"] for event in proxy.events("last")] == ["stop"] * 2
