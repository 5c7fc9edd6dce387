import codecs
from datetime import timedelta

import pytest
from sample_events import BEGIN, events, line, request, start, write

from guardrail.audit.reader import Filter, read_events
from guardrail.errors import AuditError


def test_events_come_back_equal_from_plain_and_gzipped_files(tmp_path):
    written = list(events(40, rate=0.5))
    paths = [write(tmp_path / "a.gz", written[:20]), write(tmp_path / "b", written[20:])]
    assert list(read_events(paths)) == written


def test_a_log_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "a").write_bytes(codecs.BOM_UTF8 + line(request()).replace(b"\n", b"\r\n\r\n"))
    assert list(read_events(tmp_path / "a", on_skip=pytest.fail)) == [request()]


@pytest.mark.parametrize(
    "bad",
    [
        line(request())[:90],
        b"\xff\x00",
        b"[]",
        b"[" * 9999,
        b'{"event":"request","model":["secret"]}',
        line(request(time=BEGIN.replace(tzinfo=None))).strip(),
    ],
    ids=["torn", "binary", "list", "deep", "fields", "zoneless"],
)
def test_an_unreadable_line_is_reported_and_harms_no_other(tmp_path, bad):
    path = tmp_path / "a"
    path.write_bytes(line(start()) + bad + b"\n" + line(request()))
    with pytest.warns(UserWarning, match="a:2: skipped") as caught:
        assert list(read_events(path)) == [start(), request()]
    assert "secret" not in str(caught[0].message)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b'{"version":3,"event":"new"}', "a:1: format version 3"), (b"\x1f\x8b\x08", "a:1: the gzip data is damaged")],
)
def test_a_file_that_cannot_be_read_is_an_error(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(AuditError, match=message):
        list(read_events(tmp_path / "a"))


@pytest.mark.parametrize(
    "data",
    [
        (line(start()) + line(request())).decode().encode("utf-16"),
        (line(start()) + line(request())).replace(b"\n", b"\r"),
        b"time,request_id\n2026-03-01,abc\n",
    ],
    ids=["utf-16", "cr", "csv"],
)
def test_a_file_in_another_format_is_not_taken_for_an_empty_log(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(AuditError, match="a: no line is an audit event"):
        list(read_events(tmp_path / "a", on_skip=repr))


def test_a_log_that_crashed_in_its_first_line_is_empty(tmp_path):
    (tmp_path / "a").write_bytes(line(start())[:90])
    assert list(read_events(tmp_path / "a", on_skip=repr)) == []


@pytest.mark.parametrize(
    ("parts", "matches"),
    [
        ({"since": BEGIN, "until": BEGIN + timedelta(seconds=1)}, True),
        ({"until": BEGIN}, False),
        ({"since": BEGIN.replace(tzinfo=None) + timedelta(days=1)}, False),
        ({"policy": "toxicity", "action": ["flag", "block"]}, True),
        ({"policy": "toxicity_2"}, False),
        ({"policy": ["financial_advice"]}, False),
        ({"action": ["pass"]}, False),
        ({"metadata": {"user": "7", "paid": "true"}}, True),
        ({"metadata": {"user": 8}}, False),
        ({"metadata": {"absent": None}}, False),
    ],
)
def test_every_part_of_a_filter_must_hold(parts, matches):
    assert Filter(**parts).matches(request("block", metadata={"user": 7, "paid": True})) is matches
