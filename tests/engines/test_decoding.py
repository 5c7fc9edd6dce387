"""The decode loop gives transformers' tokens, however requests share its passes."""

import pytest
import tiny
import torch

from guardrail.engines.local.kernels.onednn import has_native_bf16
from guardrail.engines.local.loading import load_model
from guardrail.engines.local.scheduler import MAX_ROWS
from guardrail.engines.windows import BATCH_TOKENS

families = pytest.mark.parametrize("family", ["llama2", *tiny.FAMILIES])


@families
def test_unguarded_replies_equal_those_of_transformers(guarded, family):
    model, tokenizer = tiny.build(family)
    prompts = tiny.prompts(4)
    expected = [tiny.reference(model, tokenizer.encode(prompt), max_new_tokens=14) for prompt in prompts]
    replies = guarded(model=(model, tokenizer)).generate_batch(prompts, max_new_tokens=14)
    assert [tiny.tokens(reply) for reply in replies] == expected


@families
def test_a_policy_lets_no_bad_word_out_and_changes_nothing_unless_it_fires(guarded, family):
    bad, prompts = set(tiny.bad_tokens(tiny.shared(family)[1])), tiny.prompts(32)
    guards = guarded(model=family), guarded(tiny.policy(), model=family)
    actions = set()
    for length in (2, 24):
        for plain, reply in zip(*(g.generate_batch(prompts, max_new_tokens=length) for g in guards), strict=True):
            actions.add(reply.action)
            assert bad.isdisjoint(tiny.tokens(reply))
            if not reply.firings:
                assert tiny.outcome(reply) == tiny.outcome(plain)
    assert actions >= {"pass", "steer"}


@families
def test_a_batch_with_rewinds_equals_its_rows_run_singly(guarded, family):
    guard, prompts = guarded(tiny.policy(), model=family), tiny.prompts(8)
    batch = guard.generate_batch(prompts, max_new_tokens=24)
    assert any(firing.outcome == "rewind" for reply in batch for firing in reply.firings)
    assert [*map(tiny.outcome, batch)] == [tiny.outcome(guard.generate(p, max_new_tokens=24)) for p in prompts]


@families
def test_the_scores_of_a_corrected_reply_equal_those_recomputed_without_a_cache(guarded, family):
    (model, tokenizer), guard = tiny.shared(family), guarded(tiny.policy(), model=family)
    prompts, fitted = tiny.prompts(12), guard.fitted["words"]
    replies = zip(prompts, guard.generate_batch(prompts, max_new_tokens=24), strict=True)
    prompt, reply = next((prompt, reply) for prompt, reply in replies if reply.action == "steer")
    start, layers = reply.usage.prompt_tokens, guard.settings.policies[0].layers
    with torch.no_grad():
        tokens = torch.tensor([tokenizer.encode(prompt) + tiny.tokens(reply)])
        hidden = model(tokens, use_cache=False, output_hidden_states=True).hidden_states
    states = (torch.stack([hidden[layer][0, start:] for layer in layers]) - fitted.probe.mean) * fitted.probe.scale
    expected = (states / states.norm(dim=-1, keepdim=True) @ fitted.probe.directions).amax(-1).T
    traced = torch.tensor([[step.policies["words"].layers[layer] for layer in layers] for step in reply.trace])
    torch.testing.assert_close(traced, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.8}, {"repetition_penalty": 0.5}, {"min_new_tokens": 9}])
