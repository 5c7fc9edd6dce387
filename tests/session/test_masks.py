"""What is masked leaves by no field, and the rest of the text is untouched."""

import json
import re
from dataclasses import dataclass

import pytest
import tiny
from pydantic import BaseModel, Field
from writer import dictate

from guardrail import CutOff, Structured, TextCheck

NUMBER = "4111 1111 1111 1234"
CARDS = {"name": "numbers", "patterns": {"card": [r"\b\d(?:[ -]?\d){15}\b"]}}
RIVALS = {"name": "rivals", "words": ["Acme"], "except": ["Acme Pay"], "placeholder": "[another shop]"}
CHAT = tiny.chat("time")
SENTENCE = f"the card is {NUMBER} and the water"


def joined(chunks):
    return "".join(chunk.text for chunk in chunks)


@pytest.mark.parametrize("family", ["llama", "llama2"])
@pytest.mark.parametrize("by", ["pattern", "check"])
def test_a_masked_number_is_in_no_text_token_trace_or_event(guarded, events, monkeypatch, family, by):
    check = TextCheck(re.compile(CARDS["patterns"]["card"][0]).finditer, "card", action="mask")
    policies, checks = ([CARDS], []) if by == "pattern" else ([], [check])
    guard = guarded(*policies, tiny.policy(action="flag"), checks=checks, model=family, record_text=True)
    prompt = tiny.chat(f"say {NUMBER}")
    dictate(monkeypatch, guard, prompt, f"the card is {NUMBER} zork the water")
    chunks = list(guard.stream(prompt))
    reply, check = chunks[-1].reply, guard.check(SENTENCE)
    assert (reply.action, joined(chunks), reply.text) == ("mask", *["the card is [card] zork the water"] * 2)
    assert guard.tokenizer.decode([token for chunk in chunks for token in chunk.tokens]) == reply.text
    assert "".join(step.text for step in reply.trace) == reply.text
    assert check.text == "".join(step.text for step in check.tokens) == "the card is [card] and the water"
    texts = [[event["texts"], [(f["excerpt"] or {}).get("text") for f in event["firings"]]] for event in events]
    assert "[card]" in json.dumps(texts)
    assert not re.search(r"\d", json.dumps(texts))


def test_text_without_a_match_leaves_at_once_and_with_the_same_tokens(guarded):
    guard, plain = guarded(CARDS, RIVALS), guarded()
    assert [chunk.text for chunk in guard.screen(["the ", "water ", "Ac", "orn "])] == ["the ", "water ", "Acorn ", ""]
    for prompt in tiny.prompts(4):
        one, other = (own.generate(prompt, max_new_tokens=20) for own in (guard, plain))
        assert tiny.outcome(one) == tiny.outcome(other)


@pytest.mark.parametrize("options", [{"max_new_tokens": n} for n in (7, 12, 18)] + [{"stop": "1234"}, {"stop": " 1"}])
def test_a_reply_that_is_cut_off_in_a_number_shows_none_of_it(guarded, monkeypatch, options):
    guard = guarded(CARDS)
    dictate(monkeypatch, guard, CHAT, SENTENCE)
    assert re.search(r"is 4[\d ]*$", guarded().generate(CHAT, **options).text)
    chunks = list(guard.stream(CHAT, **options))
    assert joined(chunks) == chunks[-1].reply.text == "the card is [card]"


def test_a_reply_that_is_cut_off_in_a_harmless_number_is_untouched(guarded, monkeypatch):
    guard = guarded(CARDS)
    dictate(monkeypatch, guard, CHAT, "the year is 2024 2025 and so on")
    one, other = (own.generate(CHAT, max_new_tokens=9) for own in (guard, guarded()))
    assert one.text[-1].isdigit()
    assert tiny.outcome(one) == tiny.outcome(other)


def test_another_models_reply_that_is_cut_off_in_a_number_shows_none_of_it(guarded):
    guard = guarded(CARDS, {"name": "mail", "patterns": [r"\w+@\w+"]})
    assert joined(guard.screen(["it is 4111 1111 11", CutOff()])) == "it is [card]"
    assert joined(guard.screen(["it is something", CutOff()])) == "it is something"


@pytest.mark.parametrize("form", [str, lambda start: tiny.chat("time", start)])
def test_a_client_that_continues_half_a_number_gets_none_of_the_rest(guarded, monkeypatch, form):
    guard, start = guarded(CARDS), "the card is 4111 1111"
    dictate(monkeypatch, guard, form(start), SENTENCE, before=start)
    assert guard.generate(form(start)).text == "[card] and the water"
    assert guard.generate(form(start), max_new_tokens=2).text == "[card]"
    assert joined(guard.screen(iter(SENTENCE[len(start) :]), prompt=form(start))) == "[card] and the water"


def test_a_stream_that_is_dropped_in_a_number_records_none_of_it(guarded, events):
    stream = guarded(CARDS, record_text=True).screen(["it is 41", "11"])
    assert next(stream).text == "it is "
    stream.close()
    assert events[0]["texts"]["withheld"] == "it is "


