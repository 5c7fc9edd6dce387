import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail.audit.chain import seal
from guardrail.audit.verification import verify
from guardrail.errors import AuditError


def chain(key=b"secret"):
    lines, previous = [], ""
    for n in range(5):
        line, previous = seal({"time": str(n), "action": "block"}, "a" * 32, n, previous, key)
        lines.append(line)
    return lines


def save(path, lines):
    path.write_bytes(b"".join(line + b"\n" for line in lines))
    return path


A, B, C, D, E = chain()


@pytest.mark.parametrize(
    ("lines", "line", "kind"),
    [
        ([A, B.replace(b"block", b"pass"), C], 2, "edited"),
        ([A, B + b" "], 2, "edited"),
        ([A, B[:40], C], 2, "edited"),
        ([A, C, D], 2, "removed"),
        ([B, C], 1, "removed"),
        ([A, C, B, D], 2, "reordered"),
        ([B, A, C], 1, "reordered"),
        ([A, B, C, B], 4, "duplicated"),
        ([A, b'{"action":"pass"}', B], 2, "inserted"),
        ([A, B, chain(None)[2]], 3, "unverified"),
    ],
)
def test_the_first_damaged_line_is_named(tmp_path, lines, line, kind):
    verdict = verify(save(tmp_path / "log", lines), "secret")
    assert (verdict.ok, verdict.damage.line, verdict.damage.kind) == (False, line, kind)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(0, 3), st.integers(0, len(A) - 1), st.integers(1, 255))
def test_any_changed_byte_is_traced_to_its_line(tmp_path_factory, index, at, flip):
    lines = [bytearray(line) for line in chain()]
    lines[index][at] ^= flip
    assert verify(save(tmp_path_factory.getbasetemp() / "flipped", lines), "secret").damage.line == index + 1


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_keyed_log_needs_its_key(tmp_path, key):
    assert not verify(save(tmp_path / "log", [A]), key).ok


def test_an_empty_key_is_refused():
    with pytest.raises(AuditError, match="empty"):
        verify([], "")


def test_files_come_in_any_order_and_partial_forgives_only_the_oldest(tmp_path):
    old, middle, new = tmp_path / "2.gz", save(tmp_path / "1", [C]), save(tmp_path / "0", [D, E])
    old.write_bytes(gzip.compress(A + b"\n" + B + b"\n"))
    assert verify([new, old, middle], "secret").ok
    assert not verify([new, middle], "secret").ok
    assert verify([new, middle], "secret", partial=True).ok
    assert verify([new, old], "secret", partial=True).damage.file == new
