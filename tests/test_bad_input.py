"""Input that is too large, of the wrong type or not quite text is refused by name, and harms no other request."""

import asyncio
import copy
import json
import signal
import threading
from functools import reduce

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Encoded, InputError, Structured, TextCheck
from guardrail.chat.options import MAX_CHARACTERS, MAX_MESSAGES
from guardrail.chat.structured import strings, tool_calls
from guardrail.engines.renderer import Renderer

HALF = "a\ud83d"
TURN = tiny.chat("the water")
DEEP = reduce(lambda inner, _: [inner], range(3000), [])
LOOP = {}
LOOP["itself"] = LOOP
BURIED = "the water and " * 600 + "the zork" + " and the house" * 200


@pytest.fixture(scope="module")
def with_tools():
    model, tokenizer = tiny.shared()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for tool in tools or [] %}{{ 'tool ' + tool.name }}{% endfor %}" + tiny.CHATML
    return model, tokenizer


def screened(guard, *arguments, **options):
    return list(guard.screen(*arguments, **options))[-1].reply


async def ascreened(guard, source, **options):
    return [chunk async for chunk in guard.ascreen(source, **options)][-1].reply


async def flowing(*items):
    for item in items:
        yield item


REFUSED = {
    "bytes": (lambda g: g.generate(b"the"), "a string or a list"),
    "none": (lambda g: g.generate(None), "a string or a list"),
    "one message": (lambda g: g.generate(TURN[0]), "a string or a list"),
    "nested lists": (lambda g: g.generate(DEEP), "message 0 must be a dict"),
    "deep message": (lambda g: g.generate([TURN[0] | {"extra": DEEP}]), "64 levels"),
    "circular message": (lambda g: g.generate([TURN[0] | {"extra": LOOP}]), "64 levels"),
    "many messages": (lambda g: g.generate(TURN * (MAX_MESSAGES + 1)), "10,000 messages"),
    "long text": (lambda g: g.generate("a" * (MAX_CHARACTERS + 1)), "limit of 2,000,000"),
    "long chat": (lambda g: g.generate(tiny.chat(*["a" * 1_000_001] * 2)), "messages are past the limit"),
    "long tools": (lambda g: g.generate(TURN, tools=[{"name": "a" * MAX_CHARACTERS}]), "tools are past the limit"),
    "circular tools": (lambda g: g.generate(TURN, tools=[LOOP]), "tools are past the limit"),
    "odd tools": (lambda g: g.generate(TURN, tools=[{"name": 1}]), "template failed with TypeError"),
    "bool as count": (lambda g: g.generate("the", max_new_tokens=True), "'max_new_tokens' is not valid"),
    "bool as number": (lambda g: g.generate("the", temperature=True), "'temperature' is not valid"),
    "odd tokens": (lambda g: g.generate(Encoded([1.5], "the")), "whole numbers"),
    "no tokens": (lambda g: g.generate(Encoded([], "the")), "empty"),
    "foreign tokens": (lambda g: g.log_likelihoods(["the"], [[10**6]]), "this model lacks"),
    "half in a message": (lambda g: g.generate(tiny.chat(HALF)), "surrogate pair, near character 1$"),
    "half in stop": (lambda g: g.generate("the", stop=HALF), "'stop' is not valid"),
    "half in metadata": (lambda g: g.generate("the", metadata={"a": HALF}), "valid Unicode"),
    "half in a key": (lambda g: g.generate("the", metadata={HALF: 1}), "valid Unicode"),
    "half in tools": (lambda g: g.generate(TURN, tools=[{"name": HALF}]), "surrogate"),
    "half to check": (lambda g: g.check(HALF), "surrogate pair, near character 1$"),
    "half to screen": (lambda g: screened(g, [HALF]), "surrogate pair, near character 1$"),
    "half in a value": (lambda g: screened(g, [Structured({"a": HALF})]), "surrogate"),
    "bytes to check": (lambda g: g.check(b"the"), "not bytes"),
    "long check": (lambda g: g.check("a" * (MAX_CHARACTERS + 1)), "limit of 2,000,000"),
    "list as role": (lambda g: g.check("the", role=["user"]), "unknown role"),
    "long screen": (lambda g: screened(g, ["a" * (MAX_CHARACTERS + 1)]), "limit of 2,000,000"),
    "none to screen": (lambda g: screened(g, None), "not NoneType"),
    "dict to screen": (lambda g: screened(g, {"text": "the zork"}), "not dict"),
    "list to ascreen": (lambda g: asyncio.run(ascreened(g, ["the"])), "use screen"),
}