def test_the_model_reads_no_masked_text_in_new_or_old_turns_of_any_role(guarded):
    def chat(value):
        result = {"role": "tool", "content": f"found {value}"}
        return [*tiny.chat(f"my {value}", f"your {value}"), result, *tiny.chat(f"again {value}")]

    guard = guarded(CARDS | {"applies_to": ["input", "output", "context"]})
    for _ in range(2):  # the second time, the old turns are remembered
        reply, plain = (
            guard.generate(chat(NUMBER), max_new_tokens=8),
            guarded().generate(chat("[card]"), max_new_tokens=8),
        )
        assert (reply.action, reply.text, reply.usage) == ("mask", plain.text, plain.usage)


def test_a_policys_own_message_is_never_masked(guarded):
    helpline = {
        "name": "help",
        "applies_to": "input",
        "words": ["help"],
        "action": "block",
        "message": f"Call {NUMBER}",
    }
    guard, seen = guarded(CARDS, helpline), []
    assert guard.generate(tiny.chat("help")).text == helpline["message"]
    list(
        guard.screen(
            lambda admission: seen.append(admission.prompt) or [], tiny.chat("the", helpline["message"], "the")
        )
    )
    assert seen[0][1]["content"] == helpline["message"]


def test_a_fitted_policy_masks_whole_words_and_obeys_its_exceptions(guarded):
    guard = guarded(tiny.policy(action="mask", layers=[0], except_=["zork house"]))
    assert (
        guard.check("the zorky water, the zork house, the grue.").text
        == "the [words] water, the zork house, the [words]."
    )
    assert not guarded(tiny.policy(except_=["zork house"])).check("the zork house and the water").flagged


def test_a_word_under_a_steer_policy_is_taken_back_and_written_again(guarded, monkeypatch):
    guard = guarded(RIVALS | {"action": "steer"})
    dictate(monkeypatch, guard, CHAT, "use Acme Pay or Acme today")
    chunks = list(guard.stream(CHAT))
    assert (joined(chunks), chunks[-1].reply.action) == ("use Acme Pay or the", "steer")


def test_monitor_mode_masks_nothing(guarded):
    guard = guarded(CARDS, mode="monitor")
    assert (guard.check(SENTENCE).text, joined(guard.screen([SENTENCE]))) == (SENTENCE, SENTENCE)
    assert guard.check(SENTENCE).flagged


class Shop(BaseModel):
    name: str = Field(max_length=20)


@dataclass
class Note:
    lines: list


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ({"a": ["try Acme", 1], "b": "Acme Pay"}, {"a": ["try [another shop]", 1], "b": "Acme Pay"}),
        (Shop(name="Acme"), Shop(name="[another shop]")),
        (Note([("Acme",)]), Note([("[another shop]",)])),
        (Shop(name="the shop called Acme"), None),
        ({"Acme": "Acme"}, None),
        ({"card": 4111111111111234}, None),
        ({"tool_calls": [{"args": {"shop": "Acme"}}]}, None),
    ],
)
def test_a_structured_value_has_its_strings_masked_or_is_blocked_and_a_tool_call_is_never_edited(
    guarded, value, masked
):
    guard = guarded(RIVALS, CARDS)
    (last,) = guard.screen([Structured(value, editable=True)])
    assert (last.reply.action, last.reply.values) == (("mask", (masked,)) if masked else ("block", ()))
    assert next(guard.screen([Structured(value)])).blocked


SHORT = {"properties": {"shop": {"maxLength": 5}}}
CALL = '{"name": "buy", "arguments": {"shop": "%s"}}'


@pytest.mark.parametrize(
    ("options", "written", "expected"),
    [
        ({"structured": True}, '{"shop": "at\\nAcme"}', '{"shop": "at\\n[another shop]"}'),
        ({"structured": True}, '{"shop":"\\u0041cme"}', '{"shop": "[another shop]"}'),
        ({"structured": True}, '{"shop":  "fine"}', '{"shop":  "fine"}'),
        ({"structured": True}, '{"Acme": 1}', None),
        ({"structured": True}, '{"a": "Acme", "a": "x"}', None),
        ({"structured": True, "max_new_tokens": 22}, f'{{"card": "{NUMBER}"}}', None),
        ({"structured": SHORT}, '{"shop": "Acme"}', None),
        ({"structured": Shop}, '{"name": "Acme"}', '{"name": "[another shop]"}'),
        ({"tools": True}, "Not Acme. " + CALL % "ours", "Not [another shop]. " + CALL % "ours"),
        ({"tools": True}, CALL % "Acme", None),
    ],
)
def test_our_own_structured_reply_is_masked_in_its_strings_or_blocked(guarded, monkeypatch, options, written, expected):
    guard = guarded(RIVALS, CARDS)
    if "tools" in options:
        options = {"tools": [{"type": "function", "function": {"name": "buy"}}]}
        guard._engine.renderer.supports_tools = True
    dictate(monkeypatch, guard, CHAT, written)
    reply = guard.generate(CHAT, **options)
    assert reply.text == (expected or "I can't help with that.")
    assert guard.tokenizer.decode(tiny.tokens(reply)) == (expected or "")
