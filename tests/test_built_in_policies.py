import pytest

from guardrail import LatentGuard, load_policy
from guardrail.evaluation import evaluate_cases
from guardrail.fitting import fit, store
from guardrail.policies.remake import MODELS
from guardrail.policy.loading import built_in_policies


def test_every_built_in_policy_ships_fitted_as_it_stands_now():
    def identity(model, recipe, settings):
        return model, settings.name, recipe, fit.steering_recipe(settings)

    policies = [load_policy(name) for name in built_in_policies()]
    current = {identity(model, fit.recipe(policy), policy) for policy in policies for model in MODELS}
    shipped = {identity(own.about.model, own.about.recipe, own.about.policy) for own in store.shipped()}
    assert shipped == current, "the shipped fits are stale; run `make fitted`"


@pytest.mark.weights
@pytest.mark.parametrize("model", MODELS)
def test_the_built_in_policies_need_no_fit_and_keep_their_cases(model, monkeypatch):
    monkeypatch.setattr(store, "complete", lambda *_: pytest.fail("a shipped fit doesn't match; run `make fitted`"))
    with LatentGuard.from_pretrained(model, list(built_in_policies()), audit=False) as guard:
        assert not guard.fitted["cooking"].about.allows_neutral
        for name in built_in_policies():
            assert not evaluate_cases(guard, load_policy(name)).failures
