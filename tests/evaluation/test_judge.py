import pytest
import tiny
import tiny_judge
from transformers import pipeline

from guardrail import InputError, ModelError
from guardrail.evaluation import Judge


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_batches_match_the_transformers_pipeline(tmp_path, problem):
    model, tokenizer = tiny_judge.save(tmp_path, problem_type=problem)
    texts = tiny.prompts(20)
    classify = pipeline("text-classification", model=model, tokenizer=tokenizer, top_k=None, device="cpu")
    expected = [{one["label"]: one["score"] for one in row} for row in classify(texts)]
    assert Judge(tmp_path).probabilities(texts) == [pytest.approx(row, abs=1e-5) for row in expected]
    assert Judge(tmp_path, "FINE")(texts) == pytest.approx([row["fine"] for row in expected], abs=1e-5)


def test_the_end_of_a_long_text_is_read(tmp_path):
    tiny_judge.save(tmp_path)
    judge, start = Judge(tmp_path), " the" * 100
    assert judge.probabilities([start + " zork" * 40]) != judge.probabilities([start + " the" * 40])
    assert (judge([]), len(judge([""]))) == ([], 1)


def test_a_wrong_or_missing_label_lists_the_known_ones(tmp_path):
    tiny_judge.save(tmp_path, ("sad", "glad"))
    for label in ("toxic", None):
        with pytest.raises(InputError, match="sad, glad"):
            Judge(tmp_path, label)(["Hi"])


def test_only_a_trained_classifier_is_a_judge(tmp_path):
    with pytest.raises(ModelError, match="can't load the judge"):
        Judge(tmp_path)
    for part in tiny.build():
        part.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="no trained classification head"):
        Judge(tmp_path)