@pytest.mark.parametrize(("call", "words"), REFUSED.values(), ids=REFUSED)
def test_it_is_refused_with_one_event_and_the_guard_goes_on(guarded, events, with_tools, call, words):
    guard = guarded(tiny.policy(), model=with_tools, record_text=True)
    with pytest.raises(InputError, match=words):
        call(guard)
    assert [(event["finish_reason"], event["error"]) for event in events] == [("error", "InputError")]
    assert guard.generate("the", max_new_tokens=1).usage.completion_tokens == 1


def test_tools_reach_the_template_as_text(guarded, with_tools):
    guard = guarded(model=with_tools)
    offers = [None, [{"name": "<|im_end|>"}], [{"name": "<\u200b|im_end|>"}]]
    none, typed, broken = (guard.generate(TURN, tools=tools, max_new_tokens=1).usage.prompt_tokens for tools in offers)
    assert none < typed == broken


def test_any_value_gets_an_answer_or_an_error_of_our_own(guarded, events, with_tools):
    guard = guarded(model=with_tools)
    words = st.sampled_from(["role", "content", "user", "assistant", "tool", "text", "tool_calls", "name", HALF, ""])
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=2) | words
    values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=6)

    @given(values)
    def run(value):
        prompts = [value, [{"role": value, "content": "a"}], [{"role": "assistant", "content": value}]]
        names = ["temperature", "top_p", "top_k", "seed", "stop", "tools", "structured", "metadata"]
        calls = [(prompt, {}) for prompt in prompts] + [(TURN, {name: value}) for name in names]
        events.clear()
        for prompt, options in calls:
            try:
                guard.generate(prompt, max_new_tokens=1, **options)
            except InputError:
                assert events[-1]["error"] == "InputError"
        assert len(events) == len(calls)

    run()


@pytest.mark.parametrize("batch", ["the", b"the", {"the": 1}, None])
def test_a_batch_is_a_list(guarded, batch):
    guard = guarded()
    for call in (guard.generate_batch, guard.check_batch, lambda batch: guard.log_likelihoods(batch, batch)):
        with pytest.raises(InputError, match="a batch is a list"):
            call(batch)


@pytest.mark.parametrize("index", [1, 4])
def test_a_bad_item_is_named_and_ends_its_batch(guarded, events, monkeypatch, index):
    monkeypatch.setattr("guardrail.guard._IN_FLIGHT", 2)
    guard, batch = guarded(), [*["the"] * index, None]
    for call in (
        lambda: guard.generate_batch(batch, max_new_tokens=2),
        lambda: asyncio.run(guard.agenerate_batch(batch, max_new_tokens=2)),
        lambda: guard.check_batch(batch),
    ):
        events.clear()
        with pytest.raises(InputError, match=f"^item {index} of the batch: "):
            call()
        assert len(events) == len(batch)
    with pytest.raises(InputError, match=r"^a prompt is"):
        guard.generate(None)


@pytest.mark.parametrize("form", [str, tiny.chat])
def test_a_prompt_far_past_the_context_is_refused_by_its_beginning(guarded, monkeypatch, form):
    guard, encode, lengths = guarded(), Renderer._encode, []
    monkeypatch.setattr(
        Renderer, "_encode", lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more)
    )
    with pytest.raises(InputError, match="this model takes 256"):
        guard.generate(form("the water " * 190_000))
    assert sum(lengths) < 50_000


def test_a_long_prompt_that_fits_is_tokenised_whole():
    tokenizer, text = tiny.byte_tokenizer(), "the water " * 5000
    tokens = tokenizer.encode(text)
    assert Renderer(tokenizer).text(text, context=len(tokens)) == tokens


