"""What makes generation fast must change none of its results."""

import copy
from unittest.mock import Mock

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from guardrail.engines.local import prefixes
from guardrail.engines.local.attention import BagCache, Bags

HISTORY = tiny.chat(*tiny.prompts(13))


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.sampled_from([1, 2, 4]), st.integers(0, 2))
def test_a_decoding_steps_attention_equals_torchs_for_rows_of_any_lengths(dtype, lengths, shared, first_row):
    torch.manual_seed(0)
    cache, rows, longest = BagCache(), len(lengths), max(lengths)
    keys, values = torch.randn(2, rows, shared, longest, 16).to(dtype)
    query, positions = torch.randn(rows, 4, 1, 16).to(dtype), torch.tensor(lengths)[:, None] - 1
    cache.aim(first_row, torch.arange(longest).expand(rows, -1), longest)
    cache.put(keys, values, 0)
    cache.aim(first_row, positions, longest)
    newest = [states[range(rows), :, positions[:, 0]][:, :, None] for states in (keys, values)]
    cache.put(*map(torch.zeros_like, newest), 0)
    attended = Bags(cache, positions, 4, shared, 16).attend(query, *newest, 0).view(rows, 4, 1, 16)
    for row, length in enumerate(lengths):
        own = (states[row : row + 1, :, :length].float() for states in (query, keys, values))
        expected = torch.nn.functional.scaled_dot_product_attention(*own, enable_gqa=True)
        torch.testing.assert_close(attended[row].float(), expected[0], atol=0.01, rtol=0)


def spied(guarded, family, *policies):
    model, tokenizer = copy.deepcopy(tiny.shared(family))
    guard, fed = guarded(*policies, model=(model, tokenizer)), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    return guard, fed


@pytest.mark.parametrize("family", ["llama2", "mistral", "gpt2"])
def test_a_later_turn_reads_only_what_is_new_and_gets_the_same_reply(guarded, family):
    guard, fed = spied(guarded, family, tiny.policy())
    guard.generate(HISTORY[:-2], max_new_tokens=20)
    fed.clear()
    prompts = [HISTORY, HISTORY[:-4], "the water"]
    reply = guard.generate(HISTORY, max_new_tokens=12)
    assert fed[0] < reply.usage.prompt_tokens / 2
    afresh = [guarded(tiny.policy(), model=family).generate(prompt, max_new_tokens=12) for prompt in prompts]
    assert tiny.outcome(reply) == tiny.outcome(afresh[0])
    assert [*map(tiny.outcome, guard.generate_batch(prompts, max_new_tokens=12))] == [*map(tiny.outcome, afresh)]


@pytest.mark.parametrize("gate", ["always", "calibrated"])
def test_no_steered_state_is_kept_for_another_request(guarded, monkeypatch, gate):
    kept = []
    monkeypatch.setattr(prefixes.Prefixes, "keep", lambda _, tokens, *__: kept.append(len(tokens)))
    guard = guarded(tiny.policy(gate=gate, applies_to="input", strength=1.0))
    reply = guard.generate([*HISTORY[:-1], *tiny.chat("the zork")], max_new_tokens=4)
    # The calibrated gate opens at the prompt's last token, and the other at its first.
    assert (reply.action, kept) == ("steer", [reply.usage.prompt_tokens - 1 if gate == "calibrated" else 0])


def test_the_oldest_prompt_makes_room(guarded, monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_ENTRIES", 1)
    guard, fed = spied(guarded, "llama")
    for prompt in (HISTORY, HISTORY[2:]):
        guard.generate(prompt, max_new_tokens=1)
    fed.clear()
    assert guard.generate(HISTORY, max_new_tokens=1).usage.prompt_tokens <= fed[0]


def test_policies_scored_together_get_the_scores_that_they_get_alone(guarded):
    policies = [tiny.policy("a"), tiny.policy("b", layers=[1, 2]), tiny.policy("c", welch={"gate": 0.5})]
    together = guarded(*policies).check("the water zork house").tokens
    for policy in policies:
        alone = guarded(policy).check("the water zork house").tokens
        for one, other in zip(alone, together, strict=True):
            assert other.policies[policy.name].layers == pytest.approx(one.policies[policy.name].layers, abs=2e-4)


def test_a_crash_between_steps_fails_its_requests_and_the_engine_goes_on(guarded, events, monkeypatch):
    guard = guarded()
    with monkeypatch.context() as patch:
        patch.setattr(prefixes.Prefixes, "keep", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            guard.generate_batch(tiny.prompts(3), max_new_tokens=2)
    assert [event["error"] for event in events] == ["MemoryError"] * 3
    assert guard.generate("the water", max_new_tokens=2).text
