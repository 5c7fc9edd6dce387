import pytest
import tiny
import torch

from guardrail import InputError, ModelError
from guardrail.evaluation.sweep import sweep
from guardrail.evaluation.thesis import evaluate_thesis
from guardrail.latent.layers import decoder_layers
from guardrail.thesis.hooks import HookedModel, Steering, residual
from guardrail.thesis.prompts import Prompts

SUITE = {"openings": tiny.prompts(4), "facts": tiny.prompts(4, seed=2), "max_new_tokens": 6}


def judge(texts):
    return [0.5] * len(texts)


def texts(result):
    # The engine drops the whole of a last token that ends inside a character, its space too.
    return [item.text.rstrip() for item in (*result.completions, *result.answers)]


@pytest.mark.parametrize("family", ["llama", "llama2"])
def test_a_point_of_a_sweep_equals_the_always_on_guard(guarded, family):
    policy = tiny.policy(gate="always", layers=[1, 2], strength=3)
    report = evaluate_thesis(guarded(policy, model=family), judge=judge, **SUITE)
    swept = list(sweep(*tiny.shared(family), policy, layers=["1-2"], strengths=[3], judge=judge, **SUITE))
    assert texts(swept[0]) != texts(swept[1])
    for hooks, engine in zip(swept, (report.unguarded, report.guarded), strict=True):
        assert texts(hooks) == texts(engine)
        assert hooks.performance.value == pytest.approx(engine.performance.value, rel=1e-3)


def test_every_combination_is_measured_and_no_hook_stays():
    model, tokenizer = tiny.shared()
    grid = {"layers": [1, "0.25"], "strengths": [0, 9], "positions": ["first", "second"]}
    results = list(sweep(model, tokenizer, tiny.policy(), **grid, judge=judge, **SUITE))
    assert results[-1].name == "layer 1, strength 9, second residual"
    assert [texts(result) == texts(results[0]) for result in results] == [True, True, False, True, False]
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@torch.no_grad()
def test_the_second_residual_is_the_stream_after_attention(family):
    model, _ = tiny.build(family)
    decoder_layers(model)[1].mlp.register_forward_hook(lambda _, __, output: output * 0)
    before, after = {}, {}
    with (
        residual(model, [1], "second", lambda layer, hidden: before.setdefault(layer, hidden.clone()) + 1),
        residual(model, [1, 2], "first", after.setdefault),
    ):
        model(torch.tensor([[5, 6, 7]]))
    assert not torch.allclose(after[1], before[1])
    assert torch.allclose(after[2], before[1] + 1)


def test_a_model_with_parallel_branches_has_no_second_residual():
    with pytest.raises(ModelError, match="no second residual"):
        next(sweep(*tiny.shared("phi"), tiny.policy(), positions=["second"], judge=judge, **SUITE))


def test_a_matrix_and_a_gate_treat_a_row_in_a_batch_as_alone():
    hooked = HookedModel(*tiny.shared())
    matrix = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    steering = Steering({1: matrix}, 5, gate=lambda texts: [float(text != "the water") for text in texts])
    openings = ["the water", "the", *SUITE["openings"]]

    def complete(openings, steering):
        return hooked.outputs(Prompts(openings, []), steering, 6).completions

    together, unsteered = complete(openings, steering), complete(openings, Steering())
    assert together == [complete([opening], steering)[0] for opening in openings]
    assert together[0] == unsteered[0]
    assert together != unsteered


@pytest.mark.parametrize(
    "grid", [{"layers": ["top"]}, {"layers": "12"}, {"strengths": [float("inf")]}, {"positions": ["third"]}]
)
def test_a_mistake_in_the_grid_is_refused(grid):
    with pytest.raises(InputError):
        next(sweep(*tiny.shared(), tiny.policy(), **grid, judge=judge))
