import pytest

from guardrail import Chunk, LatentGuard


@pytest.fixture
def chat(cli, model):
    return lambda stdin, *flags, code=0: cli("chat", "-m", model, "--max-new-tokens", 4, *flags, stdin=stdin, code=code)


def lengths(result):
    return [reply["usage"]["prompt_tokens"] for reply in result.records]


def test_history_grows_until_it_is_cleared(chat):
    first, second, third = lengths(chat("Hi\n\nHi\n/clear\nHi\n", "--no-policy", "--json"))
    assert first == third < second


def test_the_system_prompt_outlives_a_clear(chat):
    first, second = lengths(chat("Hi\n/clear\nHi\n", "--no-policy", "--json", "--system", "Be brief"))
    assert first == second > lengths(chat("Hi\n", "--no-policy", "--json"))[0]


def test_a_blocked_turn_is_not_kept(chat, policy_file):
    flags = ("-p", policy_file(applies_to="input", action="block"), "--json")
    result = chat("the zork and the grue\nthe water\n", *flags)
    assert result.records[0]["text"] == "Stopped by words."
    assert lengths(result)[1:] == lengths(chat("the water\n", *flags))


def test_a_history_that_is_too_long_can_be_cleared(chat):
    long = "water " * 140
    result = chat(f"{long}\n{long}\n/clear\n{long}\n", "--no-policy", "--json", code=2)
    assert len(result.records) == 2
    assert "/clear" in result.stderr


def test_ctrl_c_stops_only_the_reply(chat, monkeypatch):
    stream, seen = LatentGuard.stream, []

    def interrupted_once(guard, messages, **options):
        seen.append(messages)
        if len(seen) == 1:
            yield Chunk("Half")
            raise KeyboardInterrupt
        yield from stream(guard, messages, **options)

    monkeypatch.setattr(LatentGuard, "stream", interrupted_once)
    assert chat("One\nTwo\n", "--no-policy").stdout.startswith("Half\n")
    assert seen[1] == [{"role": "user", "content": "Two"}]


def test_mistakes(mistake, model, base_model):
    assert "no chat template" in mistake("chat", "-m", base_model, stdin="Hi\n")
    assert "not UTF-8" in mistake("chat", "-m", model, "--no-policy", stdin=b"\xff\n")
