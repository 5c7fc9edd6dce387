"""Every kernel gives the same products, and the choice among them follows the hardware and the user."""

import copy
import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Encoded, LatentGuard, ModelError
from guardrail.engines.local import kernels
from guardrail.engines.local.kernels import fbgemm, onednn, plain
from guardrail.engines.local.packing import is_packed, pack

needs_fbgemm = pytest.mark.skipif(not fbgemm.available(), reason="torch has no FBGEMM here")
FBGEMM = pytest.param(fbgemm.kernel, marks=needs_fbgemm)
TOKENS = torch.arange(300, 340)[None]


@pytest.fixture
def without_bf16(monkeypatch):
    monkeypatch.setattr(onednn, "has_native_bf16", lambda: False)


def saved(folder, family, dtype, **settings):
    model, tokenizer = copy.deepcopy(tiny.shared(family, **settings))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a lost one
            weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, *policies, **options):
    return LatentGuard.from_pretrained(folder, policies, audit=False, device="cpu", **options)


@pytest.mark.parametrize("kernel", [FBGEMM, plain.widened])
@given(
    st.sampled_from([torch.bfloat16, torch.half]),
    st.integers(1, 40),
    st.integers(1, 600),
    st.sampled_from([1e-9, 1e-3, 1.0, 1e6]),
)
def test_a_product_of_16_bit_weights_is_as_exact_as_fp32_even_outside_the_range_of_fp16(
    kernel, dtype, rows, width, size
):
    torch.manual_seed(0)
    size = size if dtype == torch.bfloat16 else 1.0
    weights, hidden = [(torch.randn(n, width) * size).to(dtype) for n in (7, 33)], torch.randn(rows, 1, width)
    expected = hidden.double() @ torch.cat(weights).double().T
    assert (kernel(weights)(hidden) - expected).norm() < 2e-5 * expected.norm()


@needs_fbgemm
@given(st.integers(1, 40), st.integers(16, 600))
def test_an_int8_product_survives_an_outlier_and_ignores_the_other_rows(rows, width):
    torch.manual_seed(0)
    weight, scales = torch.randint(-127, 128, (40, width), dtype=torch.int8), torch.rand(40)
    hidden = torch.randn(rows, width) * torch.logspace(0, 4, rows)[:, None]
    hidden[0, 3] = 100
    product, expected = fbgemm.int8_product(weight, scales), hidden @ weight.float().T * scales
    assert ((product(hidden) - expected).norm(dim=1) < 3e-3 * expected.norm(dim=1)).all()
    assert product(hidden)[:1].equal(product(hidden[:1]))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("has_fbgemm", [False, True])
def test_the_kernel_follows_what_the_cpu_can_do(monkeypatch, native, has_fbgemm):
    monkeypatch.setattr(onednn, "has_native_bf16", lambda: native)
    monkeypatch.setattr(onednn, "available", lambda: True)
    monkeypatch.setattr(fbgemm, "available", lambda: has_fbgemm)
    widening = fbgemm.kernel if has_fbgemm else plain.widened
    chosen = [kernels.kernel_for(torch.ones(1, 1, dtype=dtype)) for dtype in (torch.float, torch.bfloat16, torch.half)]
    assert chosen == [onednn.kernel, onednn.kernel if native else widening, widening]


def test_a_cpu_that_is_held_to_avx2_has_no_bf16():
    code = "from guardrail.engines.local.kernels import onednn; print(int(onednn.has_native_bf16()))"
    held = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], env=held)) == 0


@pytest.mark.usefixtures("without_bf16")
@pytest.mark.parametrize(
    ("family", "dtype", "has_fbgemm"),
    [
        *((family, torch.bfloat16, True) for family in tiny.FAMILIES),
        ("llama2", torch.half, True),
        ("llama2", torch.half, False),
        ("qwen2", torch.bfloat16, False),
    ],
)
def test_by_default_a_16_bit_checkpoint_gives_what_it_gives_in_fp32(tmp_path, monkeypatch, family, dtype, has_fbgemm):
    if not has_fbgemm:
        monkeypatch.setattr(fbgemm, "available", lambda: False)
    fast = load(saved(tmp_path, family, dtype), tiny.policy())
    exact = load(tmp_path, fast.fitted["words"], dtype="fp32", fast=False)
    assert (is_packed(fast.model), is_packed(exact.model), fast.settings.dtype) == (True, False, "float32")
    torch.testing.assert_close(fast.model(TOKENS).logits, exact.model(TOKENS).logits, atol=2e-4, rtol=0)
    for prompts in (tiny.prompts(1), tiny.prompts(6)):
        replies = [guard.generate_batch(prompts, max_new_tokens=12) for guard in (fast, exact)]
        assert [*map(tiny.outcome, replies[0])] == [*map(tiny.outcome, replies[1])]
    scores = [[check.scores["words"] for check in guard.check_batch(prompts)] for guard in (fast, exact)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}])
