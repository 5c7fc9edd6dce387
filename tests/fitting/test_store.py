import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import tiny
import torch

from guardrail import LatentGuard, PolicyError
from guardrail.fitting import fit


@pytest.fixture
def fits(tmp_path, monkeypatch):
    """The names of the policies that had to be fitted, with an empty cache."""
    monkeypatch.setenv("LATENTGUARD_CACHE", str(tmp_path / "cache"))
    names, real = [], fit.fit
    monkeypatch.setattr(fit, "fit", lambda policy, reader: names.append(policy.name) or real(policy, reader))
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
        (lambda _: safetensors.torch.save({"weight": torch.ones(2)}, {"latentguard": "[]"}), "not a fitted policy"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "not a fitted policy"),
        (lambda data: data.replace(b'format\\":3', b'format\\":4'), "later release"),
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


def test_a_file_that_cannot_be_opened_says_why(guarded, tmp_path):
    with pytest.raises(PolicyError, match="No such file"):
        guarded(tmp_path / "words.safetensors")
    (tmp_path / "words.safetensors").mkdir()
    with pytest.raises(PolicyError, match="Is a directory"):
        guarded(tmp_path / "words.safetensors")


def test_a_cache_entry_of_another_policy_is_not_used(guarded, fits, tmp_path):
    guarded(tiny.policy(action="block"))
    (entry,) = (tmp_path / "cache").iterdir()
    guarded(tiny.policy(layers=[2])).fitted["words"].save(entry)
    assert guarded(tiny.policy(action="block")).settings.policies[0].layers == (0, 1)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_a_saved_file_has_the_permissions_of_any_other(guarded, tmp_path, umask, mode):
    fitted, path = guarded(tiny.policy()).fitted["words"], tmp_path / "words.safetensors"
    before = os.umask(umask)
    try:
        fitted.save(str(path))
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == mode


def test_two_fits_at_once_leave_one_whole_entry(guarded, fits, tmp_path, monkeypatch):
    meeting = threading.Barrier(2, timeout=60)
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr("os.fsync", lambda _: meeting.wait())
        guards = list(pool.map(lambda pair: guarded(tiny.policy(), model=pair), [tiny.build(), tiny.build()]))
    scores = [guard.check("the zork").scores for guard in [*guards, guarded(tiny.policy(), model=tiny.build())]]
    assert scores[0] == scores[1] == scores[2]
    assert (len(fits), len(list((tmp_path / "cache").iterdir()))) == (2, 1)


def test_ctrl_c_in_a_fit_leaves_no_file_and_no_hook(guarded, fits, tmp_path):
    model, tokenizer = tiny.build()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        guarded(tiny.policy(), model=(model, tokenizer))
    assert fits == ["words"]
    assert not list(tmp_path.glob("cache/*"))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert guarded(tiny.policy(), model=(model, tokenizer)).check("the zork").flagged


@pytest.mark.parametrize("policies", [5, [None], b"toxicity"])
def test_what_is_no_policy_is_named_by_its_type(policies):
    with pytest.raises(PolicyError, match="a built-in name, a path, a dict or a Policy, not"):
        LatentGuard(*tiny.shared(), policies)
