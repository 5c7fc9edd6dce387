from contextlib import closing

import pytest
from sample_events import line, request, write

from guardrail.audit.follow import Follower

A, B, C = (request(seed=seed) for seed in range(3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def poll(path):
    with closing(Follower(path, pytest.fail)) as follower:
        yield lambda: list(follower.poll())


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_it_waits_for_the_file_and_for_the_rest_of_a_line(path, poll):
    assert poll() == []
    append(path, line(A) + line(B)[:50])
    assert poll() == [A]
    append(path, line(B)[50:])
    assert poll() == [B]
    assert poll() == []


def test_a_rename_loses_nothing_even_from_a_late_writer(path, poll):
    write(path, [A])
    assert poll() == [A]
    old = path.rename(path.with_suffix(".1"))
    assert poll() == []
    append(old, line(B))
    write(path, [C])
    assert poll() == [B, C]
    append(old, line(A))
    assert poll() == [A]


def test_a_truncated_file_is_read_again_even_if_it_has_grown_back(path, poll):
    write(path, [A])
    assert poll() == [A]
    write(path, [B, C])
    assert poll() == [B, C]
