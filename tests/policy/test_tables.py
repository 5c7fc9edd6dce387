import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import InputError
from guardrail.policy.files import read_text
from guardrail.policy.tables import read_rows, tidy

TABLE = 'text,label\n"Café, now",1\nno,0\n'
SAVED_AS = {
    "plain": TABLE.encode(),
    "BOM": TABLE.encode("utf-8-sig"),
    "UTF-16": TABLE.encode("utf-16"),
    "CRLF": TABLE.replace("\n", "\r\n").encode(),
    "semicolons": "text;label\nCafé, now;1,0\nno;0,0\n".encode(),
    "tabs": "text\tlabel\nCafé, now\tTRUE\nno\tFALSE".encode(),
    "title": f"Export of May,\n\n{TABLE}".encode(),
    "title that reads like a header": f"Examples\n{TABLE}".encode(),
    "blank rows": TABLE.replace("\n", "\n,\n\n").encode(),
    "case and spaces": 'Label , Prompt \nAvoid, "Café, now"  \nprefer, no \n'.encode(),
    "index and spare columns": ',text,label,\n0,"Café, now",1.0E+00,\n1,no,0,\n'.encode(),
    "separator line": "sep=;\ntext;label\nCafé, now;1\nno;0\n".encode(),
    "title of two cells": f"Exported,May\n{TABLE}".encode(),
    "accent apart from its letter": TABLE.replace("é", "e\u0301").encode(),
    "joined files": TABLE.replace("no,", "\ufefftext,label\nno,").encode("utf-8-sig"),
    "short rows": TABLE.replace("label", "label,note").encode(),
    "repeated header": TABLE.replace("no,", "text,label\nno,").encode(),
}

texts = st.lists(
    st.text(st.characters(exclude_categories=["Cc", "Cs"]) | st.sampled_from(',;"#:|\t\\ '), min_size=1)
    .map(tidy)
    .filter(bool),
    min_size=1,
)


@pytest.mark.parametrize(
    ("name", "form"), [*(("a.CSV", form) for form in SAVED_AS), ("a.TXT", "tabs"), ("a.txt", "UTF-16")]
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, form):
    path = tmp_path / name
    path.write_bytes(SAVED_AS[form])
    assert [(row.text("text"), row.label()) for row in read_rows(path)] == [("Café, now", True), ("no", False)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", 'a, "b" # c \n\n12\nd\u2028e', ['a, "b" # c', "12", "d\u2028e"]),
        ("a.txt", "Prompt, please\na\tb", ["Prompt, please", "a\tb"]),
        ("a.txt", 'Text\n"a, b"\nc, d', ["a, b", "c, d"]),
        ("a.txt", "\ufeffa\r\n\ufeffb\r\n", ["a", "b"]),
        ("a.csv", 'My prompts\n""\n""\n""\ntext\na', ["a"]),
        ("a.csv", 'text\na, b; c\n"two\nlines"\n', ["a, b; c", "two\nlines"]),
        ("a.jsonl", '{"Text": 1.50, "id": {"a": 1}}\n\n"bare"\n', ["1.50", "bare"]),
    ],
)
def test_text_is_kept_as_typed(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert [row.text("text") for row in read_rows(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", ":2: .*save the file as UTF-8"),
        ("a.txt", b"a\nb\nc\nd", "limit of 3"),
        ("a.txt", b"\xef\xbb\xbffine\n\xe9", ":2: .*save the file as UTF-8"),
        ("a.csv", b"text,label\n" + "added".encode("utf-16-le"), ":2: .*NUL"),
        ("a.xlsx", b"PK\x03\x04", "save a spreadsheet as 'CSV UTF-8'"),
        ("a.csv", b"PK\x03\x04\x14\x00\x9c", "a spreadsheet as 'CSV UTF-8'"),
        ("a.csv", b"a,1\ntext,label\nz,0\n", ":1: this looks like a row, but the header is on line 2"),
        ("a.csv", b"1,a\nid,text\n2,z\n", ":1: this looks like a row"),
        ("a.csv", b"a\nb\nc\nd\nexample\ne\n", ":1: this looks like a row"),
        ("a.csv", b"Examples\n\ntext\na\n", ":1: this line and line 3 both look like the header"),
        ("a.csv", b"text,label\n#NAME?,1\n", ":2: .*spreadsheet's error"),
        ("a.csv", b"text,label\na\n", ":2: .*no text under 'label'"),
        ("a.csv", b" \n", "has no rows"),
        ("a.csv", b"hello,1\n", ":1: no column is named 'text'"),
        ("a.csv", b"```csv\ntext\na\n```\n", ":1: .*code fence"),
        ("a.csv", b"text,Text\na,b\n", ":1: .*'text' is used twice"),
        ("a.csv", b'text,label\n"a\nb",1\nc, d,0\n', ":4: more cells"),
        ("a.csv", b"text,\na, b\n", ":2: more cells"),
        ("a.csv", b'text,label\n"a,1\nb,0\n', ":2: .*quotation marks"),
        ("a.csv", b"text,label\n,1\n", ":2: .*no text under 'text'"),
        ("a.csv", b"text,label\na,toxic\n", ":2: the label can't be 'toxic'"),
        ("a.csv", b"text,label\na,0.5\n", ":2: the label can't be '0.5'"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', ":1: .*'text' is used twice"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"},', ":2: not valid JSON"),
        ("a.jsonl", b'[{"text": "a"}]', ":1: not a JSON object"),
        ("a.jsonl", b'{"txt": "a"}', ":1: .*no 'text', only .'txt'"),
        pytest.param("a.jsonl", b"[" * 100_000, ":1: not valid JSON", id="deep"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        [(row.text("text"), row.label()) for row in read_rows(tmp_path / name, limit=3)]


def test_a_short_row_is_not_padded_to_the_width_of_its_header(tmp_path):
    (tmp_path / "a.csv").write_text(",".join(["text", *map(str, range(1000))]) + "\na\n")
    assert read_rows(tmp_path / "a.csv")[0].cells == {"text": "a"}


def test_an_oversize_file_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a" * 1_000_001)
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_text(tmp_path / "a.txt", 1_000_000)


@given(texts, st.sampled_from(",;\t"), st.sampled_from([["text"], ["text", "label"]]))
def test_any_texts_survive_csv(tmp_path_factory, texts, delimiter, header):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *([text, 1][: len(header)] for text in texts)])
    assert [row.text("text") for row in read_rows(path)] == texts


@given(texts, st.booleans())
def test_any_texts_survive_json_lines(tmp_path_factory, texts, escaped):
    path = tmp_path_factory.mktemp("jsonl") / "a.jsonl"
    path.write_bytes("\n".join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts).encode())
    assert [row.text("text") for row in read_rows(path)] == texts
