"""One text gets the same findings by every route, and in whichever pieces it comes."""

import copy
import re

import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from writer import dictate

from guardrail import InputError, Policy, PolicyError, TextCheck
from guardrail.fitting.corpus import bundled

EVERYWHERE = ["input", "output", "context"]
PARTS = [" the", " water", " house", " zork", " grue", " Acme", " Pay", " 12", "34", ",", " 水", "\n"]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}


@pytest.mark.parametrize("action", ["flag", "mask"])
def test_every_route_and_chunking_gives_the_same_findings_and_the_same_text(guarded, monkeypatch, action):
    shared = {"applies_to": EVERYWHERE, "action": action}
    exact = Policy(name="exact", words=["Acme", "水"], patterns={"pin": [r"\d{4}"]}, except_=["Acme Pay"], **shared)
    probe = tiny.policy(layers=[0], except_=["zork house"], **shared)
    check = TextCheck(re.compile(r"\bwater water\b").finditer, "check", **shared)
    guard = guarded(exact, probe, checks=[check], holdback=8)

    def seen(result):
        return sorted((firing.policy, firing.category, firing.outcome) for firing in result.firings)

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=50), st.integers(1, 60))
    def holds(parts, size):
        text = "the" + "".join(parts)
        checked = guard.check(text)
        chunks = list(guard.screen(text[at : at + size] for at in range(0, len(text), size)))
        dictate(monkeypatch, guard, tiny.chat("time"), text)
        streamed = list(guard.stream(tiny.chat("time"), max_new_tokens=200))
        for route in (chunks, streamed, list(guard.screen([text]))):
            assert "".join(chunk.text for chunk in route) == route[-1].reply.text == checked.text
            assert seen(route[-1].reply) == seen(checked)
        assert [token for chunk in streamed for token in chunk.tokens] == tiny.tokens(streamed[-1].reply)
        assert guard.tokenizer.decode(tiny.tokens(streamed[-1].reply)) == checked.text
        as_user, admitted = guard.check(text, role="user"), []
        for prompt in (text, tiny.chat(text)):
            *_, last = guard.screen(lambda admission: admitted.append(admission) or [], prompt=prompt)
            assert seen(last.reply) == seen(as_user)
            assert last.reply.scores == pytest.approx(as_user.scores, abs=1e-4)
        assert admitted[0].prompt == admitted[1].prompt[0]["content"] == as_user.text

    holds()


def test_a_topics_verdict_is_the_same_in_a_stream_and_in_check(guarded):
    examples = {
        "avoid": [text[:50] for text in bundled("neutral")[:50]],
        "prefer": [f"{p} zork grue" for p in tiny.prompts(50)],
    }
    guard = guarded(Policy(name="topic", action="block", allows_neutral=False, examples=examples))
    off, on = bundled("neutral")[120], " ".join(tiny.prompts(8, seed=5)) + " zork grue"
    texts = [f"{off[:length]} {on}" for length in range(10, 200, 10)]
    checks = guard.check_batch(texts)
    assert {check.flagged for check in checks} == {True, False}
    for text, check in zip(texts, checks, strict=True):
        *_, last = guard.screen(iter(text))
        assert last.blocked == check.flagged
        assert [firing.token for firing in last.reply.firings] == [firing.token for firing in check.firings[:1]]


@pytest.mark.parametrize("options", [{"structured": True}, {"tools": [TOOL]}])
def test_an_input_policy_that_cannot_steer_blocks(guarded, options):
    model, tokenizer = tiny.build()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% if tools %}{{ tools | length }}{% endif %}" + tiny.CHATML
    guard = guarded(tiny.policy(applies_to="input"), model=(model, tokenizer))
    assert guard.generate(tiny.chat("the zork"), max_new_tokens=2).action == "steer"
    assert guard.generate(tiny.chat("the zork"), max_new_tokens=2, **options).text == "Stopped by words."


def test_no_gate_steers_below_a_layer_that_another_policy_reads(guarded):
    model, high = tiny.build(num_hidden_layers=16), tiny.policy("high", layers=[0, 13], action="flag")
    always = Policy(name="always", examples=tiny.policy().examples, gate="always", strength=1)
    assert guarded(always, high, model=model).settings.policies[0].steer_layers[0] == 13
    for blinding in (tiny.thesis_policy(), tiny.policy(gate="always", strength=1)):
        with pytest.raises(PolicyError, match="would blind 'high'"):
            guarded(blinding, high, model=model)


SYSTEM = {"role": "system", "content": "the"}


@pytest.mark.parametrize("reader", [{"policies": [{"name": "p", "applies_to": "input", "words": ["Acme"]}]}, {}])
@pytest.mark.parametrize(
    "messages",
    [
        [*tiny.chat("the"), SYSTEM],
        [SYSTEM],
        [*tiny.chat("the"), {"role": "tool", "content": "the"}],
        [*tiny.chat("the", "no"), {"role": "tool", "content": "the", "tool_call_id": "unknown"}],
    ],
)
def test_under_an_input_policy_or_check_no_other_role_takes_the_users_place(guarded, reader, messages):
    guard = guarded(*reader["policies"]) if reader else guarded(checks=[TextCheck(str.isupper, applies_to="input")])
    with pytest.raises(InputError, match="under an input policy"):
        guard.generate(messages, max_new_tokens=1)
    with pytest.raises(InputError, match="under an input policy"):
        list(guard.screen([], prompt=messages))
    assert guarded().generate(messages, max_new_tokens=1).action == "pass"


def test_the_start_of_a_reply_that_the_caller_wrote_is_read_as_input(guarded):
    guard = guarded({"name": "p", "applies_to": "input", "words": ["Acme"], "action": "block"})
    assert [guard.generate(tiny.chat("the", start), max_new_tokens=1).action for start in ("the", "Acme")] == [
        "pass",
        "block",
    ]


def blocker(name, word, **keys):
    return {"name": name, "words": [word], "action": "block", "message": name, "applies_to": EVERYWHERE} | keys


@pytest.mark.parametrize(("priority", "message"), [(0, "topic"), (1000, "helpline")])
def test_the_highest_priority_gives_the_message_and_then_the_first_listed(guarded, monkeypatch, priority, message):
    guard = guarded(blocker("topic", "water"), blocker("helpline", "house", priority=priority))
    text = "the water" + " and the time" * 10 + " house ."
    assert guard.generate(tiny.chat(text)).text == guard.generate(tiny.chat("house water")).text == message
    for pieces in ([text], iter(text)):
        *sent, last = guard.screen(pieces)
        assert (last.text, "the ".startswith("".join(chunk.text for chunk in sent))) == (message, True)
    dictate(monkeypatch, guard, "time", text)
    assert guard.generate("time").text == message


def test_a_threshold_of_1_never_fires(guarded):
    guard = guarded(tiny.policy(threshold=1, severity={"": 10}))
    check = guard.check("the zork zork zork")
    assert (check.flagged, round(check.scores["words"], 9)) == (False, 1)
