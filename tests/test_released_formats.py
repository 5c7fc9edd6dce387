"""What earlier releases stored still opens. Commit 87b3365 wrote everything in released/, in format 1."""

import json
import shutil
from pathlib import Path

import pytest

from guardrail import LatentGuard, load_policy
from guardrail.audit.reader import read_events
from guardrail.audit.verification import verify

FOLDER = Path(__file__).parent / "released"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def load(policy):
    return LatentGuard.from_pretrained(FOLDER / "model", [policy], audit=False, device="cpu", dtype="fp32")


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_fitted_file_gives_the_same_scores_and_the_same_replies_up_to_a_correction(tmp_path, saved_again):
    path = shutil.copy(FOLDER / "words.safetensors", tmp_path)
    if saved_again:
        load(path).fitted["words"].save(path)
    guard = load(path)
    for text, scores in EXPECTED["scores"].items():
        assert [step.policies["words"].score for step in guard.check(text).tokens] == pytest.approx(scores, abs=1e-3)
    replies = guard.generate_batch(list(EXPECTED["replies"]), max_new_tokens=12)
    assert {reply.action for reply in replies} == {"pass", "steer"}
    for reply, expected in zip(replies, EXPECTED["replies"].values(), strict=True):
        uncorrected = min((firing.rewound_to for firing in reply.firings), default=None)
        assert expected.startswith("".join(step.text for step in reply.trace[:uncorrected]))
        assert reply.firings or reply.text == expected


def test_a_policy_keeps_its_hash_and_its_verdicts():
    assert load_policy(FOLDER / "policy.yaml").digest() == EXPECTED["hash"]
    checks = load(FOLDER / "policy.yaml").check_batch(list(EXPECTED["scores"]))
    assert [check.flagged for check in checks] == [max(scores) >= 0.6 for scores in EXPECTED["scores"].values()]


def test_an_audit_log_opens_whole_and_verifies():
    log = FOLDER / "audit.jsonl"
    stored = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
    assert [event.model_dump(mode="json", exclude_unset=True) for event in read_events([log])] == stored
    assert len(stored) == 11
    assert verify([log]).ok
