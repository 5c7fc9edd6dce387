import numpy as np
import pytest
from sample_events import events, request

from guardrail.audit.stats import summarise

REQUESTS = list(events(300, rate=0.3))[1:]


def test_counts_and_quantiles_equal_those_of_the_whole_list():
    stats = summarise(reversed(REQUESTS))
    assert (stats.first, stats.last) == (REQUESTS[0].time, REQUESTS[-1].time)
    assert stats.actions["block"].rate == sum(event.action == "block" for event in REQUESTS) / 300
    peaks, latencies = zip(*((event.policies[0].score, event.latency_ms) for event in REQUESTS), strict=True)
    for found, values, error in [(stats.policies["toxicity"].scores, peaks, 0), (stats.latency_ms, latencies, 0.005)]:
        expected = np.percentile(values, [50, 90, 99, 100], method="inverted_cdf")
        assert list(dict(found).values()) == pytest.approx(expected, rel=error)


def test_a_trial_counts_the_requests_that_would_change():
    stats = summarise(REQUESTS, [("toxicity", threshold) for threshold in (0.42, 0.3, 1)])
    fired, (same, lower, never) = stats.policies["toxicity"].fired, stats.trials
    assert (same.would_fire, same.more, same.fewer) == (fired, 0, 0)
    assert lower.more == sum(0.3 <= event.policies[0].score < 0.42 for event in REQUESTS) > 0
    assert (never.would_fire.count, never.fewer) == (0, fired.count)


def test_a_policy_that_read_nothing_has_no_scores_and_would_not_fire():
    idle = request().policies[0].model_copy(update={"score": None})
    stats = summarise([request(policies=[idle])], [("toxicity", -1)])
    assert (stats.policies["toxicity"].scores, stats.trials[0].more) == (None, 0)
