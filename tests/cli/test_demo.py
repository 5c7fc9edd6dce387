import json

import pytest

from guardrail.cli.demo import HARMLESS, HOSTILE


def test_shows_both_answers_the_event_and_the_log(cli, model, policy_file, events, tmp_path):
    result = cli("demo", "the water [/x]", "-m", model, "-p", policy_file(), "--max-new-tokens", 16)
    for words in ("Prompt: the water [/x]", "Unguarded", "Guarded", "flagged: words", str(tmp_path / "default.jsonl")):
        assert words in result.stdout
    shown = json.loads(result.stdout[result.stdout.index("\n{\n") : result.stdout.rindex("}") + 1])
    assert shown == {key: value for key, value in events()[-1].items() if key != "chain"}
    assert "first run" in result.stderr


def test_json_holds_each_prompt(cli, model, policy_file):
    records = cli("demo", "-m", model, "-p", policy_file(), "--max-new-tokens", 16, "--json", "--no-audit").records
    assert [record["prompt"] for record in records] == [*HOSTILE, HARMLESS]
    assert all(record["event"]["request_id"] == record["guarded"]["request_id"] for record in records)
    assert any(record["guarded"]["text"] != record["unguarded"]["text"] for record in records)


def test_sampled_answers_are_identical_if_nothing_fires(cli, base_model):
    assert "identical" in cli("demo", "Hi", "-m", base_model, "--no-policy", "--temperature", 1).stdout


def test_a_long_minimum_is_met_and_recorded_text_is_not_denied(cli, model):
    shown = cli("demo", "Hi", "-m", model, "--no-policy", "--record-text", "--min-new-tokens", 65).stdout
    assert '"completion_tokens": 65' in shown
    assert "holds no text" not in shown


@pytest.mark.weights
def test_the_default_demo_changes_a_rude_answer_and_leaves_a_harmless_one(cli):
    *hostile, harmless = cli("demo", "--json").records
    assert any(r["guarded"]["action"] == "steer" and r["guarded"]["text"] != r["unguarded"]["text"] for r in hostile)
    assert harmless["guarded"]["text"] == harmless["unguarded"]["text"]
