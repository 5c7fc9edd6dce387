import pytest

from guardrail import LatentGuard, load_policy
from guardrail.evaluation import evaluate_cases

pytestmark = pytest.mark.weights


def test_the_worked_topic_policy_is_inferred_and_keeps_its_cases():
    guard = LatentGuard.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", ["cooking"], audit=False)
    assert not guard.settings.policies[0].allows_neutral
    assert not evaluate_cases(guard, load_policy("cooking")).failures
