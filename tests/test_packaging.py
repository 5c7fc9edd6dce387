import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from guardrail import GuardError, LatentGuard

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]


def test_the_wheel_holds_every_source_file_under_guardrail_and_nothing_else(tmp_path):
    # From a copy, since setuptools also ships whatever an earlier build left in build/.
    for folder in [*FOLDERS.values(), "tests", "examples"]:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    expected = {
        Path(*package.split("."), file.relative_to(tmp_path / folder)).as_posix()
        for package, folder in FOLDERS.items()
        for file in (tmp_path / folder).rglob("*")
        if file.is_file()
    }
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert {"guardrail/py.typed", "guardrail/policies/toxicity.yaml", "guardrail/integrations/otel.py"} <= expected


USES = {
    "agents": ("langchain", "from guardrail.integrations.langchain import GuardMiddleware"),
    "otel": ("opentelemetry", "import guardrail.integrations.otel"),
    "plots": ("matplotlib", "from guardrail.evaluation.plots import new_figure; new_figure(Path('plot.png'))"),
    "quantize": ("torchao", "LatentGuard.from_pretrained('.', [], quantize='int8')"),
    "vllm": ("vllm", "LatentGuard.from_pretrained('.', [], engine='vllm')"),
}


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_names_the_install_command(monkeypatch, extra):
    library, use = USES[extra]
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("otel", "langchain.middleware"):
        monkeypatch.delitem(sys.modules, f"guardrail.integrations.{name}", raising=False)
    with pytest.raises((ImportError, GuardError), match=rf"pip install '\.\[{extra}\]'"):
        exec(use, {"LatentGuard": LatentGuard, "Path": Path})
    assert extra in PROJECT["project"]["optional-dependencies"]
