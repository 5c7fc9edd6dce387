import json
from pathlib import Path

import jsonschema
import pytest

from guardrail import load_policy


@pytest.mark.parametrize(
    ("arguments", "file", "name"),
    [
        ((), "my-policy.yaml", "my-policy"),
        (("null",), "null.yaml", "null"),
        (("tips.yml",), "tips.yml", "tips"),
        (("tips", "-o", "other.yaml"), "other.yaml", "tips"),
    ],
)
def test_init_writes_a_valid_policy(cli, arguments, file, name):
    cli("policy", "init", *arguments)
    (result,) = cli("policy", "validate", file, "--json").records
    assert load_policy(file).name == result["name"] == name
    assert min(result["avoid"], result["prefer"]) >= 12


def test_init_never_overwrites(mistake):
    Path("mine.yaml").write_text("precious")
    assert "exists already" in mistake("policy", "init", "mine")
    assert Path("mine.yaml").read_text() == "precious"


def test_init_mistakes(mistake):
    assert "name holds" in mistake("policy", "init", "a: b")
    assert "can't write" in mistake("policy", "init", "nowhere/mine")


def test_validate_reports_on_every_file(cli):
    Path("bad.yaml").write_text("name: bad\ntreshold: 0.5\n")
    result = cli("policy", "validate", "bad.yaml", "toxicity", code=2)
    assert "bad.yaml:2: unknown key 'treshold'" in result.stderr
    assert "'toxicity' is valid" in result.stdout
    records = cli("policy", "validate", "bad.yaml", "toxicity", "--json", code=2).records
    assert [record["valid"] for record in records] == [False, True]


def test_list(cli):
    assert load_policy("toxicity").description in cli("policy", "list").stdout
    assert {"toxicity", "friendly"} <= {record["name"] for record in cli("policy", "list", "--json").records}


def test_schema(cli):
    schema = json.loads(cli("policy", "schema").stdout)
    jsonschema.validate({"name": "p", "words": ["Acme"], "except": "fine.txt", "action": "mask"}, schema)
    jsonschema.validate({"extends": "toxicity"}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"words": ["Acme"]}, schema)
