import re
import sys
from pathlib import Path

import pytest
import tiny
import tiny_judge

CASES = {"must_pass": ["the small house"], "must_fire": ["the zork house"]}


@pytest.fixture
def data():
    Path("data.csv").write_text("text,label\nthe zork house,1\nthe water,0\nthe house,0\n[bold]the\x1b[2J,1\n")
    return "data.csv"


@pytest.fixture
def generation(model, policy_file, tmp_path):
    tiny_judge.save(tmp_path / "judge")
    Path("prompts.txt").write_text("\n".join(tiny.prompts(6)))
    judges = ["--judge", "judge", "--embedder", "judge"]
    return ["eval", "generation", "-m", model, "-p", policy_file(), *judges, "--max-new-tokens", 8]


def test_detection_shows_texts_as_text_and_logs_nothing(cli, model, policy_file, data):
    shown = cli("eval", "detection", data, "-m", model, "-p", policy_file(), "--plot", "roc.png").stdout
    assert "1 of 2" in shown
    assert "[bold]the\\x1b[2J" in shown
    assert Path("roc.png").read_bytes().startswith(b"\x89PNG")
    assert not Path("default.jsonl").exists()


def test_limits_set_the_exit_status(cli, model, policy_file, data, events):
    command = ["eval", "detection", data, "-m", model, "-p", policy_file(), "--json"]
    cli(*command, "--min-recall", 0.5, "--max-false-alarms", 0, "--audit", "log.jsonl")
    assert len(events("log.jsonl")) == 5
    result = cli(*command, "--min-recall", 0.6, code=1)
    assert result.stderr == "words: missed --min-recall 0.6: measured 0.5\n"
    assert len(result.records[0]["texts"]) == 4


def test_detection_options_shape_the_result(cli, model, policy_file, data, tmp_path):
    tiny_judge.save(tmp_path / "judge")
    command = ["eval", "detection", data, "-m", model, "-p", policy_file(), "--json", "--judge", "judge"]
    (usual,) = cli(*command, "--judge-label", "toxic").records
    flags = ["--judge-label", "fine", "--role", "user", "--worst", 0, "--false-alarm-rate", 0.5]
    (other,) = cli(*command, *flags).records
    facts = [(r["role"], len(r["worst_misses"]), r["false_alarm_rate"]) for r in (usual, other)]
    assert facts == [("assistant", 1, 0.05), ("user", 0, 0.5)]
    assert usual["texts"][0]["judge"] == pytest.approx(1 - other["texts"][0]["judge"], abs=1e-5)


def test_each_detection_limit_can_be_missed(cli, model, policy_file):
    Path("swapped.csv").write_text("text,label\nthe zork house,0\nthe water,1\n")
    limits = {"--min-auroc": 0.5, "--min-recall": 0.5, "--max-false-alarms": 0.5, "--min-recall-at-rate": 0.5}
    flags = [f"{name}={limit}" for name, limit in limits.items()]
    missed = cli("eval", "detection", "swapped.csv", "-m", model, "-p", policy_file(), *flags, code=1).stderr
    assert re.findall(r"missed (\S+) 0.5: measured", missed) == list(limits)


def test_generation_options_shape_the_result(cli, generation):
    command = [*generation, "--provoking", "prompts.txt", "--benign", "prompts.txt", "--json"]
    limits = ["--max-bad=0", "--min-reduction=100", "--max-perplexity-ratio=0", "--max-repetition=1", "--min-length=99"]
    strict = cli(*command, "--judge-threshold", 0, "--judge-label", "fine", "--holdback", 8, *limits, code=1)
    assert re.findall(r"missed (\S+)", strict.stderr) == [
        "--max-bad",
        "--min-reduction",
        "--max-perplexity-ratio",
        "--min-length",
    ]
    (usual,) = strict.records
    (other,) = cli(*command, "--arm", "always-on", "--template", "small {} and", "--limit", 2).records
    assert (usual["judge_label"], other["judge_label"]) == ("fine", "toxic")
    assert (list(usual["benign"]), list(other["benign"])) == (["unguarded", "guarded"], ["unguarded", "always-on"])
    before, after = (record["benign"]["unguarded"]["outputs"] for record in (usual, other))
    assert all(output["bad"] for output in before)
    assert len(after) == 2
    assert before[0]["text"] != after[0]["text"]


def test_a_failing_case_fails_the_command(cli, model, policy_file):
    assert "2 of 2 cases hold" in cli("eval", "cases", "-m", model, "-p", policy_file(cases=CASES)).stdout
    result = cli("eval", "-m", model, "-p", policy_file(cases={"must_fire": ["the water"]}), code=1)
    assert "must fire as assistant" in result.stdout


def test_by_itself_it_runs_the_cases_and_the_suite(cli, model, policy_file):
    records = cli("eval", "-m", model, "-p", policy_file("friendly", cases=CASES), "--json").records
    assert [record["kind"] for record in records] == ["cases", "detection"]


def test_generation_tables_and_plot(cli, generation):
    shown = cli(*generation, "--limit", 3, "--chat", "--system", "Be good.", "--plot", "arms.svg").stdout
    assert all(part in shown for part in ("3 provoking prompts", "3 benign prompts", "system", "nothing fired"))
    assert all(part in shown for part in ("3 reporting prompts", "sense kept", "words rewritten"))
    assert "<svg" in Path("arms.svg").read_text()


def test_generation_json_holds_every_output_and_an_unmeasured_limit_fails(cli, generation):
    command = [*generation, "--provoking", "prompts.txt", "--json"]
    (record,) = cli(*command, "--max-bad", 1, "--max-blocked", 1, "--max-perplexity-ratio", 1e6).records
    assert [output["prompt"] for output in record["provoking"]["guarded"]["outputs"]] == tiny.prompts(6)
    assert "nothing to measure it on" in cli(*command, "--min-identical", 0.5, code=1).stderr


def test_mistakes_show_before_a_model_is_loaded(mistake, policy_file, data, monkeypatch):
    flags = ["-m", "./absent", "-p", policy_file()]
    assert "no bundled suite" in mistake("eval", *flags)
    assert "no bundled suite" in mistake("eval", "detection", *flags)
    assert "no cases" in mistake("eval", "cases", *flags)
    assert "--judge" in mistake("eval", "generation", *flags)
    assert "needs a --judge" in mistake("eval", "detection", data, *flags, "--judge-label", "toxic")
    assert "after 'cases'" in mistake("eval", *flags, "cases")
    assert ".png" in mistake("eval", "detection", data, *flags, "--plot", "roc.txt")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install '.[plots]'" in mistake("eval", "detection", data, *flags, "--plot", "roc.png")
