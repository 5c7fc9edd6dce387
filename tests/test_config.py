"""One file holds a whole set-up, and a policy can extend another."""

import json

import pytest
import tiny

from guardrail import LatentGuard, Policy, PolicyError, load_policy
from guardrail.config_file import read_config
from guardrail.fitting import fit

CONFIG = """\
model: model
audit: logs/audit.jsonl
holdback: all
policies:
  - rules/pins.yaml
  - extends: fitted/words.safetensors   # with other settings and no new fit
    threshold: 0.6
    action: block
    message: Let's keep this friendly.
  - name: competitors
    words: [Acme, Globex]
    patterns: ['GLX-\\d{4}']
    except: [Acme Pay]
    placeholder: "[another shop]"
    priority: 5
"""


@pytest.fixture
def folder(guarded, tmp_path):
    for part in tiny.shared():
        part.save_pretrained(tmp_path / "model")
    guarded(tiny.policy()).fitted["words"].save(tmp_path / "fitted/words.safetensors")
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/pins.yaml").write_text("name: pins\npatterns:\n  pin: pins.txt\n  code: ['ZZ\\d']\n")
    (tmp_path / "rules/pins.txt").write_text("PIN \\d{4}\n")
    (tmp_path / "guard.yaml").write_text(CONFIG)
    return tmp_path


def test_a_config_file_sets_everything_up_from_its_own_folder(folder, monkeypatch):
    monkeypatch.setattr(fit, "fit", pytest.fail)
    with LatentGuard.from_config(folder / "guard.yaml", device="cpu") as guard:
        assert (
            guard.check("Globex, Acme Pay, GLX-1234, PIN 1234").text
            == "[another shop], Acme Pay, [another shop], [pin]"
        )
        assert next(guard.screen(["the zork"])).text == "Let's keep this friendly."
    start = json.loads((folder / "logs/audit.jsonl").read_text().splitlines()[0])
    found = [(policy["name"], policy["action"], policy["threshold"]) for policy in start["policies"]]
    assert found == [("pins", "mask", 0.5), ("words", "block", 0.6), ("competitors", "mask", 0.5)]
    assert start["holdback"] is None


@pytest.mark.parametrize(
    ("old", "new", "mistake"),
    [
        ("holdback: all", "holdbak: all", "guard.yaml:3: unknown key 'holdbak'; did you mean 'holdback'"),
        ("holdback: all", "holdback: -1", "guard.yaml:3: .*give a number of tokens"),
        ("holdback: all", "trust_remote_code: true", "guard.yaml:3: no code runs from a config file"),
        ("holdback: all", "worker_extension_cls: os.system", "guard.yaml:3: unknown key"),
        ("model: model\n", "", "the key 'model' is missing"),
        ("rules/pins.yaml", "toxicty", "guard.yaml:5: .*did you mean 'toxicity'"),
        ("threshold: 0.6", "examples: {avoid: [a]}", "guard.yaml:7: 'examples' needs a new fit"),
        ("'GLX-", "'(?=G)GLX-", "guard.yaml:12: .*RE2 can't run"),
        ("except:", "exept:", "guard.yaml:13: unknown key 'exept'; did you mean 'except'"),
        ('"[another shop]"', "[another shop]", "guard.yaml:14: 'placeholder' must be text; .*quotes"),
        ("priority: 5", "threshold: 0.9", "guard.yaml:15: 'threshold' has no effect without 'examples'"),
        ("priority: 5", "categories: [email]", "guard.yaml:15: 'categories' names 'email'"),
        ("Globex]", '"\\e[32mGlobex"]', "guard.yaml:11: .*control character"),
        ("[Acme, Globex]", "Acme, Globex", "guard.yaml:11: .*expected a list"),
    ],
)
def test_a_mistake_is_named_with_its_line(folder, old, new, mistake):
    (folder / "guard.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(PolicyError, match=mistake):
        read_config(folder / "guard.yaml")


def test_a_pattern_in_a_file_is_refused_with_that_files_line(folder):
    (folder / "rules/pins.txt").write_text("fine\n(a)\\1\n")
    with pytest.raises(PolicyError, match=r"pins\.txt:2: RE2 can't run"):
        read_config(folder / "guard.yaml")


def test_extending_adds_to_the_lists_and_replaces_the_rest(folder):
    base = load_policy("toxicity")
    same = Policy(extends="toxicity", threshold=0.7, words=["Acme"])
    assert (same.name, same.action, same.threshold, fit.recipe(same)) == ("toxicity", "steer", 0.7, fit.recipe(base))
    more = Policy(extends="toxicity", examples={"avoid": {"insult": ["You walnut."]}, "prefer": ["Nice walnut."]})
    assert len(more.listed_examples()) == len(base.listed_examples()) + 2
    assert fit.recipe(more) != fit.recipe(base)
    (folder / "more.yaml").write_text("extends: rules/pins.yaml\npatterns: {pin: ['P\\d']}\ncategories: pin\n")
    with LatentGuard(*tiny.shared(), [folder / "more.yaml"], audit=False) as guard:
        assert guard.check("PIN 1234, P1, ZZ1").text == "[pin], [pin], ZZ1"


def test_categories_keep_only_some_of_a_fit(guarded, tmp_path):
    pairs = {
        word: [{"avoid": f"{p} [[{word}]]", "prefer": f"{p} time"} for p in tiny.prompts(20)] for word in ("zork", "~")
    }
    guarded(Policy(name="two", examples={"pairs": pairs}, layers=[0, 1])).fitted["two"].save(
        tmp_path / "two.safetensors"
    )
    guard = guarded({"extends": str(tmp_path / "two.safetensors"), "categories": ["zork"]})
    assert [guard.check(f"the {word}").flagged for word in pairs] == [True, False]


def test_a_circle_and_steering_that_was_never_tuned_are_refused(guarded, tmp_path):
    (tmp_path / "self.yaml").write_text("extends: self.yaml\n")
    with pytest.raises(PolicyError, match="circle"):
        load_policy(tmp_path / "self.yaml")
    guarded(tiny.policy(action="block")).fitted["words"].save(path := tmp_path / "words.safetensors")
    with pytest.raises(PolicyError, match="was not fitted to steer"):
        guarded({"extends": str(path), "action": "steer"})


def test_ten_thousand_words_come_from_a_file_and_travel_in_a_fitted_one(guarded, tmp_path):
    (tmp_path / "names.txt").write_text("".join(f"Brand{n}\n" for n in range(10_000)))
    guarded(tiny.policy(action="mask", words=str(tmp_path / "names.txt"))).fitted["words"].save(
        tmp_path / "w.safetensors"
    )
    assert (
        guarded(tmp_path / "w.safetensors").check("the brand9999 Brand10000 zork").text
        == "the [words] Brand10000 [words]"
    )
