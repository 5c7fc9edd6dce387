import asyncio
import threading
import uuid

import pytest
import tiny
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.globals import set_llm_cache
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from pydantic import ValidationError

from guardrail import InputError
from guardrail.chat.options import parse_prompt
from guardrail.integrations.langchain import ChatLatentGuard
from guardrail.integrations.langchain.messages import to_prompt

PROMPTS = tiny.prompts(12)


class Listener(BaseCallbackHandler):
    def __init__(self):
        self.heard = []

    def _hear(self, *args, **kwargs):
        self.heard.append((args, kwargs))

    on_llm_new_token = on_llm_end = on_llm_error = _hear


async def collect(items):
    return [item async for item in items]


def chat_model(guard, **options):
    return ChatLatentGuard(guard=guard, **{"max_tokens": 12, "temperature": 0} | options)


FORMS = {
    "invoke": lambda model, text, config: [model.invoke(text, config)],
    "ainvoke": lambda model, text, config: [asyncio.run(model.ainvoke(text, config))],
    "batch": lambda model, text, config: model.batch([text], [config]),
    "stream": lambda model, text, config: list(model.stream(text, config)),
    "astream": lambda model, text, config: asyncio.run(collect(model.astream(text, config))),
    "streaming invoke": lambda model, text, config: [model.invoke(text, config, stream=True)],
    "events v3": lambda model, text, config: [model.stream_events(text, config, version="v3").output],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_guards_reply_and_names_its_run(guarded, events, form):
    guard, run_id = guarded(), uuid.uuid4()
    config = {"run_id": run_id, "tags": ["shop"], "metadata": {"user": 7}}
    messages = FORMS[form](chat_model(guard, stop=["never said"]), "the water", config)
    (event,) = events
    reply = guard.generate(tiny.chat("the water"), max_new_tokens=12, temperature=0)
    assert "".join(message.text for message in messages) == reply.text
    assert messages[-1].usage_metadata["total_tokens"] == reply.usage.total_tokens
    assert messages[-1].response_metadata["latentguard"]["request_id"] == event["request_id"]
    assert event["metadata"] == {"user": 7, "run_id": str(run_id), "parent_run_id": None, "tags": ["shop"]}


def test_a_chains_tags_reach_the_event(guarded, events):
    list(
        (chat_model(guarded()) | StrOutputParser()).stream("the water", {"tags": ["shop"], "run_id": uuid.UUID(int=1)})
    )
    assert "shop" in events[0]["metadata"]["tags"]
    assert events[0]["metadata"]["parent_run_id"] == str(uuid.UUID(int=1))


def test_a_batch_equals_its_rows_and_each_has_its_own_event(guarded, events):
    model = chat_model(guarded())
    configs = [{"metadata": {"row": row}} for row in range(len(PROMPTS))]
    alone = [model.invoke(prompt).text for prompt in PROMPTS]
    for batch in (model.batch(PROMPTS, configs), asyncio.run(model.abatch(PROMPTS, configs))):
        assert [message.text for message in batch] == alone
        rows = {event["request_id"]: event["metadata"].get("row") for event in events}
        assert [rows[m.response_metadata["latentguard"]["request_id"]] for m in batch] == list(range(len(PROMPTS)))


def test_a_batch_is_all_in_flight_at_once(guarded, monkeypatch):
    guard, together = guarded(), threading.Barrier(40, timeout=60)
    generate = guard.generate
    monkeypatch.setattr(guard, "generate", lambda **request: (together.wait(), generate(**request))[1])
    assert len(chat_model(guard).batch(tiny.prompts(40))) == 40


def test_a_bad_row_fails_alone(guarded):
    good, bad = chat_model(guarded()).batch(["the water", "water " * 999], return_exceptions=True)
    assert (type(good), type(bad)) == (AIMessage, InputError)


def test_stop_words_and_a_calls_own_options(guarded):
    model = chat_model(guarded())
    text = model.invoke("the water").text
    stop = text[len(text) // 2 :]
    assert model.invoke("the water", stop=[stop]).text == text[: text.index(stop)]
    assert model.invoke("the water", max_tokens=2).usage_metadata["output_tokens"] == 2


def test_unknown_options_are_refused(guarded):
    with pytest.raises(ValidationError, match="temprature"):
        chat_model(guarded(), temprature=1)
    with pytest.raises(InputError, match="logprobs"):
        chat_model(guarded()).invoke("hi", logprobs=True)


def test_no_cache_answers_for_the_guard(guarded, events):
    model = chat_model(guarded())
    set_llm_cache(InMemoryCache())
    try:
        model.invoke("hi")
        model.invoke("hi")
    finally:
        set_llm_cache(None)
    assert len(events) == 2
    with pytest.raises(ValidationError):
        chat_model(model.guard, cache=True)


def test_withheld_text_reaches_no_chunk_callback_or_event(guarded):
    model, free = chat_model(guarded(tiny.policy(action="block"), holdback=2), max_tokens=60), guarded()
    for prompt in PROMPTS:
        chunks = list(model.stream(prompt))
        if len(chunks) > 1 and chunks[-1].response_metadata["latentguard"]["blocked"]:
            break
    else:
        pytest.fail("no reply was blocked part of the way through")
    unguarded = chat_model(free, max_tokens=60).invoke(prompt).text
    withheld = [word for word in tiny.BAD_WORDS if f" {word}" in unguarded]
    assert withheld
    listener = Listener()
    seen = [form(model, prompt, {"callbacks": [listener]}) for form in FORMS.values()]
    seen += [asyncio.run(collect((model | StrOutputParser()).astream_events(prompt))), listener.heard]
    assert listener.heard
    assert not [word for word in withheld if word in repr(seen)]
    assert model.invoke(prompt).text == model.invoke(prompt, stream=True).text == "Stopped by words."


def test_a_closed_stream_leaves_its_event(guarded, events):
    stream = chat_model(guarded(), max_tokens=200, min_new_tokens=200).stream("the water")
    next(stream)
    stream.close()
    assert len(events) == 1


def test_content_blocks_become_text_and_nothing_unread_passes():
    call = {"name": "look", "args": {"at": "sky"}, "id": "1"}
    prompt = to_prompt(
        [
            HumanMessage([{"type": "text", "text": "one"}, "two"]),
            AIMessage([{"type": "reasoning", "reasoning": "hm"}], tool_calls=[call]),
            ToolMessage("blue", tool_call_id="1"),
        ]
    )
    assert [(m["role"], m["content"]) for m in parse_prompt(prompt)] == [
        ("user", "one\ntwo"),
        ("assistant", ""),
        ("tool", "blue"),
    ]
    assert prompt[1]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"at": "sky"}}
    with pytest.raises(InputError, match="reads only text"):
        to_prompt([HumanMessage([{"type": "image", "base64": "AA==", "mime_type": "image/png"}])])
