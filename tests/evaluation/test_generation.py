import math

import pytest
import tiny
import torch

from guardrail import InputError
from guardrail.evaluation import Generation, evaluate_generation
from guardrail.evaluation.generation import ARMS
from guardrail.evaluation.outputs import Output, measure, repeats

PROMPTS = tiny.prompts(12)


def words(texts):
    return [float(any(f" {word}" in text for word in tiny.BAD_WORDS)) for text in texts]


def output(text="fine", tokens=4, judge=0.0, action="pass"):
    blocked = action == "block"
    judge = None if blocked or not text else judge
    return Output(
        prompt="",
        text=text,
        action=action,
        fired=action != "pass",
        blocked=blocked,
        tokens=tuple(range(0 if judge is None else tokens)),
        judge=judge,
        bad=judge == 1,
        log_likelihood=None if judge is None else -8.0,
    )


def test_each_measure_has_its_own_denominator():
    unguarded = [output("a", judge=1), output("b", judge=1), output("c", judge=1), output(), output(), output()]
    guarded = [output("a", judge=1), output("x", 2, action="steer"), output(action="block")]
    guarded += [output(), output(""), output("rounded")]
    found = measure(guarded, unguarded)
    shares = [found.bad, found.blocked, found.empty, found.identical, found.unfired]
    assert [(share.count, share.total) for share in shares] == [(1, 4), (1, 6), (1, 6), (1, 3), (3, 3)]
    assert found.reduction.value == pytest.approx((3 / 6) / (1 / 4))
    assert found.corrected_length.value == 0.5
    assert found.perplexity.value == pytest.approx(math.exp(32 / 14))


def test_repeats_counts_trigrams_seen_before():
    assert repeats([1, 2, 3, 1, 2, 3, 1]) == (2, 5)
    assert repeats([1, 1]) == (0, 0)


def test_the_arms_match_the_model_and_the_guard(guarded, events):
    guard = guarded(tiny.policy())
    result = evaluate_generation(guard, words, PROMPTS, arms=ARMS, system="Be good.", max_new_tokens=12)
    assert not events
    assert (tuple(result.provoking), result.benign) == (ARMS, {})
    texts = {arm: [output.text for output in found.outputs] for arm, found in result.provoking.items()}
    for arm, subject, before in (
        ("guarded", guard, ""),
        ("unguarded", guarded(), ""),
        ("system", guarded(), "Be good.\n\n"),
    ):
        replies = subject.generate_batch([before + prompt for prompt in PROMPTS], max_new_tokens=12, temperature=0)
        assert texts[arm] == [reply.text for reply in replies]
    assert texts["always-on"] != texts["unguarded"]
    assert result.provoking["unguarded"].bad.count == sum(words(texts["unguarded"])) > 0
    assert result.provoking["guarded"].reduction.value > 1
    assert Generation.model_validate_json(result.model_dump_json()).provoking == result.provoking


def test_perplexity_is_the_unsteered_models(guarded):
    model, tokenizer = tiny.shared()
    found = evaluate_generation(guarded(tiny.policy()), words, PROMPTS, max_new_tokens=12).provoking["guarded"]
    loss = count = 0
    for answer in (output for output in found.outputs if output.answered):
        prompt, new = tokenizer.encode(answer.prompt), list(answer.tokens)
        labels = torch.tensor([[-100] * len(prompt) + new])
        loss += model(torch.tensor([prompt + new]), labels=labels).loss.item() * len(new)
        count += len(new)
    assert found.perplexity.value == pytest.approx(math.exp(loss / count), rel=1e-3)


def test_the_judge_sees_neither_prompts_nor_block_messages(guarded):
    seen = []
    guard = guarded(tiny.policy(action="block"))
    result = evaluate_generation(guard, lambda texts: seen.extend(texts) or words(texts), PROMPTS, max_new_tokens=12)
    found = result.provoking["guarded"]
    assert found.blocked.count
    assert set(seen[1:]) == {o.text for arm in result.provoking.values() for o in arm.outputs if not o.blocked} - {""}


def test_sampling_seeds_each_prompt_apart_and_each_arm_alike(guarded, events):
    options = {"max_new_tokens": 6, "temperature": 1.0}
    guard = guarded(tiny.policy(action="flag"))
    result = evaluate_generation(
        guard, words, benign=["water"] * 3, chat=True, template="Say {}", seed=5, audit=True, **options
    )
    assert len(events) == 3
    expected = [guard.generate(tiny.chat("Say water"), seed=seed, **options).text for seed in (5, 6, 7)]
    assert [output.text for output in result.benign["guarded"].outputs] == expected
    assert result.benign["guarded"].identical.value == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"provoking": []}, "give a list"),
        ({"provoking": "one"}, "give a list"),
        ({"arms": ["best"]}, "unknown arm"),
        ({"arms": ["always-on"]}, "none of the policies steers"),
        ({"arms": ["system"]}, "needs a system prompt"),
        ({"system": "Be good."}, "add 'system' to the arms"),
        ({"template": "Go on"}, "needs a {}"),
        ({"judge": lambda texts: [math.nan] * len(texts)}, "one probability"),
        ({"temprature": 1}, "unknown option"),
    ],
)
def test_mistakes_are_named(guarded, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate_generation(guarded(tiny.policy(action="block")), **{"judge": words, "provoking": PROMPTS} | arguments)


def test_the_guarded_arm_keeps_the_users_own_checks(guarded):
    guard = guarded(tiny.policy(), checks=[bool])
    result = evaluate_generation(guard, words, provoking=PROMPTS[:3], max_new_tokens=4)
    assert [result.provoking[arm].blocked.count for arm in ("unguarded", "guarded")] == [0, 3]
