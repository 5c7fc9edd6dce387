import asyncio
import contextvars
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import structlog
import tiny

from guardrail import AuditError, GuardError, InputError
from guardrail.audit.events import RequestEvent, StartEvent

LONG = {"max_new_tokens": 250, "min_new_tokens": 250}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def reasons(events):
    return [event["finish_reason"] for event in events]


@pytest.fixture
def stalled(guarded):
    """A guard whose replies can't end by themselves: after a few tokens it waits until nobody wants them."""
    model, tokenizer = tiny.build()
    guard, passes = guarded(model=(model, tokenizer)), []

    def stall(*_):
        passes.append(None)
        for _ in range(3000 if len(passes) == 10 else 0):
            if not any(request.wanted() for request in guard._core.open.copy()):
                return
            time.sleep(0.01)

    model.register_forward_pre_hook(stall)
    return guard


def test_the_log_holds_the_settings_and_what_each_request_did_but_no_text(guarded, tmp_path):
    log, policy = tmp_path / "logs" / "audit.jsonl", tiny.policy()
    guard = guarded(policy, audit=log)
    replies = guard.generate_batch(tiny.prompts(8), max_new_tokens=24, metadata={"user": 7, "file": Path("a")})
    check = guard.check("the water zork")
    first, *rest = lines(log)
    start = StartEvent.model_validate(first)
    assert (start.model, start.dtype, start.device) == ("LlamaForCausalLM", "float32", "cpu")
    assert [(p.name, p.hash, p.layers, p.action) for p in start.policies] == [
        ("words", policy.digest(), (0, 1), "steer")
    ]
    events = {event["request_id"]: RequestEvent.model_validate(event) for event in rest}
    assert len(rest) == len(events) == 9
    for reply in replies:
        event, result = events[reply.request_id], events[reply.request_id].policies[0]
        assert (event.action, event.usage) == (reply.action, reply.usage)
        assert [f.model_dump(exclude={"excerpt"}) for f in event.firings] == [f.model_dump() for f in reply.firings]
        assert (event.finish_reason, event.metadata) == (reply.finish_reason, {"user": 7, "file": "a"})
        assert (result.score, list(result.layers)) == (pytest.approx(reply.scores["words"], abs=1e-4), [0, 1])
        assert result.fired == (reply.action != "pass")
        assert (result.steered_tokens > 0) == (result.steering > 0) <= result.fired
    assert (events[check.request_id].kind, events[check.request_id].action) == ("check", "flag")
    assert not any(word in log.read_text() for word in ["water", "house", "people", *tiny.BAD_WORDS])
    assert os.name != "posix" or log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("audit", "count"), [(None, 2), (False, 0)])
def test_the_default_log_is_a_file_unless_it_is_switched_off(guarded, tmp_path, monkeypatch, audit, count):
    monkeypatch.setenv("LATENTGUARD_AUDIT", str(log := tmp_path / "audit.jsonl"))
    log.touch()
    guarded(audit=audit).generate("the", max_new_tokens=1)
    assert len(lines(log)) == count


def test_the_event_is_written_before_the_last_chunk(guarded):
    written = []

    def sink(event):
        if event["event"] == "request":
            time.sleep(0.05)  # lets a last chunk that doesn't wait for the event overtake it
            written.append(event["request_id"])

    stream = guarded(audit=sink).stream("the water", max_new_tokens=4)
    last = next(chunk for chunk in stream if chunk.reply)
    assert written == [last.reply.request_id]


def test_an_error_is_audited_by_its_class_alone(guarded, events):
    model, tokenizer = tiny.build()
    model.register_forward_pre_hook(lambda *_: int("secret"))
    with pytest.raises(ValueError, match="secret"):
        guarded(model=(model, tokenizer)).generate("the water")
    assert [(event["finish_reason"], event["error"]) for event in events] == [("error", "ValueError")]
    assert "secret" not in json.dumps(events)


def test_a_bad_prompt_in_a_batch_leaves_an_event_for_every_prompt(stalled, events):
    with pytest.raises(InputError):
        stalled.generate_batch(["the water", "", "the house"], **LONG)
    assert sorted(reasons(events)) == ["cancelled", "cancelled", "error"]


