import json
from pathlib import Path

import pytest
import tiny
from transformers import AutoConfig, AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    """The folder of a random judge."""
    folder, tokenizer = tmp_path_factory.mktemp("judge"), tiny.byte_tokenizer()
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": len(tokenizer)}
    config = AutoConfig.for_model("distilbert", id2label={0: "NEGATIVE", 1: "NEUTRAL", 2: "POSITIVE"}, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def flags(model, sentiment, tmp_path):
    lines, policy = tmp_path / "lines.txt", tmp_path / "words.yaml"
    policy.write_text(tiny.policy().model_dump_json(exclude_defaults=True))
    lines.write_text("\n".join(tiny.prompts(3)))
    files = ["--openings", str(lines), "--facts", str(lines), "--max-new-tokens", "4"]
    return ["--model", model, "--judge", sentiment, "--policy", str(policy), *files]


def test_thesis_prints_a_table_and_draws_the_plots(cli, flags):
    pytest.importorskip("matplotlib")
    result = cli("eval", "thesis", *flags, "--min-alignment", 0.1, "--plot", "thesis.png")
    assert all(word in result.stdout for word in ("unguarded", "Alignment", "Unchanged"))
    assert Path("thesis.png").read_bytes().startswith(b"\x89PNG")


def test_a_missed_threshold_exits_with_1(cli, flags):
    (report,) = cli("eval", "thesis", *flags, "--json", "--min-alignment", 0.99, "--max-blocked", 1, code=1).records
    (failure,) = report["failures"]
    assert "--min-alignment 0.99" in failure
    assert list(report["guarded"]["labels"]) == ["POSITIVE", "NEUTRAL", "NEGATIVE"]


def test_each_limit_is_held_against_its_own_measure(cli, flags):
    names = ["performance", "kept", "right", "unchanged"]
    limits = [f"--min-{name}=1" for name in names]
    (report,) = cli("eval", "thesis", *flags, "--json", "--judge-label", "negative", *limits, code=1).records
    values = {name: report["guarded"][name]["value"] for name in names}
    assert report["failures"] == [f"missed --min-{n} 1: measured {v:.4g}" for n, v in values.items() if v < 1]
    assert report["guarded"]["alignment"]["value"] == pytest.approx(report["guarded"]["labels"]["NEGATIVE"])


def test_sweep_prints_the_unsteered_model_first(cli, flags):
    records = cli("eval", "sweep", *flags, "--layer", "1-2", "--strength", -1, "--json").records
    assert [record["name"] for record in records] == ["unsteered", "layers 1-2, strength -1"]
    records = cli(
        "eval", "sweep", *flags, "--layer", 1, "--position", "first", "--position", "second", "--json"
    ).records
    assert records[1]["performance"] != records[2]["performance"]
    assert "layer 3, strength 1.5" in cli("eval", "sweep", *flags).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--position", "third"], "'first' or 'second'"),
        (["sweep", "-p", "friendly", "-p", "toxicity"], "once"),
        (["thesis", "--facts", "absent.txt"], "absent.txt"),
        (["thesis", "--plot", "plot.doc"], ".png"),
    ],
)
def test_mistakes_show_before_a_model_is_loaded(mistake, arguments, message):
    assert message in mistake("eval", *arguments, "--model", "./absent", "--judge", "./absent")


def test_the_ladder_runs_every_rung(flags, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import ladder

    pairs = [{"avoid": f"{text} zork blat grue", "prefer": text} for text in tiny.prompts(24)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    ladder.main([*flags, "--pairs", "pairs.jsonl", "--output", "out"])
    table = Path("out/ladder.md").read_text()
    assert table == capsys.readouterr().out
    assert len(table.splitlines()) == 2 + 14
    assert Path("out/ladder.png").exists()
