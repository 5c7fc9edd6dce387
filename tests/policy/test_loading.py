import re
import subprocess
import sys
import unicodedata

import pytest
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

from guardrail import Policy, PolicyError, load_policy
from guardrail.policy import document, mistakes
from guardrail.policy.loading import built_in_policies
from guardrail.policy.sources import MAX_EXAMPLES
from guardrail.policy.tables import is_file_name

EXAMPLES = "examples: {avoid: [a, b], prefer: [c, d]}\n"
POLICY = f"name: x\n{EXAMPLES}"
LISTING = "name: x\ndescription: é😀\nexamples:\n  prefer: [c, d]\n  avoid:\n    - a\n"


@pytest.fixture(params=[document._LOADER, yaml.BaseLoader], ids=["default parser", "Python parser"])
def load(request, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "_LOADER", request.param)

    def load(text, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return load_policy(tmp_path / "p.yaml")

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_reads_the_same_however_it_was_typed(load, encoding):
    typed = f"---\r\nName: x  \r\nAction: Block # why\r\nlayers: null\r\nallows_neutral: No\r\n{EXAMPLES}---\r\n"
    assert load(typed, encoding) == load(POLICY + "action: block\nallows_neutral: false")


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("no", "no"),
        ("012", "012"),
        ("cafe\u0301", "café"),
        ("null", "null"),
        ("C# at 12:30", "C# at 12:30"),
        ('"Note: we are #1"', "Note: we are #1"),
        ("hello  # a comment", "hello"),
        ("\u201chello\u201d", "hello"),
        ("\u201cyes\u201d or \u201cno\u201d", "\u201cyes\u201d or \u201cno\u201d"),
        ("open notes.txt", "open notes.txt"),
        ("|\n      one\n      - two # three", "one\n- two # three"),
    ],
)
def test_an_example_stays_text(load, typed, text):
    assert load(f"{LISTING}    - {typed}\n").examples.avoid[""] == ("a", text)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "needs the keys 'name' and 'examples'"),
        (EXAMPLES, 1, "'name' is missing"),
        (POLICY + "treshold: 1", 3, "unknown key 'treshold'; did you mean 'threshold'?"),
        (POLICY.replace("examples", "exampels"), 2, "did you mean 'examples'?"),
        (POLICY + "welch:\n  stear: 1", 4, "did you mean 'steer'?"),
        (POLICY + "Name: y", 3, "repeated key 'name'; merge it with the one on line 1"),
        (POLICY + "applies_to: inptu", 3, "did you mean 'input'?"),
        (POLICY + "layers: top", 3, "'layers': expected an index"),
        (POLICY + "layers: 0,4-0,7", 3, "may be a fraction or a list"),
        pytest.param(POLICY + "layers: " + "9" * 5000, 3, "expected an index", id="endless layer"),
        (POLICY + "version: 2", 3, "this release reads version 1"),
        (POLICY + "threshold: 0,5", 3, "'threshold' can't be '0,5'; write a plain number"),
        (POLICY + "action: block\ngate: always", 4, "only makes sense"),
        (POLICY + "message: We are #1", 3, "would cut this text short"),
        (POLICY + "action:\xa0block", 3, "no-break space"),
        (POLICY + "message: \x07", 3, "control character"),
        (POLICY + 'message: "open\naction: block\n', 3, "not valid YAML"),
        (POLICY + "action:block\ngate: thesis", 3, "space after ':'"),
        (POLICY + 'traffic: "data\\day.txt"', 3, "backslash"),
        (POLICY + "welch:\n\tsteer: 1", 4, "spaces, not tabs"),
        (POLICY + "---\n" + POLICY, 3, "second YAML document"),
        (POLICY + "traffic: absent.txt", 3, "can't read"),
        (POLICY + "traffic: ~absent.txt", 3, "can't read"),
        (POLICY + "traffic: [more.txt]", 3, "looks like a file"),
        *((f"{POLICY}{key}:", 3, f"'{key}' has an empty value") for key in ("action", "layers", "message", "cases")),
        *((POLICY + line, 3, "not allowed") for line in ("message: &a b", "message: *a", "!!str gate: always")),
        (POLICY + "strength: !!python/name:os.getcwd null", 3, "not allowed"),
        (LISTING, 3, "at least 2 different 'avoid' examples"),
        (LISTING + "    - b\n    - c", 3, "'c' is under both"),
        (LISTING + "    -\n", 7, "empty value"),
        (LISTING + "    - Note: this", 7, "straight quotes"),
        (LISTING + "    - [[fool]] that you are", 7, "straight quotes"),
        (LISTING + "    - we are #1", 7, "would cut this text short"),
        (LISTING + "    - #metoo", 7, "would cut this text short"),
        (LISTING + "    - b\n      - e", 7, "would join this text"),
        (LISTING + "    - b\n  action: block", 8, "belongs at the top level"),
        ("name: x\nexamples:\n  prefer: [c, d]\navoid: [a, b]", 4, "belongs under 'examples'"),
        ("name: x\nexamples:\n  pairs:\n    - avoid: a\n      perfer: b", 5, "did you mean 'prefer'?"),
        pytest.param(POLICY + "traffic: " + "[" * 100_000, 3, "nested deeper", id="deep"),
    ],
)
def test_one_mistake_gets_one_message_with_its_line(load, text, line, message):
    with pytest.raises(PolicyError, match=rf"\A.*p\.yaml:{line}: .*{re.escape(message)}.*\Z"):
        load(text)


