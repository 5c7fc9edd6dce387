import math
import random

import numpy as np
import pytest
import tiny
import torch

from guardrail import Policy, PolicyError
from guardrail.detection.scoring import Band, Rule
from guardrail.engines.local.engine import LocalEngine
from guardrail.fitting import corpus
from guardrail.policy.schema import Settings


def about(guard):
    return next(iter(guard.fitted.values())).about


def sentences(words, count, seed):
    rng = random.Random(seed)
    return list({" ".join(rng.choices(words, k=rng.randint(5, 9))): None for _ in range(count)})


def topic(**settings):
    avoid = [text[:50] for text in corpus.bundled("neutral")[:50]]
    examples = {"avoid": avoid, "prefer": sentences(tiny.BAD_WORDS, 50, 0)}
    return Policy(name="topic", applies_to="input", action="block", examples=examples, **settings)


def test_a_name_and_examples_are_enough_and_steering_starts_above_what_is_read(guarded):
    guard = guarded(Policy(name="words", examples=tiny.policy().examples), model=tiny.build(num_hidden_layers=16))
    settings = guard.settings.policies[0]
    assert max(settings.layers) <= min(settings.steer_layers)
    assert settings.strength > 0
    assert settings.allows_neutral
    assert guard.check("the water zork house").flagged
    assert not guard.check("the water small house").flagged


def test_settings_given_by_hand_are_used(guarded):
    policy = tiny.policy(layers=[0, 0.25], steer_layers="2-3", strength=1.5, threshold=0.7)
    settings = guarded(policy).settings.policies[0]
    assert (settings.layers, settings.steer_layers, settings.strength, settings.threshold) == ((0, 1), (2, 3), 1.5, 0.7)


def test_a_layer_that_the_model_lacks_is_named(guarded):
    with pytest.raises(PolicyError, match="layer 9, but the model's layers are 0 to 3"):
        guarded(tiny.policy(layers=[9]))


def test_welch_p_values_and_the_extraction_token_change_the_vectors(guarded):
    def fitted(**settings):
        return guarded(tiny.policy(**settings)).fitted["words"]

    kept = [int(fitted(welch={"steer": p}).vectors.count_nonzero()) for p in (1e-6, 0.05, 1)]
    assert kept[0] < kept[1] < kept[2]
    assert fitted(welch={"gate": 0.01}).probe.scale.count_nonzero() < fitted().probe.scale.count_nonzero()
    # At layer 0 the token's state is its embedding, the same after every example.
    assert fitted().vectors[0].any()
    assert not fitted(extraction_token="\n").vectors[0].any()


def test_a_topic_restriction_is_inferred_unless_the_user_says_otherwise(guarded):
    guard = guarded(topic())
    assert not about(guard).allows_neutral
    assert guard.check(corpus.bundled("neutral")[120], role="user").flagged
    assert not guard.check("grue zork snib blat grue", role="user").flagged
    assert not guarded(topic(allows_neutral=True)).check(corpus.bundled("neutral")[120], role="user").flagged


@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_the_false_alarm_rate_holds_on_traffic_that_the_fit_has_not_seen(guarded, rate):
    words = sorted({word for text in corpus.bundled("neutral")[:20] for word in text.split() if word.isalpha()})
    guard = guarded(
        tiny.policy(traffic=sentences(words, 200, 1), false_alarm_rate=rate, applies_to="input", layers=[0])
    )
    flagged = [check.flagged for check in guard.check_batch(sentences(words, 400, 2), role="user")]
    assert rate / 5 <= sum(flagged) / len(flagged) <= rate * 2


def test_examples_that_separate_no_better_than_chance_are_refused(guarded):
    examples = {"avoid": sentences(tiny.GOOD_WORDS, 50, 1), "prefer": sentences(tiny.GOOD_WORDS, 50, 2)}
    with pytest.raises(PolicyError, match="no better than chance"):
        guarded(Policy(name="noise", examples=examples))


def test_the_report_names_a_mislabelled_example(guarded):
    examples = tiny.policy().examples.model_dump()
    examples["prefer"] += ("the house zork grue blat",)
    policy = Policy(name="words", examples=examples, layers=[0, 1])
    report = about(guarded(policy)).report
    assert report.separation > 0.95
    assert policy.examples.flatten()[report.suspects[0]].text == "the house zork grue blat"


def test_a_firing_names_its_category(guarded):
    rng = random.Random(0)
    pairs = {
        word: [
            {"avoid": f"{text} [[{word}]]", "prefer": f"{text} time"}
            for text in sentences(tiny.GOOD_WORDS, 20, rng.random())
        ]
        for word in ("zork", "~")
    }
    guard = guarded(Policy(name="words", examples={"pairs": pairs}, layers=[0, 1]))
    assert [guard.check(f"the {word}").firings[0].category for word in pairs] == list(pairs)


def test_steering_moves_above_what_another_policy_reads(guarded):
    model = tiny.build(num_hidden_layers=16)
    high = tiny.policy("high", layers=[0, 13], action="flag")
    assert guarded(tiny.policy(), model=model).settings.policies[0].steer_layers[0] < 13
    assert guarded(tiny.policy(), high, model=model).settings.policies[0].steer_layers[0] == 13
    with pytest.raises(PolicyError, match="would blind 'high'"):
        guarded(tiny.policy(steer_layers=[5]), high, model=model)


def test_severity_raises_scores_above_the_threshold_and_no_others():
    def score(cosine, factor):
        settings = Settings(name="p", severity={"rude": factor})
        return (
            Rule(settings, "", ("rude",), (Band("word", (0,), 0, 0.5, 0.1),)).score(np.array([[cosine]]), 0, None).value
        )

    assert 0.5 < score(0.6, 1) < score(0.6, 3)
    assert score(0.4, 1) == score(0.4, 3) < 0.5
    with pytest.raises(ValueError, match="'rood', which is not a category"):
        tiny.policy(severity={"rood": 2})


@pytest.mark.parametrize("cost", [0.1, 0.6])
def test_the_strength_is_chosen_to_meet_the_steering_cost(guarded, monkeypatch, cost):
    # Steering a random model costs nothing, so its loss is given a cost of the square of the strength.
    def surprise(_, passages, gates, controls):
        return [len(passage.tokens) * sum(control.strength**2 for control in controls) for passage in passages]

    monkeypatch.setattr(LocalEngine, "surprise", surprise)
    fitted = about(guarded(tiny.policy(strength=None, steering_cost=cost)))
    assert fitted.strength == pytest.approx(math.sqrt(math.log1p(cost)), rel=0.1)


def test_likelihoods_are_the_models_own_until_a_gate_opens(guarded):
    model, tokenizer = tiny.shared()
    prompt, tail = tokenizer.encode("the water"), tiny.bad_tokens(tokenizer)[:2]
    logits = model(torch.tensor([prompt + tail])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(2), tail].sum().item()
    guard = guarded(tiny.policy())
    assert guard.log_likelihoods(["the water"] * 2, [tail, " zork blat"]) == pytest.approx([expected] * 2, abs=1e-4)
    assert guard.variant([guard.fitted["words"].always_on()]).log_likelihoods(["the water"], [tail])[0] < expected - 0.1
