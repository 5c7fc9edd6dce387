import json

import pytest
import tiny
from typer.testing import CliRunner

from guardrail.cli.app import app


def _saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a chat model that often says the bad words."""
    return _saved(tmp_path_factory.mktemp("model"), *tiny.tempted(*tiny.build()))


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """The folder of a model without a chat template."""
    return _saved(tmp_path_factory.mktemp("base"), tiny.build("llama2")[0], tiny.llama2_tokenizer(chat=False))


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATENTGUARD_AUDIT", str(tmp_path / "default.jsonl"))
    monkeypatch.setenv("COLUMNS", "160")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def policy_file(tmp_path):
    def write(name="words", **settings):
        path = tmp_path / f"{name}.yaml"
        policy = tiny.policy(name, **settings).model_dump(mode="json", exclude_defaults=True)
        path.write_text(json.dumps(policy))
        return str(path)

    return write


@pytest.fixture
def cli():
    """Runs a command, and checks its exit code. `records` are the lines of stdout as JSON."""

    def run(*arguments, stdin=None, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        if "--json" in arguments:
            result.records = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run


@pytest.fixture
def mistake(cli):
    """Runs a command that must fail with one line on stderr, and returns the line."""

    def run(*arguments, stdin=None):
        result = cli(*arguments, stdin=stdin, code=2)
        assert not result.stdout
        (line,) = result.stderr.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def events(tmp_path):
    return lambda name="default.jsonl": [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
