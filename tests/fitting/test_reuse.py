"""Only what shapes a fit causes one, and fits that are needed share their work and show their progress."""

import itertools
import re
from types import SimpleNamespace

import pytest
import tiny
import torch

from guardrail import Policy
from guardrail.engines.local.engine import LocalEngine
from guardrail.fitting import corpus, fit, progress


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The stages that had to run, starting from an empty cache."""
    monkeypatch.setenv("LATENTGUARD_CACHE", str(tmp_path / "cache"))
    stages = []
    for name, real in (("fit", fit.fit), ("tune", fit.tune)):
        monkeypatch.setattr(fit, name, lambda *given, name=name, real=real: stages.append(name) or real(*given))
    return stages


EDITS = {
    "name": ("other", []),
    "description": ("Keeps made-up words out.", []),
    "message": ("Sorry.", []),
    "threshold": (0.999, []),
    "alert_threshold": (0.1, []),
    "severity": ({"": 0.1}, []),
    "action": ("flag", []),
    "priority": (5, []),
    "placeholder": ("[gone]", []),
    "words": (["Acme"], []),
    "patterns": (["GLX"], []),
    "skip_tool_calls": (True, []),
    "except_": (["zork house"], []),
    "cases": ({"must_pass": ["the water"]}, []),
    "steering_cost": (0.5, []),  # the policy's strength is given
    "strength": (3.0, ["tune"]),
    "steer_layers": ([3], ["tune"]),
    "applies_to": ("input", ["fit", "tune"]),
    "gate": ("always", ["fit", "tune"]),
    "false_alarm_rate": (0.1, ["fit", "tune"]),
    "allows_neutral": (None, ["fit", "tune"]),
    "layers": ([0], ["fit", "tune"]),
    "welch": ({"steer": 0.5}, ["fit", "tune"]),
    "extraction_token": (".", ["fit", "tune"]),
    "traffic": (["the water"], ["fit", "tune"]),
}


def test_every_key_of_a_policy_is_tried():
    by_category = {"categories", "validators", "allow_given"}
    assert Policy.model_fields.keys() - EDITS.keys() == {"version", "examples", "extends", *by_category}


@pytest.mark.parametrize("key", EDITS)
def test_an_edit_redoes_only_what_it_shapes_and_gives_what_a_fresh_fit_would(guarded, work, monkeypatch, tmp_path, key):
    value, stages = EDITS[key]
    guarded(tiny.policy())
    work.clear()
    edited = tiny.policy(**{"message": "Stopped by words.", key: value})
    (reused,) = guarded(edited).fitted.values()
    assert work == stages
    if "fit" not in stages:
        monkeypatch.setenv("LATENTGUARD_CACHE", str(tmp_path / "empty"))
        assert reused.about == guarded(edited).fitted[edited.name].about
        assert (reused.about.policy, reused.about.hash) == (edited.settings(), edited.digest())


def test_a_policy_that_starts_to_steer_is_only_tuned_and_only_once(guarded, work):
    guarded(tiny.policy(action="block"))
    guards = [guarded(tiny.policy()) for _ in range(2)]
    assert work == ["fit", "tune"]
    assert "steer" in {reply.action for reply in guards[1].generate_batch(tiny.prompts(6), max_new_tokens=12)}


def test_the_reports_rates_follow_the_threshold(guarded):
    reports = [guarded(tiny.policy(threshold=threshold)).fitted["words"].about.report for threshold in (0, 0.5, 1)]
    assert [(report.caught, report.false_alarms) for report in reports] == [(1, 1), (1, 0), (0, 0)]


@pytest.mark.usefixtures("work")
def test_policies_read_the_neutral_text_once_between_them_and_fit_as_they_would_alone(guarded, monkeypatch, tmp_path):
    read, states = [], LocalEngine.states
    monkeypatch.setattr(LocalEngine, "states", lambda *given: read.extend(given[1]) or states(*given))
    many = {"avoid": tiny.policy().examples.avoid, "prefer": tiny.prompts(700)}
    large = Policy(name="large", examples=many, layers=[1], allows_neutral=True)
    policies = [tiny.policy("small"), tiny.policy("deep", layers=[1, 3], action="flag"), large]
    together = guarded(*policies).fitted
    neutral = corpus.bundled("neutral")
    assert sorted(passage.text for passage in read if passage.text in neutral) == sorted(neutral)
    monkeypatch.setenv("LATENTGUARD_CACHE", str(tmp_path / "empty"))
    for policy in policies:
        alone = guarded(policy).fitted[policy.name]
        torch.testing.assert_close(together[policy.name].probe.directions, alone.probe.directions, atol=0.01, rtol=0)


@pytest.mark.usefixtures("work")
def test_a_slow_fit_shows_the_time_left_off_a_terminal_and_a_quick_one_is_silent(guarded, monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 0))
    guarded(tiny.policy(layers=[0]))
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(step=0.5).__next__))
    guarded(tiny.policy())
    lines = re.findall(r"Fitting 'words' to this model, once: (\d+)%, about (\d+):(\d\d) left", capsys.readouterr().err)
    shares, left = [int(line[0]) for line in lines], [int(line[1]) * 60 + int(line[2]) for line in lines]
    assert len(lines) > 5
    assert shares == sorted(shares)
    assert left[-1] < left[0]
