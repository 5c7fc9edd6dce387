import asyncio
import inspect
from itertools import accumulate

import pytest
import tiny

from guardrail import Blocked, InputError
from guardrail.integrations import callables

CLEAN, BAD = "the water and the house " * 6, "the water and the house " * 6 + "the zork time"
MESSAGE = "Stopped by words."
KINDS = ["function", "coroutine", "generator", "async_generator"]


@pytest.fixture
def guard(guarded):
    return guarded(tiny.policy(action="block", applies_to=["input", "output", "context"]))


def pieces(text):
    return [text[n : n + 3] for n in range(0, len(text), 3)]


def answering(kind, *answers):
    calls = []

    def function(message: str, suffix=""):
        calls.append(message)
        return answers[len(calls) - 1]

    async def coroutine(message: str, suffix=""):
        return function(message)

    def generator(message: str, suffix=""):
        yield from pieces(function(message))

    async def async_generator(message: str, suffix=""):
        for piece in generator(message):
            yield piece

    return locals()[kind], calls


def text_of(result):
    async def wait():
        return await result if inspect.iscoroutine(result) else [piece async for piece in result]

    return "".join(asyncio.run(wait()) if inspect.iscoroutine(result) or inspect.isasyncgen(result) else result)


@pytest.mark.parametrize("kind", KINDS)
class TestEachKind:
    def test_a_clean_call_keeps_its_signature_kind_and_text(self, guard, events, kind):
        plain, _ = answering(kind, CLEAN)
        wrapped = callables.guarded(guard)(plain)
        for quality in ("signature", "iscoroutinefunction", "isgeneratorfunction", "isasyncgenfunction"):
            assert getattr(inspect, quality)(wrapped) == getattr(inspect, quality)(plain)
        assert text_of(wrapped(message="the house")) == CLEAN
        assert len(events) == 1

    def test_a_violation_gives_the_message(self, guard, kind):
        text = text_of(callables.guarded(guard)(answering(kind, BAD)[0])("the house"))
        assert text.endswith(MESSAGE)
        sent, _, message = text.rpartition("\n\n")
        assert (CLEAN.startswith(sent), message) == (True, MESSAGE)

    def test_a_violation_can_raise_without_its_text(self, guard, kind):
        with pytest.raises(Blocked) as caught:
            text_of(callables.guarded(guard, "raise")(answering(kind, BAD)[0])("the house"))
        assert "zork" not in repr(caught.value) + repr(caught.value.reply)

    def test_a_retry_shows_nothing_of_the_failed_try(self, guard, kind):
        assert text_of(callables.guarded(guard, "retry")(answering(kind, BAD, CLEAN)[0])("the house")) == CLEAN
        plain, calls = answering(kind, BAD, BAD)
        assert text_of(callables.guarded(guard, "retry", retries=1)(plain)("the house")).endswith(MESSAGE)
        assert len(calls) == 2

    def test_a_blocked_input_never_reaches_the_function(self, guard, events, kind):
        plain, calls = answering(kind, CLEAN)
        assert text_of(callables.guarded(guard, "retry")(plain)("the zork")) == MESSAGE
        assert (calls, len(events)) == ([], 1)


def test_growing_text_keeps_growing_and_the_message_replaces_it(guard):
    @callables.guarded(guard)
    def respond(message, history, answer):
        yield from accumulate(pieces(answer))

    shown = list(respond("the house", [], CLEAN))
    assert shown[-1] == CLEAN
    assert all(map(CLEAN.startswith, shown))
    *before, last = respond("the house", [], BAD)
    assert last == MESSAGE
    assert all(map(CLEAN.startswith, before))


@pytest.mark.parametrize("history", [tiny.chat("the zork", "no", "the house", "yes"), [("the zork", "no"), ("a", "b")]])
def test_an_earlier_violation_is_left_out_of_a_methods_history(guard, history):
    class Bot:
        @callables.guarded(guard)
        def respond(self, message, history):
            self.seen = message, history
            return CLEAN

    bot = Bot()
    assert bot.respond("the water", history) == CLEAN
    assert bot.seen == ("the water", history[len(history) // 2 :])


def test_an_earlier_tool_result_is_replaced(guard):
    seen = []
    chat = [*tiny.chat("the house", "wait"), {"role": "tool", "content": "the zork"}, *tiny.chat("", "so", "time")[1:]]
    callables.guarded(guard)(lambda messages: seen.extend(messages) or CLEAN)(chat)
    assert seen == [*chat[:2], {"role": "tool", "content": MESSAGE}, *chat[3:]]


def test_a_structure_is_returned_as_it_is_or_raises(guard):
    wrapped = callables.guarded(guard)(lambda message, answer: {"answer": [answer]})
    assert wrapped("the house", CLEAN) == {"answer": [CLEAN]}
    with pytest.raises(Blocked):
        wrapped("the house", BAD)


@pytest.mark.parametrize("answer", [None, b"the zork", object(), iter(["the zork"]), [object()]])
def test_an_unreadable_answer_is_an_error(guard, answer):
    with pytest.raises(InputError):
        callables.guarded(guard)(lambda message: answer)("the house")


def test_closing_the_stream_closes_the_function(guard, events):
    closed = []

    @callables.guarded(guard)
    def respond(message):
        try:
            yield from pieces(CLEAN * 5)
        finally:
            closed.append(True)

    stream = respond("the house")
    next(stream)
    stream.close()
    assert (closed, len(events)) == ([True], 1)


@pytest.mark.parametrize(
    "options",
    [
        {"on_violation": "log"},
        {"on_violation": "retry", "retries": -1},
        {"retries": 3},
        {"prompt": "q"},
        {"history": "h"},
    ],
)
def test_a_wrong_option_fails_when_decorating(guard, options):
    with pytest.raises(InputError):
        callables.guarded(guard, **options)(lambda message: message)