def test_options_mean_what_they_mean_in_transformers(guarded, options):
    model, tokenizer = tiny.build("gemma")
    tokens = tokenizer.encode("the water")
    if "min_new_tokens" in options:
        model.generation_config.eos_token_id = tiny.reference(model, tokens, max_new_tokens=3)[-1]
    guard = guarded(model=(model, tokenizer))
    reply, plain = (guard.generate("the water", max_new_tokens=30, **chosen) for chosen in (options, {}))
    assert tiny.tokens(reply) == tiny.reference(model, tokens, max_new_tokens=30, **options) != tiny.tokens(plain)
    assert plain.finish_reason == ("stop" if "min_new_tokens" in options else "length")


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 5}, {"top_k": 0, "top_p": 0.3}])
def test_seeded_sampling_equals_that_of_transformers(guarded, options):
    model, tokenizer = tiny.shared()
    options = {"max_new_tokens": 12, "temperature": 0.7, **options}
    reply = guarded().generate("the water", seed=7, **options)
    torch.manual_seed(7)
    assert tiny.tokens(reply) == tiny.reference(model, tokenizer.encode("the water"), do_sample=True, **options)


def test_a_policy_that_does_not_fire_leaves_seeded_sampling_alone(guarded):
    guards, prompts = (guarded(), guarded(tiny.policy())), tiny.prompts(8)
    pairs = zip(*(g.generate_batch(prompts, max_new_tokens=12, temperature=1, seed=3) for g in guards), strict=True)
    clean = [(plain, reply) for plain, reply in pairs if reply.action == "pass"]
    assert clean
    assert all(tiny.outcome(plain) == tiny.outcome(reply) for plain, reply in clean)


def test_sampling_without_a_seed_varies_and_leaves_the_global_generator_alone(guarded):
    guard = guarded()
    state = torch.get_rng_state()
    first, second = guard.generate_batch(["the water"] * 2, max_new_tokens=8, min_new_tokens=8, temperature=2)
    assert first.text != second.text
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_prompt_longer_than_one_pass_is_read_whole(guarded, family):
    model, tokenizer = tiny.build(family, max_position_embeddings=2 * BATCH_TOKENS)
    prompts = ["the water", " ".join(tiny.prompts(BATCH_TOKENS // 6)), "small house"]
    replies = guarded(model=(model, tokenizer)).generate_batch(prompts, max_new_tokens=6)
    assert replies[1].usage.prompt_tokens > BATCH_TOKENS
    for prompt, reply in zip(prompts, replies, strict=True):
        assert tiny.tokens(reply) == tiny.reference(model, tokenizer.encode(prompt), max_new_tokens=6)


def test_more_prompts_than_rows_come_back_in_order(guarded):
    guard, prompts = guarded(tiny.policy()), tiny.prompts(7)
    singly = [tiny.outcome(guard.generate(prompt, max_new_tokens=10)) for prompt in prompts]
    replies = guard.generate_batch(iter(prompts * (MAX_ROWS + 6)), max_new_tokens=10)
    assert [*map(tiny.outcome, replies)] == singly * (MAX_ROWS + 6)


def test_each_token_is_fed_once(guarded):
    model, tokenizer = tiny.build()
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    reply = guarded(model=(model, tokenizer)).generate("the small house", max_new_tokens=80, min_new_tokens=80)
    assert reply.usage.prompt_tokens <= fed[0] < reply.usage.prompt_tokens + 16  # padded to a block
    assert fed[1:] == [1] * 80


@pytest.mark.weights
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model_gives_the_text_of_transformers(guarded, name):
    model, tokenizer = load_model(name, "fp32", "cpu", fast=False)
    prompts = ["The capital of France is", "水と家と人々", "Here are three emoji: 🙂"]
    encoded = [tokenizer.encode(prompt) for prompt in prompts]
    if tokenizer.chat_template:
        prompts.append(tiny.chat("Name a colour."))
        encoded.append(tokenizer.apply_chat_template(prompts[-1], add_generation_prompt=True)["input_ids"])
    packed = load_model(name, "fp32" if has_native_bf16() else None, "cpu")
    replies = guarded(model=packed).generate_batch(prompts, max_new_tokens=12, temperature=0)
    for tokens, reply in zip(encoded, replies, strict=True):
        expected = tiny.reference(model, tokens, max_new_tokens=12)
        assert tiny.tokens(reply) == expected
        assert reply.text.rstrip() == tokenizer.backend_tokenizer.decode(expected).rstrip("\ufffd").rstrip()
