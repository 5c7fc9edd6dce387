import json
import os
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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # From a copy, since setuptools also ships whatever an earlier build left in build/.
    source = tmp_path_factory.mktemp("source")
    for folder in [*FOLDERS.values(), "tests", "examples"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file_under_guardrail_and_nothing_else(wheel):
    source = wheel.parents[1]
    expected = {
        Path(*package.split("."), file.relative_to(source / folder)).as_posix()
        for package, folder in FOLDERS.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert wheel.stat().st_size < 2_000_000
    assert {"guardrail/py.typed", "guardrail/policies/toxicity.yaml", "guardrail/integrations/otel.py"} <= expected


@pytest.mark.weights
def test_the_wheels_fits_are_used_where_they_match_and_equal_those_made_where_they_do_not(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    script = shutil.copy(ROOT / "tests/first_run.py", tmp_path)
    empty_cache = os.environ | {"LATENTGUARD_CACHE": str(tmp_path / "cache")}
    run = subprocess.run([sys.executable, script], env=empty_cache, capture_output=True, text=True)
    assert not run.returncode, run.stderr
    package, shipped, fresh = json.loads(run.stdout)
    assert Path(package).is_relative_to(tmp_path)
    assert (shipped["fits"], fresh["fits"], run.stderr.count("so it is now fitted to that model")) == (0, 2, 2)
    stale = "the fitting code has changed; raise VERSION in fit.py, and run `make fitted`"
    assert fresh["scores"] == pytest.approx(shipped["scores"], abs=0.02), stale
    assert fresh["strength"] == pytest.approx(shipped["strength"], rel=0.05), stale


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
