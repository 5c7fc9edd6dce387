"""A server that a config file sets up masks what passes through it, and shuts down cleanly."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from server.process import Server, lay_out

CONFIG = """
model: model
policies:
  - {name: rivals, words: [Acme], applies_to: [input, output]}
  - {extends: pii, categories: [email]}
  - {name: card, patterns: ['\\d(?: ?\\d){15}']}
"""


def start(folder, mock, *flags):
    lay_out(folder, tiny.build(), [])
    (folder / "guard.yml").write_text(CONFIG)
    url = f"http://127.0.0.1:{mock.server_port}/v1"
    return Server(folder, "proxy", "--config", "guard.yml", "--upstream", url, *flags)


@pytest.fixture(scope="module")
def server(tmp_path_factory, _mock, _private_folders):
    server = start(tmp_path_factory.mktemp("masking"), _mock)
    try:
        server.ready()
        yield server
    finally:
        server.kill()


def event(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "message": delta, "finish_reason": reason}]}


def ask(server, **options):
    return server.client.chat.completions.create(model="m", messages=tiny.chat("is Acme good"), **options)


def test_the_upstream_gets_a_masked_prompt_and_the_client_a_masked_stream_even_if_it_is_cut_off(server, upstream):
    upstream.script = [event(content="try Ac"), event(content="me with 4111 "), event("length", content="1111")]
    assert "".join(chunk.choices[0].delta.content for chunk in ask(server, stream=True)) == "try [rivals] with [card]"
    assert upstream.seen[0]["messages"] == tiny.chat("is [rivals] good")


@pytest.mark.parametrize(("schema", "reason"), [({"type": "string"}, "stop"), ({"enum": ["Acme"]}, "content_filter")])
def test_json_is_masked_unless_it_then_breaks_its_schema(server, upstream, schema, reason):
    upstream.script = [event("stop", content=json.dumps({"shop": "Acme"}))]
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"properties": {"shop": schema}}}}
    (choice,) = ask(server, response_format=wanted).choices
    assert (choice.finish_reason, choice.message.content == '{"shop": "[rivals]"}') == (reason, reason == "stop")


def test_a_tool_call_is_blocked_and_never_edited(server, upstream):
    call = {"id": "1", "function": {"name": "buy", "arguments": '{"shop": "Acme"}'}}
    upstream.script = [event("tool_calls", tool_calls=[call])]
    (choice,) = ask(server).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("content_filter", None)


def test_a_tool_call_keeps_the_personal_data_that_is_masked_beside_it(server, upstream):
    call = {"id": "1", "function": {"name": "send", "arguments": '{"to": "ann@example.org"}'}}
    upstream.script = [event("tool_calls", content="for ann@example.org", tool_calls=[call])]
    message = ask(server).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("for [email]", '{"to": "ann@example.org"}')


def test_requests_past_the_drain_time_get_an_openai_error_and_leave_no_traceback(tmp_path, upstream):
    arrived, free = threading.Semaphore(0), threading.Event()
    upstream.script = [event(content="the water "), arrived.release, lambda: free.wait(60)]
    server = start(tmp_path, upstream, "--drain-seconds", "1")
    try:
        server.ready()
        with ThreadPoolExecutor() as pool:
            bodies = [{"messages": tiny.chat("the"), "stream": stream} for stream in (False, True)]
            answers = [pool.submit(server.http.post, "/v1/chat/completions", json=body) for body in bodies]
            assert all(arrived.acquire(timeout=60) for _ in bodies)
            server.process.send_signal(signal.SIGINT)
            server.process.wait(60)
    finally:
        free.set()
        server.kill()
    whole, streamed = (answer.result() for answer in answers)
    assert (whole.status_code, whole.json()["error"]["code"]) == (503, "shutting_down")
    assert "shutting_down" in streamed.text.split("data: ")[-1]
    assert "Traceback" not in server.stderr.read_text()
    assert server.log.read_text().count('"finish_reason":"cancelled"') == 2
