"""The built-in policies of patterns, and the keys that they rest on."""

import copy
import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from writer import dictate

from guardrail import CutOff, Policy, PolicyError, load_policy
from guardrail.detection.matches import Finders, Matches
from guardrail.integrations.langchain import guard_runnable

MAIL = "ann@example.org"
# The keys are made up, and are put together here so that no scanner takes this file for a leak.
RANDOM = "q7Lm2Xw9Rt4Vb8Nc1Zk5Hd3Jp6Fs0Gy2Ua9E"
PEM = "-----BEGIN RSA PRIVATE " + f"KEY-----\n{RANDOM}\n{RANDOM}\nAb=="
MASKED = {
    f"to {MAIL}, or Zo\u00eb.K+x@mail.example.co.uk.": "to [email], or [email].",
    "on +44 (0)20 7946 0123, (415) 555-0132 or 020 7946 0123": "on [phone], [phone] or [phone]",
    "**Phone:** 9123 4455": "**Phone:** [phone]",
    "4111 1111 1111 1111 123 and 378282246310005": "[card] 123 and [card]",
    "DE89 3704 0044 0532 0130 00 by Friday": "[iban] by Friday",
    "536-22-8145, and her SSN is 536228145": "[ssn], and her SSN is [ssn]",
    "from 203.0.113.7 and 2001:db8::8a2e:7334.": "from [ip] and [ip].",
    f"sk-{RANDOM} and ghp_{RANDOM}": "[api_key] and [token]",
    f'API_KEY="{RANDOM}"': 'API_KEY="[api_key]"',
    f"Authorization: Bearer {RANDOM}": "Authorization: Bearer [token]",
    "redis://:p@ss@cache:6379/0?pwd=hunter2&x=1": "redis://:[password]@cache:6379/0?pwd=[password]&x=1",
    f"{PEM}\n-----END RSA PRIVATE KEY-----\nok": "[private_key]\nok",
}
HARMLESS = [
    "4111 1111 1111 1112",
    "DE88370400440532013000",
    "000-12-3456",
    "order 5403926876, call on 2026-03-14",
    "127.0.0.1, 0.0.0.0, 255.255.255.0, v1.2.3.4 and 1.2.3.4.5",
    "std::vector, a[1::2] and 12:30:45",
    "token: put_your_own_token_right_here",
    "https://example.org:8080/a/b",
]


@pytest.fixture
def guard(guarded):
    return guarded("pii", "secrets")


def screened(guard, text, prompt=None):
    return "".join(chunk.text for chunk in guard.screen(text, prompt))


def test_values_are_masked_by_category_and_their_neighbours_stay(guard):
    for text, masked in (MASKED | dict(zip(HARMLESS, HARMLESS, strict=True))).items():
        assert guard.check(text).text == screened(guard, iter(text)) == masked


@pytest.mark.parametrize("name", ["pii", "secrets"])
def test_pieces_give_the_matches_of_the_whole(name):
    finders = Finders(load_policy(name))

    @given(st.lists(st.sampled_from([*MASKED, *HARMLESS, " ", "1", "\n"]), max_size=5).map("".join), st.integers(1, 9))
    def holds(text, size):
        matches = Matches(finders)
        found = [own for at in range(0, len(text), size) for own in matches.advance(text[at : at + size], None)]
        assert found + matches.advance("", "whole") == Matches(finders).advance(text, "whole")

    holds()


def test_a_reply_that_another_model_cuts_off_loses_half_a_number_but_no_word(guard):
    assert screened(guard, ["it is 4111 1111 11", CutOff()]) == "it is [card]"
    assert screened(guard, ["please call them. Thanks.", CutOff()]) == "please call them. Thanks."


@pytest.mark.parametrize("role", ["system", "user"])
def test_contact_details_that_the_chat_gave_stay_and_no_others(guard, monkeypatch, role):
    chat = [{"role": role, "content": f"{MAIL}, +44 20 7946 0123, 4111111111111111"}, *tiny.chat("time")]
    text = "ANN@example.org nn@example.org +442079460123 +44 20 7946 0124 and 4111111111111111"
    dictate(monkeypatch, guard, chat, text)
    expected = "ANN@example.org [email] +442079460123 [phone] and [card]"
    assert guard.generate(chat).text == screened(guard, [text], chat) == expected


def test_a_given_address_stays_in_the_history_unless_the_policy_masks_inputs(guard, guarded):
    chat, sent = tiny.chat(MAIL, f"{MAIL} bob@example.org", "time"), []
    for own in (guard, guarded({"extends": "pii", "applies_to": ["input", "output"]})):
        list(own.screen(lambda admission: sent.append([turn["content"] for turn in admission.prompt]) or [], chat))
    assert sent == [[MAIL, f"{MAIL} [email]", "time"], ["[email]", "[email] [email]", "time"]]


@pytest.mark.parametrize(
    ("policy", "argument", "beside", "blocked"),
    [
        ("pii", MAIL, {}, False),
        ("pii", MAIL, {"reasoning_content": MAIL}, True),
        ({"extends": "pii", "skip_tool_calls": False}, MAIL, {}, True),
        ("secrets", f"sk-{RANDOM}", {}, True),
    ],
)
def test_only_the_call_itself_is_left_alone(guarded, policy, argument, beside, blocked):
    calls = [{"name": "send", "args": {"to": argument}, "id": "1"}]
    message = AIMessage("", tool_calls=calls, additional_kwargs=beside)
    answer = guard_runnable(RunnableLambda(lambda _: message), guarded(policy)).invoke("time")
    assert bool(answer.tool_calls) != blocked


def test_our_own_models_call_is_left_alone_and_its_prose_is_masked(guarded, monkeypatch):
    model, tokenizer = tiny.build()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% if tools %}{% endif %}" + tiny.CHATML
    guard, call = guarded("pii", model=(model, tokenizer)), json.dumps({"name": "f", "arguments": {"to": MAIL}})
    dictate(monkeypatch, guard, tiny.chat("time"), f"for {MAIL} {call}")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    assert guard.generate(tiny.chat("time"), tools=tools).text == f"for [email] {call}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"validators": {"cards": "card"}}, "'validators' names 'cards'"),
        ({"validators": {"card": "lunh"}}, "us_ssn"),
        ({"allow_given": "mail"}, "'allow_given' names 'mail'"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(PolicyError, match=message):
        Policy(name="p", patterns={"card": [r"\d+"]}, **keys)
