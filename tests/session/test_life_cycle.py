"""A guard that is forked, copied or cancelled never hangs, and its events stay small."""

import asyncio
import copy
import json
import os
import pickle
import signal
import threading

import pytest
import tiny

from guardrail import GuardError
from guardrail.audit.events import RequestEvent
from guardrail.audit.explain import summary
from guardrail.integrations.langchain import ChatLatentGuard


def in_child(job):
    """Whether the job returns something true in a forked process, within its time."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            os._exit(not job())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_has_a_working_guard_and_leaves_the_parents_requests_alone(guarded, tmp_path):
    log = tmp_path / "audit.jsonl"
    guard = guarded(tiny.policy(action="flag"), model=tiny.build(max_position_embeddings=1024), audit=log)
    expected = guard.generate("the water", max_new_tokens=4).text

    def same():
        return guard.generate("the water", max_new_tokens=4).text == expected

    def refused():
        with pytest.raises(GuardError, match="belongs to the process that began it"):
            list(stream)
        return True

    assert all(same() and in_child(same) for _ in range(3))
    for job in (same, lambda: guard.close() or True, refused):
        stream = guard.stream("the water", min_new_tokens=1000, max_new_tokens=1000)
        next(stream)
        assert in_child(job)
        stream.close()
    ids = [json.loads(line).get("request_id") for line in log.read_text().splitlines()[1:]]
    assert len(set(ids)) == len(ids) == 1 + 6 + 3 + 1


def test_a_copy_shares_the_guard_and_pickle_says_what_to_do(guarded):
    guard = guarded()
    assert copy.copy(guard) is copy.deepcopy(ChatLatentGuard(guard=guard)).guard is guard
    with pytest.raises(TypeError, match="make one in each process"):
        pickle.dumps(guard)


@pytest.mark.parametrize("started", [False, True])
async def test_a_cancelled_check_stops_reading_and_leaves_its_event(guarded, events, started):
    model, tokenizer = tiny.build()
    guard, passes, reading = guarded(tiny.policy(), model=(model, tokenizer)), [], threading.Event()
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(reading.set()))
    task = asyncio.create_task(guard.acheck("the water and the house " * 40_000))
    await (asyncio.to_thread(reading.wait) if started else asyncio.sleep(0))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [event["finish_reason"] for event in events] == ["cancelled"]
    assert len(passes) < 100  # of about 400


def test_an_event_lists_a_bounded_number_of_firings_and_keeps_the_one_that_decided(guarded, events):
    guard = guarded({"name": "rivals", "words": ["Acme"]}, {"name": "stop", "words": ["halt"], "action": "block"})
    *_, last = guard.screen(["Acme " * 5000 + "halt ."])
    (event,) = events
    assert (len(last.reply.firings), len(event["firings"]), event["firings_left_out"]) == (5001, 101, 4900)
    assert (event["version"], event["firings"][-1]["outcome"]) == (2, "block")
    assert "leaves out 4,900" in " ".join(summary(RequestEvent.model_validate(event)))
