"""What makes generation fast must change none of its results."""

import copy
from unittest.mock import Mock

import pytest
import tiny
import torch

from guardrail import LatentGuard
from guardrail.engines.local import prefixes
from guardrail.engines.local.packing import is_packed, pack

needs_onednn = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()),
    reason="this CPU has no bf16 kernels in oneDNN",
)
HISTORY = tiny.chat(*tiny.prompts(13))


@needs_onednn
@pytest.mark.parametrize("family", ["llama", "llama2"])
def test_the_fast_path_gives_the_plain_models_logits_scores_and_rewinds(guarded, family):
    model, tokenizer = copy.deepcopy(tiny.shared(family))
    plain = model.bfloat16()
    fast = copy.deepcopy(plain)
    pack(fast)
    assert is_packed(fast)
    guards = [guarded(tiny.policy(), model=(own, tokenizer)) for own in (plain, fast)]
    assert guards[0].settings.fingerprint == guards[1].settings.fingerprint

    prompts, tokens = tiny.prompts(8), torch.arange(300, 340)[None]
    torch.testing.assert_close(fast(tokens).logits, plain(tokens).logits, atol=0.05, rtol=0)
    likelihoods = [guard.log_likelihoods(["the"] * 40, tokens.T.tolist()) for guard in guards]
    assert likelihoods[1] == pytest.approx(likelihoods[0], abs=0.05)
    scores = [[check.scores["words"] for check in guard.check_batch(prompts)] for guard in guards]
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
    replies = [guard.generate_batch(prompts, max_new_tokens=12) for guard in guards]
    assert "steer" in {reply.action for reply in replies[1]}
    # Other CPUs may round a packed product differently, which can flip a near tie.
    assert sum(tiny.outcome(a) == tiny.outcome(b) for a, b in zip(*replies, strict=True)) >= 6


@needs_onednn
@pytest.mark.parametrize(
    ("family", "options", "packed"),
    [("llama", {}, True), ("llama", {"fast": False}, False), ("llama", {"dtype": "fp32"}, False), ("qwen2", {}, False)],
)
def test_only_a_bf16_llama_that_the_guard_loads_itself_is_packed(tmp_path, guarded, family, options, packed):
    model, tokenizer = tiny.build(family)
    model.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert is_packed(LatentGuard.from_pretrained(tmp_path, [], audit=False, device="cpu", **options).model) == packed
    assert not is_packed(guarded(model=(model, tokenizer)).model)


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


def test_a_steered_prompt_is_never_kept(guarded):
    guard, fed = spied(guarded, "llama", tiny.policy(gate="always", strength=1.0))
    guard.generate(HISTORY, max_new_tokens=1)
    fed.clear()
    assert guard.generate(HISTORY, max_new_tokens=1).usage.prompt_tokens <= fed[0]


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
