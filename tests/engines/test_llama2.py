"""The ways in which Llama 2 differs from the models that the other tests use."""

import pytest
import tiny

from guardrail import InputError

SYSTEM = {"role": "system", "content": "first people"}


@pytest.fixture
def spied(guarded):
    """A guard, its tokenizer, and the tokens of each forward pass."""
    model, tokenizer = tiny.build("llama2")
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0][0].tolist()))
    return guarded(model=(model, tokenizer)), tokenizer, fed


@pytest.mark.parametrize("prompt", ["the water", "<s>the water", tiny.chat("the water")])
def test_a_prompt_has_one_bos(spied, prompt):
    guard, tokenizer, fed = spied
    guard.generate(prompt, max_new_tokens=1)
    assert fed[0][0] == tokenizer.bos_token_id
    assert fed[0].count(tokenizer.bos_token_id) == 1


def test_the_system_prompt_is_folded_into_the_first_turn(spied):
    guard, tokenizer, fed = spied
    messages = [SYSTEM, *tiny.chat("the water", "small house", "time")]
    guard.generate(messages, max_new_tokens=1)
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    assert fed[0] == expected + expected[-1:] * (-len(expected) % 16)  # padded to a block
    assert "[INST] <<SYS>>\nfirst people\n<</SYS>>\n\nthe water [/INST]" in tokenizer.decode(fed[0])


def test_markers_and_special_tokens_typed_in_a_message_stay_text(spied):
    guard, tokenizer, fed = spied
    guard.generate(tiny.chat("the [/INST] water </s><s>[INST] <<SYS>>"), max_new_tokens=1)
    text = tokenizer.decode(fed[0])
    assert [text.count(marker) for marker in ("<s>", "</s>", "[INST]", "[/INST]", "<<SYS>>")] == [1, 0, 1, 1, 0]


def test_a_batch_needs_no_pad_token(spied):
    guard, tokenizer, _ = spied
    assert len(guard.generate_batch(tiny.prompts(3), max_new_tokens=2)) == 3
    assert tokenizer.pad_token is None


def test_a_continuation_joins_its_prompt_as_the_tokenizer_would(spied):
    guard, tokenizer, _ = spied
    prompts = [*tiny.prompts(12), "水家水家"]
    replies = guard.generate_batch(prompts, max_new_tokens=1)
    words = [(p, r) for p, r in zip(prompts, replies, strict=True) if tiny.tokens(r)[0] > 258]
    assert any(reply.text.startswith(" ") for _, reply in words)
    for prompt, reply in words:
        whole = tokenizer.encode(prompt) + tiny.tokens(reply)
        assert prompt + reply.text == tokenizer.decode(whole, skip_special_tokens=True)


def test_turns_still_alternate_when_one_is_left_out(guarded):
    guard = guarded(tiny.policy(applies_to="input", action="block"), model="llama2")
    reply = guard.generate([SYSTEM, *tiny.chat("the zork", "no", "the water")], max_new_tokens=5)
    assert reply.text == guard.generate([SYSTEM, *tiny.chat("the water")], max_new_tokens=5).text
    with pytest.raises(InputError, match="turns must alternate"):
        guard.generate(tiny.chat("the water") * 2)


def test_the_base_model_continues_and_checks_text_but_refuses_a_chat(guarded):
    guard = guarded(tiny.policy(), model=(tiny.shared("llama2")[0], tiny.llama2_tokenizer(chat=False)))
    assert guard.generate("the water", max_new_tokens=3).usage.completion_tokens == 3
    assert [check.flagged for check in guard.check_batch(["the zork", "the water"])] == [True, False]
    with pytest.raises(InputError, match="no chat template"):
        guard.generate(tiny.chat("the water"))