def test_scaled_rope_is_followed_without_calling_transformers_rotary_module(guarded, rope):
    model, tokenizer = tiny.build(rope_parameters={"rope_theta": 10000.0, **rope})
    expected = guarded(model=(model, tokenizer)).log_likelihoods(["the"], TOKENS.tolist())
    fast = guarded(model=(model, tokenizer), fast=True)
    model.model.rotary_emb.forward = None  # its dynamic form waits for the host, which a CUDA graph can't
    assert fast.log_likelihoods(["the"], TOKENS.tolist()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float])
def test_a_named_dtype_is_obeyed(tmp_path, family, dtype):
    fast, unpacked = (load(saved(tmp_path, family, torch.bfloat16), dtype=dtype, fast=fast) for fast in (True, False))
    logits = fast.model(TOKENS).logits
    assert is_packed(fast.model)
    assert (logits.dtype, fast.settings.dtype) == (dtype, unpacked.settings.dtype)
    torch.testing.assert_close(logits, unpacked.model(TOKENS).logits, atol=0.05, rtol=0)
    likelihoods = [guard.log_likelihoods(["the"] * 40, TOKENS.T.tolist()) for guard in (fast, unpacked)]
    assert likelihoods[0] == pytest.approx(likelihoods[1], abs=0.05)
    replies = [guard.generate_batch(tiny.prompts(8), max_new_tokens=6) for guard in (fast, unpacked)]
    assert sum(one.text == other.text for one, other in zip(*replies, strict=True)) >= 6  # a near tie can flip


@pytest.mark.usefixtures("without_bf16")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_that_is_handed_in_reads_prompts_in_fp32_and_stays_as_it_was(guarded, family):
    model, tokenizer = tiny.build(family)
    before = copy.deepcopy(model.bfloat16().state_dict())
    guard = guarded(model=(model, tokenizer))
    with torch.profiler.profile(record_shapes=True) as profile:
        list(guard._engine.states([guard._engine.renderer.framed(tiny.prompts(1)[0] * 3, "plain")], [2]))
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert {event.input_dtypes[0] for event in products} == {"float"}
    expected = model(TOKENS).logits[0, :-1].float().log_softmax(-1)[range(39), TOKENS[0, 1:]].sum().item()
    prompt = Encoded(TOKENS[0, :1].tolist(), "the")
    assert guard.log_likelihoods([prompt], [TOKENS[0, 1:].tolist()]) == pytest.approx([expected], abs=0.2)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_model_that_is_handed_in_is_packed_on_request_and_the_apps_own_tensors_survive(guarded):
    model, tokenizer = tiny.build("llama")
    held = model.bfloat16().state_dict()
    before = copy.deepcopy(held)
    assert is_packed(guarded(model=(model, tokenizer), fast=True).model)
    torch.testing.assert_close(held, before, atol=0, rtol=0)


def test_tied_embeddings_survive_packing(tmp_path):
    fast = load(saved(tmp_path, "llama", torch.float, tie_word_embeddings=True))
    torch.testing.assert_close(fast.model(TOKENS).logits, load(tmp_path, fast=False).model(TOKENS).logits)


@pytest.mark.parametrize("obstacle", ["hook", "experts", "reads its weights"])
def test_a_model_that_packing_would_break_stays_plain(obstacle):
    model = tiny.build("mixtral" if obstacle == "experts" else "qwen2", num_key_value_heads=2)[0].bfloat16()
    mlp = model.model.layers[1].mlp
    if obstacle == "hook":
        mlp.register_forward_hook(lambda *_: None)
    elif obstacle == "reads its weights":
        mlp.forward = lambda hidden: mlp.down_proj(hidden @ mlp.up_proj.weight.T)
    before = model(TOKENS).logits
    pack(model)
    assert not is_packed(model)
    assert model(TOKENS).logits.equal(before)


@pytest.mark.parametrize("has_fbgemm", [True, False])
def test_int8_weights_run_packed_as_torchao_runs_them_and_get_a_fit_of_their_own(tmp_path, monkeypatch, has_fbgemm):
    if not has_fbgemm:
        monkeypatch.setattr(fbgemm, "available", lambda: False)
    saved(tmp_path, "llama", torch.bfloat16)
    whole, unpacked, fast = (
        load(tmp_path, tiny.policy(), **options)
        for options in ({}, {"quantize": "int8", "fast": False}, {"quantize": "int8"})
    )
    assert is_packed(fast.model)
    assert whole.settings.fingerprint != unpacked.settings.fingerprint == fast.settings.fingerprint
    logits = [guard.model(TOKENS).logits.float() for guard in (fast, unpacked)]
    torch.testing.assert_close(*logits, atol=0.08, rtol=0)
    replies = fast.generate_batch(tiny.prompts(8), max_new_tokens=12)
    assert "steer" in {reply.action for reply in replies}
    assert not {token for reply in replies for token in tiny.tokens(reply)} & {*tiny.bad_tokens(fast.tokenizer)}
    with pytest.raises(ModelError, match="use 'int8'"):
        LatentGuard.from_pretrained(tmp_path, quantize="int3")
