from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Policy, PolicyError, load_policy
from guardrail.policy.examples import Examples

FILES = {
    "bad.txt": "12\nnotes.txt\n",
    "good.jsonl": '{"text": "c"}\n{"text": "d"}\n',
    "labelled.csv": "text,label\n12,1\nc,0\nnotes.txt,1\nd,0\n",
    "pairs.csv": "avoid,prefer\n12,c\nnotes.txt,d\n",
    "headless.csv": "a,avoid\nb,avoid\nc,prefer\n",
    "harmless.csv": "text,label\nc,0\nd,0\n",
    "unwanted.csv": "text,label\na,1\nb,1\n",
    "long.txt": "fine\n" + "a" * 10_001,
    "cut.jsonl": '"fine"\n"half \\ud83d"\n',
}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "data").mkdir()
    for name, content in FILES.items():
        (tmp_path / "data" / name).write_text(content)

    def load(examples):
        (tmp_path / "p.yaml").write_text(f"name: x\nexamples: {examples}")
        return load_policy(tmp_path / "p.yaml")

    return load


@pytest.mark.parametrize(
    ("written", "built"),
    [
        ("data/labelled.csv", Path("data/labelled.csv")),
        ("data/pairs.csv", {"pairs": "data/pairs.csv"}),
        ("{avoid: data\\bad.txt, prefer: data/good.jsonl}", {"avoid": Path("data/bad.txt"), "prefer": ["c", "d"]}),
        (
            "{avoid: {rude: data/pairs.csv}, prefer: [c, d]}",
            {"avoid": {"rude": (12, "notes.txt")}, "prefer": ["c", "d"]},
        ),
    ],
)
def test_every_form_gives_the_same_examples_in_yaml_and_python(load, tmp_path, monkeypatch, written, built):
    policy = load(written)
    found = {(example.text, example.avoid) for example in policy.examples.flatten()}
    assert found == {("12", True), ("notes.txt", True), ("c", False), ("d", False)}
    monkeypatch.chdir(tmp_path)
    assert Policy(name="x", examples=built) == policy == Policy(**policy.model_dump())


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("data/bad.txt", "bad.txt:1: there is no 'label' column"),
        ("{avoid: data/labelled.csv}", "both labels"),
        ("{avoid: data/harmless.csv}", "harmless.csv:2: this row is labelled harmless"),
        ("{prefer: data/unwanted.csv}", "unwanted.csv:2: this row is labelled unwanted"),
        ("{avoid: data/headless.csv}", "headless.csv:2: .*header row"),
        ("{avoid: data/long.txt}", "long.txt:2: longer than"),
        ("{avoid: data/cut.jsonl}", "cut.jsonl:2: .*half of an emoji"),
        ("{avoid: data/sheet.xlsx}", "name of a .txt, .csv or .jsonl file"),
        ("{pairs: data/bad.txt}", "bad.txt:1: this row has no 'avoid'"),
        (str({"avoid": {f"c{n}": "absent.txt" for n in range(17)}}), "more categories"),
    ],
)
def test_an_unsuitable_file_is_explained(load, examples, message):
    with pytest.raises(PolicyError, match=f"p.yaml:2: .*{message}"):
        load(examples)


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        ("traffic: data/{}.csv", "harmless", "unwanted"),
        ("cases:\n  must_pass: data/{}.csv", "harmless", "unwanted"),
        ("cases:\n  must_fire: data/{}.csv", "unwanted", "harmless"),
    ],
)
def test_traffic_and_cases_take_only_rows_with_their_own_label(load, key, right, wrong):
    load(f"data/pairs.csv\n{key.format(right)}")
    with pytest.raises(PolicyError, match=f"labelled {wrong}"):
        load(f"data/pairs.csv\n{key.format(wrong)}")


def test_the_digest_follows_the_example_files(load, tmp_path):
    before = load("data/pairs.csv").digest()
    assert load("data/pairs.csv").digest() == before
    (tmp_path / "data/pairs.csv").write_text(FILES["pairs.csv"] + "e,f\n")
    assert load("data/pairs.csv").digest() != before


@given(st.lists(st.tuples(st.text("aé😀 ", min_size=1), st.booleans())))
def test_marks_span_the_bracketed_words(parts):
    marked = "".join(f"[[{words}]]" if mark else words for words, mark in parts)
    example = Examples(avoid=[f"<{marked}>", "b"], prefer=["c", "d"]).flatten()[0]
    assert example.text == f"<{''.join(words for words, _ in parts)}>"
    assert [example.text[start:end] for start, end in example.marks] == [words for words, mark in parts if mark]
