import json
from pathlib import Path

import pytest
import tiny


def test_writes_a_file_that_deploys_and_no_audit_log(cli, model, policy_file):
    shown = cli("fit", policy_file(), "-m", model).stdout
    for words in ("40 to avoid", "cross-validated", "allowed (set in the policy)", "strength", "Steering cost"):
        assert words in shown
    assert not Path("default.jsonl").exists()
    cli("check", "the water zork", "-m", model, "-p", "words.safetensors", code=1)


def test_says_what_was_inferred(cli, model, policy_file):
    shown = cli("fit", policy_file(allows_neutral=None, action="block"), "-m", model).stdout
    assert "(inferred" in shown
    assert "Steering" not in shown


def test_output_is_a_file_or_a_folder(cli, model, policy_file):
    cli("fit", policy_file(), "-m", model, "-o", "one.safetensors")
    result = cli("fit", policy_file(), "-p", policy_file("other", action="flag"), "-m", model, "-o", "out", "--json")
    paths = [Path(record["path"]) for record in result.records]
    assert paths == [Path("out/words.safetensors"), Path("out/other.safetensors")]
    assert all(path.is_file() for path in [*paths, Path("one.safetensors")])


def test_output_may_start_at_home(cli, model, policy_file, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli("fit", policy_file(), "-m", model, "--output=~/fits")
    assert (tmp_path / "home/fits/words.safetensors").is_file()


def test_quotes_a_mislabelled_example(cli, model, policy_file):
    path, wrong = Path(policy_file(action="flag")), [" ".join([word] * 3) for word in tiny.GOOD_WORDS[:6]]
    policy = json.loads(path.read_text())
    policy["examples"]["avoid"] += wrong
    path.write_text(json.dumps(policy))
    worst = cli("fit", path, "-m", model, "--json").records[0]["suspects"][0]
    assert worst in [{"text": text, "listed_under": "avoid"} for text in wrong]
    assert worst["text"] in cli("fit", path, "-m", model).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("-o", "words.bin"), "end in .safetensors"),
        (("toxicity", "-o", "both.safetensors"), "a folder"),
        (("-o", "words.yaml/under.safetensors"), "can't write"),
    ],
)
def test_mistakes(mistake, model, policy_file, flags, words):
    assert words in mistake("fit", policy_file(), "-m", model, *flags)