def test_a_dropped_stream_is_cancelled_and_audited(stalled, events):
    stream = stalled.stream("the water", **LONG)
    next(stream)
    del stream
    assert reasons(events) == ["cancelled"]


@pytest.mark.parametrize("how", ["cancel", "break"])
def test_an_abandoned_task_is_cancelled_and_audited(stalled, events, how):
    async def main():
        if how == "break":
            async for _ in stalled.astream("the water", **LONG):
                break
        else:
            task = asyncio.create_task(stalled.agenerate("the water", **LONG))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert events

    asyncio.run(main())
    stalled.close()
    assert reasons(events) == ["cancelled"]


def test_closing_the_guard_cancels_and_audits_what_is_in_flight(stalled, events):
    with stalled:
        stream = stalled.stream("the water", **LONG)
        next(stream)
    assert reasons(events) == ["cancelled"]
    with pytest.raises(GuardError, match="cancelled"):
        list(stream)
    with pytest.raises(GuardError, match="closed"):
        stalled.generate("the water")
    assert len(events) == 1


EXITING = """
import sys, threading, tiny
from guardrail import LatentGuard

guard = LatentGuard(*tiny.build(max_position_embeddings=50_000), [], audit=sys.argv[1])
stream = guard.stream("the", max_new_tokens=40_000, min_new_tokens=40_000)
next(stream)

def late():
    threading.main_thread().join()
    guard.generate("the", max_new_tokens=2)

threading.Thread(target=late).start()
"""


def test_at_exit_threads_finish_their_requests_and_open_streams_are_audited(tmp_path):
    command = [sys.executable, "-c", EXITING, tmp_path / "log"]
    done = subprocess.run(command, cwd=Path(tiny.__file__).parent, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert reasons(lines(tmp_path / "log")[1:]) == ["length", "cancelled"]


@pytest.mark.parametrize("failure", [OSError, asyncio.CancelledError])
def test_requests_fail_for_as_long_as_a_sink_does(guarded, failure):
    broken, others = [], []

    def sink(_):
        if broken:
            raise failure

    guard = guarded(audit=[sink, others.append])
    broken.append(True)
    for call in (guard.generate, guard.check, lambda text: next(guard.stream(text))):
        with pytest.raises(AuditError, match=failure.__name__):
            call("the" + " water" * 250)
    broken.clear()
    assert guard.generate("the", max_new_tokens=1).finish_reason == "length"
    assert len(others) == 5


class AsyncSink:
    async def __call__(self, event):
        pass


@pytest.mark.parametrize("audit", [Path(__file__) / "log", [], 3, AsyncSink(), AsyncSink().__call__])
def test_a_log_that_cannot_work_is_refused_at_the_start(guarded, audit):
    with pytest.raises(AuditError):
        guarded(audit=audit)


def test_a_sink_cannot_change_what_the_next_one_gets(guarded):
    seen = []
    guard = guarded(audit=[lambda event: event.get("metadata", {}).clear(), seen.append])
    guard.check("the", metadata={"user": 7})
    assert seen[-1]["metadata"] == {"user": 7}


def test_a_sink_that_calls_its_guard_fails_instead_of_hanging(guarded):
    guard = guarded(audit=lambda event: event.get("kind") == "generate" and guard.check("the"))
    with pytest.raises(AuditError):
        guard.generate("the", max_new_tokens=1)


def test_a_sink_runs_in_the_context_of_the_caller(guarded):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []
    guard = guarded(audit=lambda _: seen.append(tenant.get()))
    tenant.set("a")
    guard.generate("the", max_new_tokens=1)
    assert seen == [None, "a"]


def test_the_logging_of_the_app_is_neither_used_nor_changed(guarded, events, capsys):
    root = logging.getLogger()
    before = (list(root.handlers), root.level)
    guarded().generate("the", max_new_tokens=1)
    assert not structlog.is_configured()
    with structlog.testing.capture_logs() as captured:
        guarded().generate("the", max_new_tokens=1)
    assert (len(events), captured, capsys.readouterr().out) == (2, [], "")
    assert (root.handlers, root.level) == before
