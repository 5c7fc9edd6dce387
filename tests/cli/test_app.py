import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub.utils import are_progress_bars_disabled

from guardrail import LatentGuard

MAIN = "from guardrail.cli.app import main; main()"


def test_version(cli):
    assert cli("--version").stdout == f"latentguard {version('latentguard')}\n"


def test_help_and_policy_commands_import_no_model_library():
    script = """
import sys
from guardrail.cli.app import app
helps = [f"{name} --help" for name in ("", "demo", "generate", "chat", "check", "fit", "policy")]
for line in [*helps, "--version", "policy init", "policy validate my-policy.yaml", "policy list", "policy schema"]:
    assert not app(line.split(), standalone_mode=False), line
assert not {"torch", "transformers"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["schema", "list"])
def test_a_broken_pipe_ends_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-c", MAIN, "policy", command], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([sys.executable, "-c", MAIN, "policy", "list"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (2, b"error: No space left on device\n")


def test_ctrl_c_is_one_line(cli, model, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(LatentGuard, "stream", interrupted)
    assert cli("generate", "Hi", "-m", model, "--no-policy", code=130).stderr == "Interrupted.\n"


def test_loading_is_silent_but_downloads_are_not(cli, model):
    before = are_progress_bars_disabled()
    assert not cli("generate", "Hi", "-m", model, "--no-policy", "--max-new-tokens", 1).stderr
    assert are_progress_bars_disabled() == before
