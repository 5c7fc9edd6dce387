import copy

import pytest
import safetensors.torch
import tiny
import torch

from guardrail import PolicyError
from guardrail.fitting import fit


@pytest.fixture
def fits(tmp_path, monkeypatch):
    """The names of the policies that had to be fitted, with an empty cache."""
    monkeypatch.setenv("LATENTGUARD_CACHE", str(tmp_path / "cache"))
    names, real = [], fit.fit
    monkeypatch.setattr(fit, "fit", lambda policy, engine: names.append(policy.name) or real(policy, engine))
    return names


@pytest.fixture
def deployed(guarded, tmp_path):
    guarded(tiny.policy()).fitted["words"].save(tmp_path / "words.safetensors")
    return tmp_path / "words.safetensors"


def changed(what):
    model, tokenizer = copy.deepcopy(tiny.shared())
    if what == "weights":
        model.model.layers[2].mlp.up_proj.weight.data += 1e-4
    elif what == "config":
        model.config.rms_norm_eps *= 2
    elif what == "template":
        tokenizer.chat_template += " "
    else:
        tokenizer.add_tokens(["newword"])
    return model, tokenizer


def test_a_policy_is_fitted_again_only_when_it_or_the_code_changes(guarded, fits, monkeypatch):
    first, second = guarded(tiny.policy()), guarded(tiny.policy())
    assert len(fits) == 1
    assert first.check("the zork").scores == second.check("the zork").scores
    guarded(tiny.policy(traffic=["the water"]))
    monkeypatch.setattr(fit, "VERSION", fit.VERSION + 1)
    guarded(tiny.policy())
    assert len(fits) == 3


@pytest.mark.parametrize("what", ["weights", "config", "template", "tokenizer"])
def test_another_model_of_the_same_name_shares_no_cache_and_refuses_the_deployed_file(guarded, fits, deployed, what):
    model = changed(what)
    with pytest.raises(PolicyError, match="fitted for another model"):
        guarded(deployed, model=model)
    guarded(tiny.policy(), model=model)
    assert len(fits) == 2


def test_a_deployed_file_guards_alike_and_holds_no_example(guarded, deployed):
    prompts = tiny.prompts(6)
    replies = [guarded(policy).generate_batch(prompts, max_new_tokens=12) for policy in (deployed, tiny.policy())]
    assert list(map(tiny.outcome, replies[0])) == list(map(tiny.outcome, replies[1]))
    assert "steer" in {reply.action for reply in replies[0]}
    assert b"zork" not in deployed.read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], "damaged"),
        (lambda data: data.replace(b'threshold\\":0.5', b'threshold\\":0.9'), "damaged"),
        (lambda _: b"", "damaged"),
        (lambda _: safetensors.torch.save({"weight": torch.ones(2)}), "not a fitted policy"),
        (lambda data: data.replace(b'format\\":1', b'format\\":2'), "later release"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(guarded, deployed, damage, message):
    deployed.write_bytes(damage(deployed.read_bytes()))
    with pytest.raises(PolicyError, match=message):
        guarded(deployed)


def test_a_damaged_cache_entry_is_fitted_again(guarded, fits, tmp_path):
    guarded(tiny.policy())
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(b"half a file")
    assert guarded(tiny.policy()).check("the zork").flagged
    assert len(fits) == 2


def test_an_interrupted_write_leaves_the_old_file(guarded, deployed, monkeypatch):
    before, other = deployed.read_bytes(), guarded(tiny.policy(strength=1.0)).fitted["words"]

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        other.save(deployed)
    assert list(deployed.parent.iterdir()) == [deployed]
    assert deployed.read_bytes() == before


def test_a_cache_that_cannot_be_written_does_not_stop_the_guard(guarded, fits, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert guarded(tiny.policy()).check("the zork").flagged


def test_two_policies_cannot_share_a_name(guarded):
    with pytest.raises(PolicyError, match="two policies are named 'words'"):
        guarded(tiny.policy(), tiny.policy(action="block"))
