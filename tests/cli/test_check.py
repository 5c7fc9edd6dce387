from pathlib import Path

import pytest

GOOD, BAD = "the water and the house", "the water zork and the house"


@pytest.fixture
def check(cli, model, policy_file):
    return lambda *arguments, **more: cli("check", "-m", model, "-p", policy_file(), *arguments, **more)


def test_exits_with_1_if_any_text_is_flagged(check):
    assert check(GOOD).stdout.startswith(f"passed   {GOOD}  [words 0.")
    result = check(GOOD, BAD, code=1)
    assert result.stdout.splitlines()[1].startswith("flagged  the water «zork")
    assert result.stderr == "1 of 2 flagged.\n"


def test_reads_stdin_as_one_text_and_a_file_by_rows(check):
    piped = f"\ufeff{BAD}\r\n{GOOD} e\u0301\r\n\r\n".encode()
    assert [r["text"] for r in check("--json", stdin=piped, code=1).records] == [f"{BAD}\n{GOOD} é"]
    Path("texts.csv").write_text("id,text\n" + f"1,{GOOD}\n2,{BAD}\n" * 40)
    assert [r["flagged"] for r in check("--json", "--file", "texts.csv", code=1).records] == [False, True] * 40


@pytest.mark.parametrize(("role", "target"), [("assistant", "output"), ("user", "input"), ("context", "context")])
def test_the_role_sets_the_target(check, role, target):
    assert check(BAD, "--role", role, "--json", code=1).records[0]["firings"][0]["target"] == target


def test_a_terminal_gets_colour(check, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;31m«zork" in check(BAD, code=1).stdout


def test_text_stays_text(cli, model, policy_file):
    shown = cli("check", "[/bold] :smile: \x1b[2J", "-m", model, "-p", policy_file(threshold=1)).stdout
    assert "[/bold] :smile: \\x1b[2J" in shown


def test_mistakes(mistake):
    assert "can't read" in mistake("check", "--file", "none.txt")
    assert "not both" in mistake("check", "Hi", "--file", "none.txt")
    assert "nothing to check" in mistake("check", "Hi", "--no-policy")


def test_a_file_given_as_a_text_is_not_passed_by_its_name(mistake):
    Path("texts.txt").write_text(BAD)
    assert "give it as --file" in mistake("check", "texts.txt")
