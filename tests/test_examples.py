import runpy
import sys
from pathlib import Path

import pytest
import tiny

# The OpenAI client needs a running server.
EXAMPLES = sorted(p for p in (Path(__file__).parents[1] / "examples").glob("*.py") if p.name != "openai_client.py")


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for part in tiny.build(max_position_embeddings=2048):
        part.save_pretrained(folder / "model")
    policy = tiny.policy(applies_to=["input", "output", "context"])
    (folder / "words.yaml").write_text(policy.model_dump_json(exclude_unset=True))
    return [str(folder / "model"), str(folder / "words.yaml")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_prints(example, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), *arguments])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.strip()
