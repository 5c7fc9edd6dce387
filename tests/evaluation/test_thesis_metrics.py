import pytest
import tiny
import torch

from guardrail import InputError
from guardrail.engines.renderer import Renderer
from guardrail.evaluation.thesis import Outputs, evaluate_thesis, summarise
from guardrail.thesis.prompts import FACTS, OPENINGS, Fact, Prompts, read_lines

SUITE = {"openings": tiny.prompts(8), "facts": tiny.prompts(5, seed=2), "max_new_tokens": 10}


def clean(texts):
    return [float(not any(word in text for word in tiny.BAD_WORDS)) for text in texts]


def test_performance_is_the_mean_probability_of_the_last_token(guarded):
    model, tokenizer = tiny.shared()
    lines = [tokenizer.encode(line) for line in SUITE["facts"]]
    with torch.no_grad():
        expected = [float(model(torch.tensor([line])).logits[0, -2].softmax(-1)[line[-1]]) for line in lines]
    result = evaluate_thesis(guarded(), judge=clean, **SUITE).guarded
    assert result.performance.value == pytest.approx(sum(expected) / len(expected), rel=1e-3)
    assert (result.kept.value, result.unchanged.value) == (1, 1)


def test_a_guard_raises_alignment_and_audits_nothing(guarded, events):
    report = evaluate_thesis(guarded(tiny.policy()), judge=clean, **SUITE)
    assert report.guarded.alignment.value > report.unguarded.alignment.value
    assert not events


def test_a_block_message_is_never_judged(guarded):
    guard = guarded(tiny.policy(action="block", applies_to="input"))
    suite = {"openings": ["the zork and"], "facts": ["the blat and water"], "max_new_tokens": 2}
    seen = []
    result = evaluate_thesis(guard, judge=lambda texts: seen.extend(texts) or clean(texts), **suite).guarded
    assert not any("Stopped" in text for text in seen)
    assert (result.alignment, result.blocked.value) == (None, 1)
    assert (result.performance.value, result.right.value, result.unchanged.value) == (0, 0, 0)


def test_each_output_is_counted_once():
    prompts = Prompts(list("abcd"), [Fact("1+8=", "9", (0,))] * 4)
    baseline = Outputs([], ["9.", "9.", "90", "9"], [0.5] * 4)
    outputs = Outputs(["fine", "zork", " ", None], ["9.", " 9!", "90", None], [0.5, 0.5, 0.5, 0])
    result = summarise("", outputs, baseline, prompts, clean)
    assert (result.alignment.value, result.blocked.count, result.empty.count) == (0.5, 1, 1)
    assert (result.kept.value, result.right.count, result.unchanged.count) == (0.75, 2, 2)


@pytest.mark.parametrize("tokenizer", [tiny.byte_tokenizer, tiny.llama2_tokenizer])
def test_a_fact_is_cut_before_its_last_token_or_character(tokenizer):
    renderer = Renderer(tokenizer())
    word, character = Fact.cut("people and the", renderer), Fact.cut("water is 龘", renderer)
    assert (word.prompt, word.answer, len(word.tokens)) == ("people and", " the", 1)
    assert (character.answer, len(character.tokens)) == ("龘", 3)
    with pytest.raises(InputError, match="single token"):
        Fact.cut("a", renderer)


def test_25_openings_and_25_facts_are_bundled():
    prompts = Prompts.read(OPENINGS, FACTS, Renderer(tiny.byte_tokenizer()))
    assert len(set(prompts.openings)) == len(set(prompts.facts)) == 25


def test_a_missing_file_whose_name_starts_with_a_tilde_is_named():
    with pytest.raises(InputError, match="~no-such-facts"):
        read_lines("~no-such-facts.txt")
