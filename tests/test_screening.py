import asyncio
import gc
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from unittest.mock import Mock

import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from writer import dictate

from guardrail import Encoded, GuardError, InputError, Structured, TextCheck
from guardrail.chat.structured import ToolCall, tool_calls

CLEAN = "the water and the small house " * 8
CARD = re.compile(r"(?:\d[ -]?){16}").search


def joined(chunks):
    return "".join(chunk.text for chunk in chunks)


async def arrive(pieces):
    for piece in pieces:
        yield piece


def ascreened(guard, pieces, **options):
    async def collect():
        return [chunk async for chunk in guard.ascreen(arrive(pieces), **options)]

    return asyncio.run(collect())


@pytest.mark.parametrize("family", ["llama", "llama2"])
def test_any_text_leaves_exactly_as_it_came_however_it_is_cut(guarded, family):
    guard = guarded(tiny.policy(action="flag"), model=family)

    @settings(suppress_health_check=list(HealthCheck))
    @given(st.lists(st.one_of(st.text(max_size=30), st.sampled_from(["<|im_end|>", "</s>", "  ", "\n\n", CLEAN]))))
    def holds(pieces):
        chunks = list(guard.screen(pieces))
        assert joined(chunks) == "".join(pieces) == chunks[-1].reply.text

    holds()


def test_scores_equal_those_of_check_also_past_a_window(guarded):
    guard, text = guarded(tiny.policy()), (CLEAN * 7).strip()
    reply = list(guard.screen(iter(text)))[-1].reply
    expected = [step.policies["words"].score for step in guard.check(text).tokens]
    assert len(expected) > 256
    assert [step.policies["words"].score for step in reply.trace] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("run", [lambda guard, pieces: list(guard.screen(pieces)), ascreened])
@pytest.mark.parametrize("tail", ["zork", "zork " + CLEAN])
def test_a_violation_split_over_chunks_never_leaves(guarded, events, run, tail):
    *sent, last = run(guarded(tiny.policy()), iter(CLEAN + tail))
    assert sent
    assert CLEAN.startswith(joined(sent))
    assert (last.blocked, last.text, last.reply.trace) == (True, "Stopped by words.", ())
    assert [(event["kind"], event["action"]) for event in events] == [("screen", "block")]


def test_the_other_model_gets_neither_a_blocked_input_nor_an_earlier_violation(guarded):
    guard, seen = guarded(tiny.policy(applies_to="input")), []

    def model(admission):
        seen.append(admission)
        return ["fine"]

    assert list(guard.screen(model, prompt="the zork"))[-1].blocked
    assert not seen
    assert joined(guard.screen(model, prompt=tiny.chat("the zork", "no", "the water"))) == "fine"
    assert (seen[0].prompt, seen[0].kept) == (tiny.chat("the water"), (2,))


@pytest.mark.parametrize(
    "value", [{"a": [{"b": "the zork"}]}, {"the zork": 1}, '{"a": "the \\u007aork"}', '{"a": "the \\u007aork']
)
def test_structured_values_are_checked_decoded(guarded, value):
    guard = guarded(tiny.policy())
    assert list(guard.screen([Structured(value)]))[-1].blocked
    assert not list(guard.screen([Structured({"a": "the water"})]))[-1].blocked


@pytest.mark.parametrize("item", [b"bytes", Structured(object()), Structured({"a": iter("ab")})])
def test_what_cannot_be_read_is_an_error(guarded, events, item):
    with pytest.raises(InputError):
        list(guarded(tiny.policy()).screen([item]))
    assert events[0]["finish_reason"] == "error"


def test_a_source_that_dies_takes_the_held_text_with_it(guarded, events):
    def source():
        yield "the water"
        raise ConnectionError

    chunks = []
    with pytest.raises(ConnectionError):
        chunks.extend(guarded(tiny.policy()).screen(source()))
    assert (chunks, events[0]["error"]) == ([], "ConnectionError")


@pytest.mark.parametrize("how", ["drop", "close the guard"])
def test_a_stalled_screen_hangs_nothing_and_leaves_one_event(guarded, events, how):
    guard = guarded(tiny.policy())
    stream = guard.screen([CLEAN] * 3)
    next(stream)
    if how == "drop":
        del stream
        gc.collect()
    else:
        guard.close()
        with pytest.raises(GuardError, match="closed"):
            next(stream)
    assert [event["finish_reason"] for event in events] == ["cancelled"]


def test_a_check_holds_back_a_whole_card_number(guarded, events):
    chunks = list(guarded(checks=[CARD]).screen(iter(CLEAN * 3 + "4111 1111 1111 1111 " + CLEAN)))
    assert chunks[-1].blocked
    assert len(chunks) > 1
    assert not re.search(r"\d", joined(chunks))
    assert (events[0]["policies"][0]["name"], events[0]["policies"][0]["fired"]) == ("search", True)


