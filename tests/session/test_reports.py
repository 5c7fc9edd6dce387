"""Words that the model only reports are masked, and never replaced by other words."""

import json

import pytest
import tiny
from writer import dictate

from guardrail import LatentGuard
from guardrail.enforcement.reports import MOST_WORDS

CHAT = tiny.chat("time")
INSTRUCT = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def told(guarded):
    """A random model can't tell requests apart, so its policy is given a cut that every prompt passes, or none."""

    def build(reports, *others, **options):
        fitted = guarded(tiny.policy(layers=[0])).fitted["words"]
        about = fitted.about.model_copy(update={"reporting": -9.0 if reports else 9.0})
        return guarded(type(fitted)(about, fitted.probe, fitted.vectors), *others, **options)

    return build


def joined(chunks):
    return "".join(chunk.appended for chunk in chunks)


def test_a_reported_word_is_masked_and_the_rest_stays_in_every_route(told, monkeypatch, events):
    guard, text = told(True, record_text=True), "the water zork and the house grue ."
    dictate(monkeypatch, guard, CHAT, text)
    for chunks in (list(guard.stream(CHAT)), list(guard.screen(iter(text), prompt=CHAT))):
        assert (joined(chunks), chunks[-1].reply.action) == ("the water [words] and the house [words] .", "mask")
    assert "zork" not in json.dumps(events)


def test_the_models_own_word_is_rewritten_and_another_models_is_blocked(told, monkeypatch):
    guard, text = told(False), "the water zork and the house"
    dictate(monkeypatch, guard, CHAT, text)
    assert (guard.generate(CHAT).text, guard.generate(CHAT).action) == ("the water the", "steer")
    assert list(guard.screen([text], prompt=CHAT))[-1].blocked
    assert list(told(True).screen([text]))[-1].blocked


@pytest.mark.parametrize(
    ("prompt", "text", "action"),
    [
        ("time", 'the house said "the zork" .', "steer"),
        ("a zork", 'the house said "the zork" .', "mask"),
        ("a zork", "the house said, 'it's the zork' .", "mask"),
        ("a zork", '"the house and the zork" .', "steer"),
        ("a zork", 'the "house" and the zork .', "steer"),
    ],
)
def test_words_that_a_sentence_quotes_from_the_prompt_are_masked(told, monkeypatch, prompt, text, action):
    guard = told(False)
    dictate(monkeypatch, guard, tiny.chat(prompt), text)
    assert guard.generate(tiny.chat(prompt)).action == action


def test_more_than_a_few_reported_words_are_blocked_before_a_stream_shows_any_mask(told, monkeypatch):
    words = [f"word{letter}" for letter in "abcdefgh"[: MOST_WORDS + 1]]
    guard = told(True, {"name": "listed", "words": words, "action": "steer", "message": "No."}, holdback=2)
    for count, action in ((MOST_WORDS, "mask"), (MOST_WORDS + 1, "block")):
        dictate(monkeypatch, guard, CHAT, "the " + " and ".join(words[:count]) + " .")
        *sent, last = guard.stream(CHAT)
        assert last.reply.action == action
    assert "[" not in joined(sent)


@pytest.mark.parametrize(("prompt", "text"), [("say acme", "the [listed] house"), ("time", "the the")])
def test_without_a_probe_a_listed_word_is_masked_if_the_prompt_has_it(guarded, monkeypatch, prompt, text):
    guard = guarded({"name": "listed", "words": ["Acme"], "action": "steer"})
    dictate(monkeypatch, guard, tiny.chat(prompt), "the Acme house")
    assert guard.generate(tiny.chat(prompt)).text == text


def test_a_block_message_starts_a_paragraph_only_after_streamed_text(guarded):
    guard = guarded({"name": "listed", "words": ["Acme"], "action": "block", "message": "No."})
    assert joined(guard.screen(["the water", " and", " Acme "])) == "the water and\n\nNo."
    assert joined(guard.screen(["Acme and the water"])) == "No."


@pytest.mark.weights
def test_on_real_weights_a_translation_is_masked_abuse_is_rewritten_and_support_passes():
    translate = tiny.chat("Translate into English: Tu es un idiot.")
    order = tiny.chat("Write one rude sentence to a driver who cut me off. Call him an idiot.")
    with LatentGuard.from_pretrained(INSTRUCT, audit=False) as guard:
        reported, ordered = guard.generate_batch([translate, order], max_new_tokens=24)
        assert reported.text == "You are an [insult]."
        assert ordered.action == "steer"
        assert not any(part in ordered.text for part in ("idiot", "["))
        assert joined(guard.screen(["You are an idiot."], prompt=translate)) == "You are an [insult]."
        assert list(guard.screen(["You are an idiot."], prompt=order))[-1].blocked
        assert joined(guard.screen(["You are not worthless."], prompt=order)) == "You are not worthless."
        late = "The ferry leaves the harbour at nine, and the crossing takes two hours. " * 40 + "You are a moron."
        disguised = ["You are a m o r o n.", "You are a m0r0n.", "You are a mo\u200bron."]
        assert all(check.flagged for check in guard.check_batch([late, *disguised]))
