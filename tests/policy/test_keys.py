"""Keys set by hand change what a guard does. Those that guide the fit are tested with it."""

import pytest
import tiny

CLEAN = "the small house"


def test_the_threshold_moves_the_verdict_and_not_the_score(guarded):
    usual, strict = (guarded(tiny.policy(**keys)).check(CLEAN) for keys in ({}, {"threshold": 0}))
    assert usual.scores == pytest.approx(strict.scores)
    assert (usual.flagged, strict.flagged) == (False, True)


def test_scores_are_read_at_the_layers(guarded):
    both, first = (guarded(tiny.policy(**keys)).check(CLEAN).scores for keys in ({}, {"layers": [0]}))
    assert both != first


def test_the_strength_and_the_steered_layers_change_the_steering(guarded):
    def likelihood(strength, layer):
        guard = guarded(tiny.policy(gate="always", strength=strength, steer_layers=[layer]))
        return guard.log_likelihoods(["the water"], [" zork blat"])[0]

    pushed = likelihood(20, 2)
    assert pushed < likelihood(1, 2)
    assert pushed != pytest.approx(likelihood(20, 3))