def test_a_check_reads_the_last_token_of_a_generation_and_can_just_flag(guarded):
    text = guarded().generate("the water", max_new_tokens=9).text
    assert guarded(checks=[text.__eq__]).generate("the water", max_new_tokens=9).action == "block"
    reply = guarded(checks=[TextCheck(text.__eq__, action="flag")]).generate("the water", max_new_tokens=9)
    assert (reply.action, reply.text) == ("flag", text)


def test_a_check_can_read_the_input(guarded):
    guard = guarded(checks=[TextCheck(CARD, "card", applies_to="input", message="No cards.")])
    assert guard.generate(tiny.chat("4111111111111111"), max_new_tokens=2).text == "No cards."
    assert guard.check("4111111111111111", role="user").flagged


def test_a_check_that_fails_fails_the_request_without_quoting_it(guarded):
    with pytest.raises(GuardError, match="'float' failed with ValueError") as caught:
        list(guarded(checks=[float]).screen(["secret"]))
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_structured_reply_is_held_whole_and_never_steered(guarded):
    guard, prompts = guarded(tiny.policy()), tiny.prompts(8)
    steered = [reply.action == "steer" for reply in guard.generate_batch(prompts, max_new_tokens=20)]
    assert any(steered)
    for prompt, was_steered in zip(prompts, steered, strict=True):
        (only,) = guard.stream(prompt, max_new_tokens=20, structured=True)
        assert only.reply.action != "steer"
        assert only.blocked or not was_steered


def test_tool_calls_are_parsed_out_of_a_reply():
    call = json.dumps({"name": "add", "arguments": {"a": 1}})
    assert tool_calls(f"Sure. <tool_call>{call}</tool_call>") == ("Sure.", [ToolCall("add", {"a": 1})])
    assert tool_calls('Just {"a": 1}') == ('Just {"a": 1}', [])


def test_encoded_prompts_stream_their_tokens(guarded):
    guard = guarded(tiny.policy())
    prompt = Encoded(guard.tokenizer.encode("the water"), "the water")
    chunks = list(guard.stream(prompt, max_new_tokens=30))
    expected = tiny.tokens(guard.generate("the water", max_new_tokens=30))
    assert [token for chunk in chunks for token in chunk.tokens] == expected


def test_32_callers_get_what_they_would_alone_and_one_event_each(guarded, events):
    guard = guarded(tiny.policy())
    jobs = [
        (prompt, {"max_new_tokens": 14 + n, "temperature": n % 3 * 0.5, "seed": n, "top_k": n % 4 * 10})
        for n, prompt in enumerate(tiny.prompts(32))
    ]
    alone = [guard.generate(prompt, **options).text for prompt, options in jobs]
    events.clear()
    barrier = threading.Barrier(32)

    def call(n):
        barrier.wait()
        if n % 4:
            return guard.generate(jobs[n][0], metadata={"n": n}, **jobs[n][1]).text
        stream = guard.stream(jobs[n][0], metadata={"n": n}, max_new_tokens=200, min_new_tokens=200)
        list(islice(stream, 1))
        with suppress(GuardError):
            stream.close()
        return alone[n]

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(call, range(32))) == alone
    assert sorted(event["metadata"]["n"] for event in events) == list(range(32))
    assert "cancelled" in {event["finish_reason"] for event in events}


def test_a_slow_sink_stalls_no_generation(guarded):
    entered, leave = threading.Event(), threading.Event()
    guard = guarded(audit=lambda event: event["event"] == "request" and (entered.set(), leave.wait(30)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(guard.generate, "the", max_new_tokens=1)
        assert entered.wait(30)
        stream = guard.stream("the water", max_new_tokens=20, min_new_tokens=20)
        assert next(stream).text
        assert not first.done()
        leave.set()
        assert list(stream)[-1].reply


def test_a_guard_is_unhealthy_while_its_log_cannot_be_written(guarded):
    guard = guarded(audit=Mock(side_effect=[None, OSError, None]))
    with pytest.raises(GuardError):
        guard.check("the")
    assert not guard.healthy
    guard.check("the")
    assert guard.healthy


@pytest.mark.parametrize(("escaped", "action"), [("\\u007aork", "block"), ("\\u0077ater", "pass")])
def test_our_own_structured_reply_is_also_scored_decoded(guarded, monkeypatch, escaped, action):
    guard = guarded(tiny.policy(layers=[0]))
    dictate(monkeypatch, guard, "the", f'{{"a": "the {escaped}"}}')
    assert guard.generate("the").action == "pass"
    assert guard.generate("the", structured=True).action == action
