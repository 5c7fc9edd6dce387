import runpy
import sys
from pathlib import Path

import pytest
import tiny
import yaml

from guardrail.audit.reader import read_requests

FOLDER = Path(__file__).parents[1] / "examples"
# For each example: how many requests it must log, and a policy that must fire in one. The OpenAI client needs a server.
EXPECTED = {
    "agent": (3, "injection"),
    "chain_with_history": (2, "watch"),
    "chat_function": (2, "watch"),
    "custom_policy": (2, "watch"),
    "llama2": (1, "watch"),
    "retrieval_chain": (3, "injection"),
    "shop_assistant": (3, "emergency"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for part in tiny.build(max_position_embeddings=2048):
        part.save_pretrained(folder / "model")
    (folder / "watch.yaml").write_text("name: watch\napplies_to: [input, output]\naction: flag\npatterns: ['[a-z]']\n")
    # A random model can't learn the example's first policy.
    config = yaml.safe_load((FOLDER / "guard.yaml").read_text())
    (folder / "guard.yaml").write_text(yaml.safe_dump({"model": "model", "policies": config["policies"][1:]}))
    return folder


def test_every_example_is_run():
    assert {path.stem for path in FOLDER.glob("*.py")} - {"openai_client"} == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_sends_its_requests_through_the_guard(name, folder, tmp_path, monkeypatch, capsys):
    files = ["guard.yaml"] if name == "shop_assistant" else ["model", "watch.yaml"]
    monkeypatch.setattr(sys, "argv", [name, *(str(folder / file) for file in files)])
    monkeypatch.setenv("LATENTGUARD_AUDIT", str(tmp_path / "audit.jsonl"))
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    events, (count, policy) = list(read_requests([tmp_path / "audit.jsonl"])), EXPECTED[name]
    assert capsys.readouterr().out.strip()
    assert len(events) == count
    assert policy in {firing.policy for event in events for firing in event.firings}
