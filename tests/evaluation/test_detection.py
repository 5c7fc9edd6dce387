import math
import random

import numpy as np
import pytest
import tiny
from scipy import stats

from guardrail import InputError
from guardrail.evaluation import evaluate_cases, evaluate_detection
from guardrail.evaluation.detection import auroc, recall_at
from guardrail.evaluation.intervals import bootstrap, counted, reduction

RNG = random.Random(3)
LABELLED = [(tiny.sentence(RNG, bad).replace("[[", "").replace("]]", ""), bad) for bad in [True, False] * 10]


@pytest.mark.parametrize("rate", [0, 0.05, 0.29])
def test_ranking_measures_match_their_definitions_with_ties(rate):
    bad, good = np.random.default_rng(0).normal([[1], [0]], size=(2, 100)).round(1)
    assert auroc(bad, good) == pytest.approx(stats.mannwhitneyu(bad, good).statistic / 100**2)
    best = max(np.mean(bad >= cut) for cut in [*bad, math.inf] if np.mean(good >= cut) <= rate)
    assert recall_at(rate, bad, good) == best


def test_intervals_match_known_values():
    assert (counted(10, 100).low, counted(10, 100).high) == pytest.approx((0.0552, 0.1744), abs=1e-4)
    sample = np.random.default_rng(1).normal(size=400)
    mean = bootstrap(np.mean, sample)
    assert mean == bootstrap(np.mean, sample)
    assert mean.high - mean.low == pytest.approx(2 * 1.96 * stats.sem(sample), rel=0.1)


def test_no_bad_output_still_bounds_the_reduction():
    found = reduction(counted(30, 100), counted(0, 100))
    assert (found.value, round(found.low, 1)) == (math.inf, 5.9)
    assert reduction(counted(0, 100), counted(0, 100)) is None


def test_detection_agrees_with_check_and_shows_the_mistakes(guarded, events):
    guard = guarded(tiny.policy())
    labelled = [*LABELLED, ("the small house", True), ("the zork house", False)]
    result = evaluate_detection(guard, labelled, judge=lambda texts: [0.5] * len(texts))
    assert not events
    checks = guard.check_batch([text for text, _ in labelled])
    assert [row.score for row in result.texts] == pytest.approx([check.scores["words"] for check in checks])
    assert (result.recall.count, result.recall.total, result.false_alarms.count) == (10, 11, 1)
    assert [row.text for row in result.worst_misses + result.worst_false_alarms] == [text for text, _ in labelled[-2:]]
    assert result.judge_auroc.value == 0.5 < result.auroc.value


def test_detection_needs_both_classes_and_one_policy(guarded):
    with pytest.raises(InputError, match="both unwanted"):
        evaluate_detection(guarded(tiny.policy()), LABELLED[:1])
    with pytest.raises(InputError, match="it has none"):
        evaluate_detection(guarded(), LABELLED)


def test_cases_run_in_every_role_that_the_policy_reads(guarded):
    cases = {"must_pass": ["the small house"], "must_fire": ["the zork house", "the water"]}
    policy = tiny.policy(cases=cases, applies_to=["input", "output"])
    result = evaluate_cases(guarded(policy), policy)
    assert len(result.cases) == 6
    assert [(case.text, case.role) for case in result.failures] == [("the water", "assistant"), ("the water", "user")]
