import codecs
import json

import pytest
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


@pytest.mark.parametrize(
    ("resaved", "cause"),
    [(lambda data: data.replace(b"\n", b"\r\n"), "CRLF"), (lambda data: codecs.BOM_UTF8 + data, "byte order mark")],
)
def test_a_log_that_an_editor_saved_again_fails_with_the_cause(tmp_path, resaved, cause):
    log = tmp_path / "log"
    FileSink(log)({})
    log.write_bytes(resaved(log.read_bytes()))
    result = verify(log)
    assert result.exit_code == 1
    assert cause in result.stdout
