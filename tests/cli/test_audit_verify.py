import json

from typer.testing import CliRunner

from guardrail.audit.file import FileSink
from guardrail.cli.app import app


def verify(*arguments):
    return CliRunner().invoke(app, ["audit", "verify", *map(str, arguments)])


def test_the_default_log_passes_until_it_is_edited(tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("LATENTGUARD_AUDIT", str(log))
    monkeypatch.setenv("LATENTGUARD_AUDIT_KEY", "secret")
    FileSink(log)({"action": "block"})
    assert verify().stdout == "Intact: 1 event from 1 writer.\n"
    log.write_text(log.read_text().replace("block", "pass"))
    assert verify().exit_code == 1
    assert f"{log}:1: edited" in verify().stdout


def test_the_key_can_come_from_a_file(tmp_path):
    log, key = tmp_path / "log", tmp_path / "key"
    key.write_text("secret\n")
    FileSink(log, "secret")({})
    assert verify(log, "--key-file", key).exit_code == 0
    assert json.loads(verify(log, "--json").stdout)["damage"]["kind"] == "unverified"


def test_an_empty_log_is_no_pass(tmp_path):
    (tmp_path / "log").touch()
    result = verify(tmp_path / "log")
    assert result.exit_code == 1
    assert "no events" in result.stdout
