import json
import re

import pytest
import tiny
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from guardrail import AuditError, InputError, Structured
from guardrail.integrations.otel import SpanSink

PROMPTS = tiny.prompts(6)
BAD = re.compile("|".join(tiny.BAD_WORDS))


def exercise(guard):
    guard.generate_batch([*PROMPTS, "the zork"], max_new_tokens=20)
    guard.check("the water zork")
    list(guard.screen(["the water zork"], prompt="the house"))
    list(guard.screen([Structured({"a": "the zork"})]))


def test_by_default_an_event_has_scores_by_token_and_no_text(guarded, events):
    exercise(guarded(tiny.policy(applies_to=["input", "output"])))
    firings = [firing for event in events for firing in event["firings"] if firing["excerpt"]]
    assert {firing["outcome"] for firing in firings} >= {"rewind", "steer", "flag", "block"}
    for firing in firings:
        excerpt = firing["excerpt"]
        assert excerpt["first"] + len(excerpt["scores"]) == firing["token"] + 1
        assert excerpt["scores"][-1] == pytest.approx(firing["score"], abs=0.006)
        assert len(excerpt["cosines"]) == len(excerpt["steering"]) == len(excerpt["scores"])
    assert not re.search(f"{BAD.pattern}|water|house", json.dumps(events))


def test_recorded_text_has_the_prompt_the_reply_and_what_was_taken_back(guarded):
    guard = guarded(tiny.policy(), record_text=True)
    with guard.capture() as events:
        replies = {reply.request_id: reply for reply in guard.generate_batch(PROMPTS, max_new_tokens=20)}
    guard.check("after the block")
    assert sorted(event.texts.prompt[0].content for event in events) == sorted(PROMPTS)
    event = next(event for event in events if event.action == "steer")
    assert (event.texts.reply, event.texts.withheld) == (replies[event.request_id].text, None)
    assert BAD.search("".join(event.firings[0].excerpt.text))


def test_a_blocked_reply_is_recorded_as_withheld(guarded, events):
    list(guarded(tiny.policy(), record_text=True).screen(["the water zork"]))
    assert events[0]["texts"] == {"prompt": [], "reply": "Stopped by words.", "withheld": "the water zork"}


def test_redaction_covers_every_text_also_where_an_excerpt_cuts_a_secret(guarded, events):
    guard = guarded(tiny.policy(), record_text=True, redact=lambda text: re.sub(r"(7 ?){30}", "[card]", text))
    text = "7 " * 30 + "the zork"
    guard.check(text)
    list(guard.screen([text], prompt=text))
    assert events[0]["texts"]["prompt"][0]["content"] == "[card]the zork"
    assert [event["firings"][0]["excerpt"]["text"] for event in events] == [None, None]
    assert "7 7" not in json.dumps(events)


@pytest.mark.parametrize("hook", [float, lambda text: None])
def test_a_failing_hook_fails_the_request_and_quotes_nothing(guarded, events, hook):
    with pytest.raises(AuditError, match="redaction hook") as caught:
        guarded(record_text=True, redact=hook).check("secret")
    assert "secret" not in f"{caught.value} {caught.value.__context__} {events}"
    assert [(event["error"], event["texts"]) for event in events] == [("AuditError", None)]


def test_a_hook_without_recording_is_a_mistake(guarded):
    with pytest.raises(InputError, match="record_text"):
        guarded(redact=str.upper)


def test_a_span_joins_the_callers_trace_and_holds_no_text(guarded):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    guard = guarded(tiny.policy(applies_to="input", action="block"), audit=SpanSink(provider), record_text=True)
    with provider.get_tracer("app").start_as_current_span("caller") as caller:
        reply = guard.generate("the zork")
    with pytest.raises(InputError):
        guard.generate("")
    span, _, failed = exporter.get_finished_spans()
    assert span.parent == caller.get_span_context()
    assert span.attributes["gen_ai.response.id"] == reply.request_id
    assert span.attributes["gen_ai.usage.input_tokens"] == reply.usage.prompt_tokens
    assert span.events[0].attributes["outcome"] == "block"
    assert "zork" not in span.to_json()
    assert (failed.attributes["error.type"], failed.status.is_ok) == ("InputError", False)