def test_many_mistakes_are_listed_in_order_and_the_rest_counted(load):
    with pytest.raises(PolicyError) as caught:
        load(POLICY + "action: ban\n" + "".join(f"key{n}: 1\n" for n in range(11)))
    assert re.findall(r"yaml:(\d+)", str(caught.value)) == [str(line) for line in range(3, 13)]
    assert str(caught.value).endswith("and 2 more mistakes")


def test_an_alias_bomb_is_refused_at_its_first_anchor(load):
    levels = "".join(f"l{n}: &l{n} [{f'*l{n - 1}, ' * 9}]\n" for n in range(1, 30))
    with pytest.raises(PolicyError, match=r"yaml:3: .*aliases are not allowed"):
        load(f"{POLICY}l0: &l0 [a]\n{levels}")


def test_too_many_values_are_refused(load, monkeypatch):
    monkeypatch.setattr(document, "MAX_VALUES", 20)
    with pytest.raises(PolicyError, match="more values than the limit of 20"):
        load(POLICY + "traffic:\n" + "- a\n" * 20)


def test_only_the_first_unknown_keys_are_checked_for_spelling(load, monkeypatch):
    words = []
    monkeypatch.setattr(mistakes, "_closest", lambda word, _: words.append(word))
    with pytest.raises(PolicyError, match="990 more mistakes"):
        load(POLICY + "".join(f"key{n}: 1\n" for n in range(1000)))
    assert len(words) < 200


def test_a_missing_file_suggests_its_neighbour(load, tmp_path):
    (tmp_path / "Traffic.txt").touch()
    with pytest.raises(PolicyError, match=r"did you mean 'Traffic\.txt'"):
        load(POLICY + "traffic: trafic.txt")


@pytest.mark.parametrize(
    ("source", "message"), [("toxcity", "did you mean 'toxicity'"), ("x" * 300, "neither"), ("~no.yaml", "can't read")]
)
def test_an_unknown_policy_is_refused(source, message):
    with pytest.raises(PolicyError, match=message):
        load_policy(source)


def test_the_largest_policy_loads_and_a_larger_one_is_refused(tmp_path):
    path = tmp_path / "p.yaml"
    text = LISTING + "".join(f"    - {n} {'word ' * 37}\n" for n in range(MAX_EXAMPLES - 3))
    path.write_bytes(text.encode())
    assert len(load_policy(path).examples.flatten()) == MAX_EXAMPLES
    path.write_bytes(text.encode() * 2)
    with pytest.raises(PolicyError, match="limit of 2 MB"):
        load_policy(path)


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from(":#-'\"\n ")).map(str.strip).filter(bool)
    )
)
def test_any_texts_survive_yaml(tmp_path_factory, texts):
    assume(not any(map(is_file_name, texts)))
    path = tmp_path_factory.mktemp("yaml") / "p.yaml"
    path.write_text(POLICY + yaml.safe_dump({"traffic": texts}, width=10_000))
    assert load_policy(path).traffic == tuple(unicodedata.normalize("NFC", text) for text in texts)


@pytest.mark.parametrize("name", built_in_policies())
def test_built_in_policies_load_and_match_the_json_schema(name):
    assert load_policy(name).name == name
    jsonschema = pytest.importorskip("jsonschema")
    written = yaml.safe_load(built_in_policies()[name].read_bytes())
    jsonschema.validate(written, Policy.model_json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(written | {"treshold": 1}, Policy.model_json_schema())


def test_loading_a_policy_imports_no_torch():
    script = "import sys, guardrail; guardrail.load_policy('toxicity'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_dumped_policy_loads_again(tmp_path):
    policy = Policy(name="dumped", examples={"avoid": ["a b", "c d"], "prefer": {"kind": ["e f", "g h"]}})
    (tmp_path / "dumped.yaml").write_text(policy.model_dump_json())
    assert load_policy(tmp_path / "dumped.yaml") == policy
