"""Users' own checks: what they are given, what they may return, and that none can hang a guard."""

import asyncio
import re
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import tiny

from guardrail import GuardError, TextCheck

TEXT = "call 555 or 777 now"
DIGITS = re.compile(r"\d+")


@pytest.mark.parametrize(
    ("function", "masked"),
    [
        (DIGITS.search, "call [n] or 777 now"),
        (DIGITS.finditer, "call [n] or [n] now"),
        (lambda _: [(12, 15), (5, 8)], "call [n] or [n] now"),
        (lambda _: [SimpleNamespace(start=5, end=8, entity_type="PHONE_NUMBER")], "call [phone_number] or 777 now"),
        (re.compile("never").finditer, TEXT),
        (lambda _: [], TEXT),
        (DIGITS.findall, None),
        (lambda text: DIGITS.search(text.replace(" ", "")), None),
        (lambda _: True, None),
    ],
)
def test_a_check_masks_the_spans_that_it_returns_and_blocks_without_any(guarded, function, masked):
    *_, last = guarded(checks=[TextCheck(function, "n", action="mask", message="No.")]).screen([TEXT])
    assert last.reply.text == (masked or "No.")


@pytest.mark.parametrize("options", [{}, {"holdback": 0}, {"holdback": 12}, {"mode": "monitor"}])
def test_a_check_is_given_only_whole_words(guarded, options):
    given, text = [], "the assisting people " * 60
    guard = guarded(checks=[given.append], **options)
    list(guard.screen(iter(text)))
    assert len(given) > 2
    assert {word for seen in given for word in seen.split()} == set(text.split())


def test_a_variant_gets_the_hold_back_that_its_checks_need_unless_one_was_named(guarded):
    assert [guarded(**own).variant([], checks=[bool]).settings.holdback for own in ({}, {"holdback": 5})] == [64, 5]


@pytest.mark.parametrize("asks", [False, True])
def test_an_old_turn_is_checked_once_and_a_check_may_ask_for_the_conversation(guarded, asks):
    calls, chat = [], []
    function = (lambda text, conversation: calls.append(len(conversation))) if asks else (lambda _: calls.append(0))
    guard = guarded(checks=[TextCheck(function, applies_to="input")])
    for turn in range(20):
        chat += tiny.chat(f"question {turn}", "ok")
        list(guard.screen(["ok"], prompt=chat[:-1]))
    assert calls == [2 * turn * asks for turn in range(20)]


def test_a_check_on_the_reply_gets_the_masked_prompt_as_its_conversation(guarded):
    seen = []
    policy = {"name": "p", "applies_to": "input", "words": ["Acme"]}
    guarded(policy, checks=[lambda text, conversation: seen.append(conversation)]).generate(
        "the Acme", max_new_tokens=2
    )
    assert seen == [tiny.chat("the [p]")]


ROUTES = {
    "generate": lambda guard: guard.generate("the water", max_new_tokens=4),
    "stream": lambda guard: list(guard.stream("the water", max_new_tokens=90, min_new_tokens=90)),
    "screen": lambda guard: list(guard.screen(["the water"], prompt="the")),
    "check": lambda guard: asyncio.run(guard.acheck("the water")),
}
routes = pytest.mark.parametrize("ask", ROUTES.values(), ids=ROUTES)
targets = pytest.mark.parametrize("target", ["input", "output"])


@routes
@targets
@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_a_check_that_exits_fails_its_request_and_no_other(guarded, events, ask, target, error):
    errors = [error]

    def once(_):
        if errors:
            raise errors.pop()

    guard = guarded(checks=[TextCheck(once, applies_to=target)])
    with pytest.raises(GuardError, match=f"'once' failed with {error.__name__}"):
        ask(guard)
    ask(guard)
    assert [event["error"] for event in events] == ["GuardError", None]


def test_a_redaction_hook_that_exits_fails_its_request(guarded, events):
    with pytest.raises(GuardError, match="SystemExit"):
        guarded(record_text=True, redact=sys.exit).check("the")
    assert events[0]["texts"] is None


@routes
@targets
def test_a_stuck_check_times_out_holds_up_nobody_and_shows_in_the_guards_health(guarded, ask, target):
    free, waits = threading.Event(), [60]
    guard = guarded(checks=[TextCheck(lambda _: waits and not free.wait(waits.pop()), applies_to=target, timeout=0.3)])
    with pytest.raises(GuardError, match=r"did not return in 0\.3 s"):
        ask(guard)
    assert not guard.healthy
    ask(guard)
    (stuck,) = guard._core.calls
    free.set()
    assert stuck._returned.wait(60)
    assert guard.healthy


@pytest.mark.parametrize("way_out", ["Ctrl-C", "close"])
def test_a_caller_gets_out_while_a_check_is_stuck(guarded, events, way_out):
    free, main = threading.Event(), threading.main_thread().ident

    def stuck(_):
        signal.pthread_kill(main, signal.SIGINT) if way_out == "Ctrl-C" else guard.close()
        free.wait(60)

    guard = guarded(checks=[stuck])
    with pytest.raises(KeyboardInterrupt if way_out == "Ctrl-C" else GuardError):
        guard.generate("the water", max_new_tokens=4)
    assert (len(guard._core.calls), [event["finish_reason"] for event in events]) == (1, ["cancelled"])
    free.set()


@routes
def test_a_check_may_call_another_guard_or_its_own_but_not_itself(guarded, ask):
    other = guarded(tiny.policy())
    ask(guarded(checks=[lambda text: other.generate("the", max_new_tokens=1).text == text + "?"]))
    harmless = guarded(
        checks=[TextCheck(lambda _: not harmless.generate("the", max_new_tokens=1), applies_to="context")]
    )
    assert not harmless.check("the", role="context").flagged
    endless = guarded(checks=[lambda text: endless.check(text).flagged])
    with pytest.raises(GuardError, match="calls a guard that runs it again"):
        ask(endless)
