"""Most clients can only append, so a block's message must not run on from the text that they already show."""

import pytest
import tiny
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.output_parsers import StrOutputParser
from transformers import TextIteratorStreamer
from writer import dictate

from guardrail.integrations.langchain import ChatLatentGuard, guard_runnable
from guardrail.integrations.transformers import guard_model

POLICY = {"name": "listed", "words": ["Acme"], "action": "block", "message": "No."}
CASES = [("the water and Acme house", "the water and\n\nNo."), ("Acme and the house", "No.")]


def shown(pieces):
    return "".join(getattr(piece, "content", piece) for piece in pieces).replace(" \n", "\n")


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_in_the_chat_model(guarded, monkeypatch, text, expected):
    guard = guarded(POLICY)
    dictate(monkeypatch, guard, tiny.chat("time"), text)
    assert shown(ChatLatentGuard(guard=guard).stream("time")) == expected
    assert ChatLatentGuard(guard=guard).invoke("time").content == "No."


@pytest.mark.parametrize(("text", "expected"), CASES)
@pytest.mark.parametrize("parsed", [False, True])
def test_around_a_chain(guarded, text, expected, parsed):
    model = GenericFakeChatModel(messages=iter([text]))
    assert (
        shown(guard_runnable(model | StrOutputParser() if parsed else model, guarded(POLICY)).stream("time"))
        == expected
    )


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_in_a_transformers_streamer(guarded, monkeypatch, text, expected):
    model, tokenizer = tiny.shared()
    dictate(monkeypatch, guarded(), tiny.chat("time"), text)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    inputs = tokenizer.apply_chat_template(tiny.chat("time"), add_generation_prompt=True, return_tensors="pt")
    guard_model(model, tokenizer, [POLICY]).generate(**inputs, streamer=streamer, max_new_tokens=20)
    assert shown(streamer) == expected
