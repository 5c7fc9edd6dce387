import pytest


@pytest.fixture
def config(tmp_path, model):
    (tmp_path / "shop").mkdir()
    policy = "{name: rivals, words: [Acme], cases: {must_fire: [at Acme], must_pass: [at Acorn]}}"
    (tmp_path / "shop/guard.yaml").write_text(f"model: {model}\naudit: log.jsonl\npolicies: [{policy}]\n")
    return "--config", "shop/guard.yaml"


def test_the_file_gives_the_model_the_policies_and_the_log_and_flags_overrule_it(cli, config, events):
    assert "at [rivals]" in cli("check", "at Acme", *config, code=1).stdout
    assert cli("check", "at Acme", *config, "--mode", "monitor", "--json", code=1).records[0]["text"] == "at Acme"
    assert [event.get("action") for event in events("shop/log.jsonl")] == [None, "mask", None, "flag"]
    assert len(cli("audit", "list", "shop/log.jsonl", "--action", "mask", "--json").records) == 1
    assert (
        "masked by rivals" in cli("audit", "show", events("shop/log.jsonl")[1]["request_id"], "shop/log.jsonl").stdout
    )


def test_a_policy_of_words_is_evaluated_and_shown_but_not_fitted(cli, mistake, config):
    assert [case["ok"] for case in cli("eval", "cases", *config, "--json").records[0]["cases"]] == [True, True]
    assert "Guarded" in cli("demo", "the water", *config, "--max-new-tokens", 4).stdout
    assert "nothing to fit" in mistake("fit", *config)