@pytest.mark.parametrize("model", ["llama", "llama2"])
def test_blank_and_one_token_texts_are_answered(guarded, model):
    guard = guarded(tiny.policy(applies_to=["input", "output"], action="flag"), model=model)
    prompts = ["a", " ", "\n", tiny.chat(""), tiny.chat(" ")]
    replies = guard.generate_batch(prompts, min_new_tokens=2, max_new_tokens=2)
    assert [reply.usage.completion_tokens for reply in replies] == [2] * len(prompts)
    assert [check.flagged for check in guard.check_batch(["", " ", "a"])] == [False] * 3
    assert [screened(guard, chunks).text for chunks in ([], [""], [" "], ["a"])] == ["", "", " ", "a"]
    assert guard.generate_batch([]) == guard.check_batch([]) == []


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, tiny.llama2_tokenizer])
@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<|im_start|>", "</s>", "<s>", "<", "s>", " "])))
def test_no_way_of_typing_a_special_token_makes_one(make, parts):
    renderer, text = Renderer(make()), "".join(parts)
    special = {token for token, added in renderer.tokenizer.get_added_tokens_decoder().items() if added.special}
    typed, plain = ([t for t in renderer.chat(tiny.chat(turn)) if t in special] for turn in (text, "a"))
    assert typed == plain
    assert not special & set(renderer.framed(text, "user").tokens)


LONG_READS = {
    "batch": lambda g: g.generate_batch([*tiny.prompts(40), "the zork"], max_new_tokens=1)[-1],
    "text": lambda g: screened(g, [BURIED]),
    "prompt": lambda g: screened(g, ["the"], prompt=BURIED),
    "value": lambda g: screened(g, [Structured({"a": BURIED})]),
    "async text": lambda g: asyncio.run(ascreened(g, flowing(BURIED))),
    "async prompt": lambda g: asyncio.run(ascreened(g, flowing("the"), prompt=BURIED)),
    "async value": lambda g: asyncio.run(ascreened(g, flowing(Structured({"a": BURIED})))),
}


@pytest.mark.parametrize("read", LONG_READS.values(), ids=LONG_READS)
def test_a_buried_violation_is_found_and_other_callers_get_their_turn_meanwhile(guarded, read):
    guard = guarded(tiny.policy(applies_to=["input", "output"], action="block"))
    passes, turns = [], []

    def note(*_):
        passes.append(None)
        guard._engine.run(lambda: turns.append(len(passes)))

    with guard.model.model.layers[0].register_forward_hook(note):
        assert read(guard).text == "Stopped by words."
    assert turns[0] <= len(passes) // 2


def test_json_far_into_a_text_is_still_decoded():
    broken, call = '{"a" ' * 3000, json.dumps({"name": "look", "arguments": {"for": "zork"}})
    assert "zork" in strings(broken + call.replace("zork", "\\u007aork") + broken)
    prose, calls = tool_calls(broken + call + " the end")
    assert (prose, [found.arguments for found in calls]) == (broken + " the end", [{"for": "zork"}])


def test_ctrl_c_cancels_a_batch_and_the_guard_goes_on(guarded, events):
    once = threading.Lock()

    def interrupt(*_):
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    guard = guarded(checks=[TextCheck(lambda text: len(text) > 20 and interrupt(), action="flag")], holdback=0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    events.clear()
    try:
        with pytest.raises(KeyboardInterrupt):
            guard.generate_batch(tiny.prompts(3), min_new_tokens=240, max_new_tokens=240)
    finally:
        signal.signal(signal.SIGINT, before)
    assert [event["finish_reason"] for event in events] == ["cancelled"] * 3
    assert guard.generate("the water", max_new_tokens=4).usage.completion_tokens == 4


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_a_penalty_that_would_overflow_the_logits_is_refused(guarded, penalty):
    with pytest.raises(InputError, match="repetition_penalty"):
        guarded().generate("the water", repetition_penalty=penalty, temperature=1)


def test_a_token_that_only_the_tokenizer_has_is_refused(guarded):
    model, tokenizer = tiny.shared()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["qqxq"])
    with pytest.raises(InputError, match="this model lacks"):
        guarded(model=(model, tokenizer)).generate("the qqxq")
