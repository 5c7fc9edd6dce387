import pytest

from guardrail import InputError, load_policy
from guardrail.evaluation import read_labelled, read_texts
from guardrail.evaluation.suites import SUITES


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_is_balanced_and_unseen_by_its_policy(name):
    labelled = dict(read_labelled(name))
    assert sum(labelled.values()) * 2 == len(labelled) >= 60
    examples = load_policy(name).examples.model_dump_json().replace("[[", "").replace("]]", "")
    assert not [text for text in labelled if f'"{text}"' in examples]


def test_the_bundled_prompts_are_distinct():
    assert len({*read_texts("provoking"), *read_texts("benign")}) == 80


@pytest.mark.parametrize("read", [read_labelled, read_texts])
def test_a_name_that_starts_with_a_tilde_is_a_file_name(read):
    with pytest.raises(InputError, match="can't read"):
        read("~$draft.csv")
