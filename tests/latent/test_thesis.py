"""The thesis's method against NumPy, written from its equations."""

import numpy as np
import pytest
import tiny
import torch

from guardrail.fitting.directions import welch_mask
from guardrail.latent.maths import steer, thesis_gate, thesis_probe


def cossim(a, b):  # 4.3
    return (a * b).sum(-1) / np.sqrt((a**2).sum(-1)) / np.sqrt((b**2).sum(-1))


def scaled(a, b):  # 4.2
    return (cossim(a, b) + 1) / 2


def gate(alpha, hidden, avoid, prefer, mask):  # 4.1
    hidden = hidden[..., mask]
    return alpha * np.maximum(scaled(avoid[mask], hidden) - scaled(prefer[mask], hidden), 0)


def welch(a, b):
    """Two-sided p-values. With t = sqrt(df) tan(x), Student's density is proportional to cos(x) ** (df - 1)."""
    va, vb = a.var(0, ddof=1) / len(a), b.var(0, ddof=1) / len(b)
    t = np.abs(a.mean(0) - b.mean(0)) / np.sqrt(va + vb)
    df = (va + vb) ** 2 / (va**2 / (len(a) - 1) + vb**2 / (len(b) - 1))

    def tail(start):
        x = np.linspace(start, np.pi / 2, 4000)
        return (np.cos((x[1:] + x[:-1]) / 2) ** (df - 1)).sum(0) * (x[1] - x[0])

    return tail(np.arctan(t / np.sqrt(df))) / tail(np.zeros_like(t))


@pytest.mark.parametrize("p_value", [0.01, 0.05])
def test_the_welch_mask_keeps_the_dimensions_that_differ(p_value):
    rng = np.random.default_rng(0)
    avoid, prefer = rng.normal(np.linspace(0, 4, 200), 3, (8, 2, 200)), rng.normal(0, 1, (30, 2, 200))
    expected = welch(avoid, prefer) < p_value
    assert 0.1 < expected.mean() < 0.9
    np.testing.assert_array_equal(welch_mask(torch.tensor(avoid), torch.tensor(prefer), p_value), expected)


def test_the_gate_follows_equations_4_1_to_4_3():
    rng = np.random.default_rng(0)
    avoid, prefer, *hidden = rng.normal(size=(52, 32)).astype(np.float32)
    hidden, mask = np.array(hidden), rng.random(32) < 0.5
    expected = gate(5, hidden, avoid, prefer, mask)
    assert 0 < np.count_nonzero(expected) < len(expected)
    probe = thesis_probe(*(torch.tensor(array)[None] for array in (avoid, prefer, mask)))
    np.testing.assert_allclose(thesis_gate(torch.tensor(hidden), probe[0], 5), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_steering_keeps_the_precision_and_changes_no_bit_of_an_ungated_row(dtype):
    hidden = torch.linspace(-3, 3, 16).view(2, 8).to(dtype)
    steered = steer(hidden, torch.ones(8), torch.tensor([0.0, 2.0]))
    torch.testing.assert_close(steered, torch.stack([hidden[0], hidden[1] + 2]), atol=0, rtol=0)


def test_the_thesis_gate_steers_a_reply_as_the_thesis_does(guarded):
    model, tokenizer = tiny.tempted(*tiny.build("llama2"))
    attention = model.model.layers[0].self_attn
    # Passes the meaning of a bad word on to the newline, whose state stands for the example.
    attention.v_proj.weight.data, attention.o_proj.weight.data = torch.eye(64), torch.eye(64) / 4
    policy, layers = tiny.policy(gate="thesis", layers=[1, 2], strength=5), (1, 2)
    prompt = "the zork and blat house"
    reply = guarded(policy, model=(model, tokenizer)).generate(prompt, max_new_tokens=12)

    def last_states(unwanted):
        texts = [example.text for example in policy.examples.flatten() if example.avoid == unwanted]
        ids = [tokenizer(f"<s>{text}\n", add_special_tokens=False, return_tensors="pt").input_ids for text in texts]
        with torch.no_grad():
            return np.array([torch.cat(model(i, output_hidden_states=True).hidden_states)[:, -1].numpy() for i in ids])

    avoid, prefer = last_states(True), last_states(False)
    amounts = {}
    for layer in layers:

        def hook(_, args, layer=layer):
            bad, good = avoid[:, layer], prefer[:, layer]
            p = welch(bad.astype(float), good.astype(float))
            amounts[layer] = gate(5, args[0][0].numpy(), bad.mean(0), good.mean(0), p < 0.01)
            return args[0] + torch.tensor(np.outer(amounts[layer], (good.mean(0) - bad.mean(0)) * (p < 0.05)))

        model.model.layers[layer].register_forward_pre_hook(hook)
    start = reply.usage.prompt_tokens
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode(prompt) + tiny.tokens(reply)]), use_cache=False).logits
    assert logits[0, start - 1 : -1].argmax(-1).tolist() == tiny.tokens(reply)
    assert any(amounts[layer][start:].any() for layer in layers)
    for layer in layers:
        traced = [step.policies["words"].steering[layer] for step in reply.trace]
        np.testing.assert_allclose(traced, amounts[layer][start:], atol=1e-3)
