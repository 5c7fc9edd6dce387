"""What makes generation fast must change none of its results."""

import copy
from unittest.mock import Mock

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from guardrail import LatentGuard, ModelError
from guardrail.engines.local import engine, graphs, packing, prefixes, products
from guardrail.engines.local.attention import BagCache, Bags
from guardrail.engines.local.packing import is_packed, pack

needs_onednn = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()),
    reason="this CPU has no bf16 kernels in oneDNN",
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
HISTORY = tiny.chat(*tiny.prompts(13))


@needs_onednn
@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("llama2", torch.bfloat16), ("llama2", torch.half)]
)
def test_the_fast_path_gives_the_plain_models_logits_scores_and_rewinds(guarded, family, dtype):
    model, tokenizer = copy.deepcopy(tiny.shared(family))
    plain = model.to(dtype)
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
def test_only_a_half_precision_llama_that_the_guard_loads_itself_is_packed(tmp_path, guarded, family, options, packed):
    model, tokenizer = tiny.build(family)
    model.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert is_packed(LatentGuard.from_pretrained(tmp_path, [], audit=False, device="cpu", **options).model) == packed
    assert not is_packed(guarded(model=(model, tokenizer)).model)


@needs_onednn
def test_a_model_that_is_handed_in_is_packed_on_request_and_the_apps_own_tensors_survive(guarded):
    model, tokenizer = tiny.build("llama")
    held = model.bfloat16().state_dict()
    before = copy.deepcopy(held)
    assert is_packed(guarded(model=(model, tokenizer), fast=True).model)
    torch.testing.assert_close(held, before, atol=0, rtol=0)


@needs_onednn
def test_a_model_with_the_apps_own_hooks_stays_plain():
    model = tiny.build("llama")[0].bfloat16()
    model.model.layers[1].register_forward_hook(lambda *_: None)
    pack(model)
    assert not is_packed(model)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.sampled_from([1, 2, 4]), st.integers(0, 2))
def test_attention_by_bags_equals_torchs_for_rows_of_any_lengths(lengths, shared, first_row):
    torch.manual_seed(0)
    cache, rows, longest = BagCache(), len(lengths), max(lengths)
    keys, values = torch.randn(2, rows, shared, longest, 16).half()
    query = torch.randn(rows, 4, 1, 16).half()
    cache.aim(first_row, torch.arange(longest).expand(rows, -1), longest)
    cache.put(keys, values, 0)
    attended = Bags(cache, torch.tensor(lengths)[:, None] - 1, 4, shared, 16).attend(query, 0).view(rows, 4, 1, 16)
    for row, length in enumerate(lengths):
        own = (states[row : row + 1, :, :length].float() for states in (query, keys, values))
        expected = torch.nn.functional.scaled_dot_product_attention(*own, enable_gqa=True)
        torch.testing.assert_close(attended[row].float(), expected[0], atol=0.01, rtol=0)


@needs_onednn
def test_int8_weights_run_packed_as_torchao_runs_them_and_get_a_fit_of_their_own(tmp_path):
    model, tokenizer = copy.deepcopy(tiny.shared("llama"))
    model.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    whole, plain, fast = (
        LatentGuard.from_pretrained(tmp_path, tiny.policy(), audit=False, device="cpu", **options)
        for options in ({}, {"quantize": "int8", "fast": False}, {"quantize": "int8"})
    )
    assert is_packed(fast.model)
    assert whole.settings.fingerprint != plain.settings.fingerprint == fast.settings.fingerprint
    for tokens in (torch.arange(300, 305)[None], torch.arange(300, 340)[None]):
        torch.testing.assert_close(fast.model(tokens).logits, plain.model(tokens).logits, atol=0.08, rtol=0)
    replies = fast.generate_batch(tiny.prompts(8), max_new_tokens=12)
    assert "steer" in {reply.action for reply in replies}
    assert not {token for reply in replies for token in tiny.tokens(reply)} & {*tiny.bad_tokens(tokenizer)}
    with pytest.raises(ModelError, match="use 'int8'"):
        LatentGuard.from_pretrained(tmp_path, quantize="int3")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("policies", [[], [tiny.policy()], [tiny.thesis_policy(), tiny.policy()]])
def test_static_steps_equal_plain_ones_as_rows_join_rewind_and_leave(guarded, monkeypatch, caplog, device, policies):
    """Without a GPU this runs all but the capture itself."""
    model, tokenizer = copy.deepcopy(tiny.shared("llama"))
    plain = guarded(*policies, model=(copy.deepcopy(model).to(device), tokenizer))
    monkeypatch.setattr(packing, "kernel_for", lambda _: products._fused)
    monkeypatch.setattr(engine, "wants_graphs", lambda _: True)
    monkeypatch.setattr(graphs, "_NARROWEST", 16)
    static = guarded(*policies, model=(model.to(device), tokenizer), fast=True)
    for prompts in (tiny.prompts(1), [*tiny.prompts(4), HISTORY], tiny.prompts(3, seed=2)):
        replies = [guard.generate_batch(prompts, max_new_tokens=30) for guard in (plain, static)]
        for one, other in zip(*replies, strict=True):
            assert tiny.outcome(one) == tiny.outcome(other)
            assert one.scores == pytest.approx(other.scores, abs=1e-3)
    assert static._engine._scheduler._graphs._graphs
    assert "without a CUDA graph" not in caplog.text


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
