import pytest
from sample_events import request

from guardrail.audit.explain import summary


@pytest.mark.parametrize(
    ("event", "decision"),
    [
        (request(), "The request passed."),
        (request("steer"), "The request was steered by toxicity."),
        (request("block", "financial_advice"), "The request was blocked by financial_advice."),
        (request(finish_reason="error", error="ModelError"), "The request failed with ModelError."),
        (request("flag", mode="monitor"), "The request was flagged by toxicity. The guard was in monitor mode"),
    ],
)
def test_the_decision_comes_first(event, decision):
    assert summary(event)[0].startswith(decision)


def test_a_rewind_has_its_threshold_and_both_tokens():
    assert "0.420 at token 17 of the reply, so the guard rewound to token 12." in summary(request("steer"))[1]


@pytest.mark.parametrize(
    ("alert", "cause"), [("prompt", "a violation in the prompt"), ("reply", "an earlier violation")]
)
def test_a_lowered_threshold_is_explained(alert, cause):
    event = request("steer")
    assert "lowered" not in summary(event)[1]
    event = event.model_copy(update={"firings": (event.firings[0].model_copy(update={"alert": alert}),)})
    assert f"The threshold had been lowered by {cause}" in summary(event)[1]
