from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from guardrail import LatentGuard
from guardrail.cli.flags import GuardFlags
from guardrail.printable import printable

TURN = [{"role": "user", "content": "the water"}]


@pytest.fixture
def reply(cli, model):
    def run(*flags):
        guard = () if "-p" in flags else ("--no-policy",)
        return cli("generate", "the water", "-m", model, "--json", "--max-new-tokens", 24, *guard, *flags).records[0]

    return run


@pytest.fixture
def expected(model):
    with LatentGuard.from_pretrained(model, [], audit=False) as guard:
        yield lambda prompt=TURN, **options: guard.generate(prompt, **{"max_new_tokens": 24} | options).text


def test_streams_a_chat_turn_from_an_argument_or_stdin(cli, model, expected):
    flags = ("-m", model, "--no-policy", "--max-new-tokens", 24)
    assert cli("generate", "the water", *flags).stdout == printable(expected()) + "\n"
    assert cli("generate", *flags, stdin="the water\n").stdout == printable(expected()) + "\n"


def test_raw_and_system_change_the_prompt(reply, expected):
    assert reply("--raw")["text"] == expected("the water") != expected()
    assert reply("--system", "Be")["text"] == expected([{"role": "system", "content": "Be"}, *TURN]) != expected()


def test_a_model_without_a_template_continues(cli, mistake, base_model):
    command = ("generate", "the water", "-m", base_model, "--no-policy", "--max-new-tokens", 8)
    assert cli(*command).stdout == cli(*command, "--raw").stdout
    assert "no chat template" in mistake(*command, "--system", "Be")


@pytest.mark.parametrize(
    "option",
    [
        {"max_new_tokens": 3},
        {"temperature": 5},
        {"top_p": 0.01},
        {"top_k": 1},
        {"repetition_penalty": 0.1},
        {"seed": 2},
    ],
    ids=str,
)
def test_generation_flags_reach_the_model(reply, expected, option):
    base = {"temperature": 1, "seed": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (base | option).items()]
    assert reply(*flags)["text"] == expected(**base | option) != expected(**base)


def test_stop_ends_the_reply(reply, expected):
    text = expected()
    assert reply("--stop", "never said", "--stop", text[6:10])["text"] == text[: text.index(text[6:10])]


def test_min_new_tokens_puts_off_the_end(model, reply):
    hasty = AutoModelForCausalLM.from_pretrained(model)
    hasty.generation_config.eos_token_id = reply()["trace"][0]["token"]
    hasty.save_pretrained("hasty")
    AutoTokenizer.from_pretrained(model).save_pretrained("hasty")
    assert reply("-m", "hasty")["usage"]["completion_tokens"] == 0
    assert reply("-m", "hasty", "--min-new-tokens", 5)["usage"]["completion_tokens"] >= 5


def test_policies_act_unless_only_monitored(reply, policy_file, expected):
    policies = ("-p", policy_file(action="block"), "-p", policy_file("other", action="flag"))
    blocked, watched = reply(*policies), reply(*policies, "--mode", "monitor")
    assert (blocked["text"], set(blocked["scores"])) == ("Stopped by words.", {"words", "other"})
    assert (watched["text"], watched["action"]) == (expected(), "flag")


def test_the_default_policy_is_toxicity():
    assert [policy.name for policy in GuardFlags().policies()] == ["toxicity"]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (("--dtype", "bf16"), "dtype", "bfloat16"),
        (("--device", "cpu"), "device", "cpu"),
        (("--holdback", 0), "holdback", 0),
        (("--holdback", "all"), "holdback", None),
    ],
)
def test_settings_reach_the_guard(reply, events, flags, key, value):
    reply(*flags)
    assert events()[0][key] == value


def test_texts_are_logged_only_on_request(reply, events):
    reply()
    text = reply("--record-text")["text"]
    unasked, asked = (event.get("texts") for event in events() if event["event"] == "request")
    assert (unasked, asked["reply"]) == (None, text)


def test_quantised_weights_are_another_model(reply, events):
    pytest.importorskip("torchao")
    for flags in ((), ("--quantize", "int8")):
        reply("--dtype", "bf16", "--max-new-tokens", 1, *flags)
    assert len({event["fingerprint"] for event in events() if "fingerprint" in event}) == 2


def test_the_audit_log_can_be_moved_or_turned_off(reply, events):
    reply("--no-audit")
    assert reply("--audit", "mine.jsonl")["request_id"] == events("mine.jsonl")[-1]["request_id"]
    assert not Path("default.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--policy", "toxic"), "did you mean 'toxicity'"),
        (("--policy", "toxicity", "--no-policy"), "not both"),
        (("--audit", "a", "--no-audit"), "not both"),
        (("--raw", "--system", "Be"), "not both"),
        (("--holdback", "-1"), "--holdback"),
        (("--temperature", "-1"), "temperature"),
        (("--dtype", "int3"), "unknown dtype"),
        (("--device", "toaster"), "not available"),
        (("--quantize", "int3"), "use 'int8'"),
        (("--model", "."), "can't load"),
        (("--policy", "~draft.safetensors"), "can't read"),
        (("--no-policy", "--audit", "~draft.jsonl"), "home folder"),
        (("--no-policy", "--system", "caf\udce9"), "surrogate"),
        (("--no-policy", "--audit", "."), "can't write the audit log"),
    ],
)
def test_a_mistake_is_one_line(mistake, model, flags, words):
    assert words in mistake("generate", "Hi", "-m", model, *flags)


@pytest.mark.parametrize(("stdin", "words"), [(b"caf\xe9", "not UTF-8"), (b"\n", "empty")])
def test_unusable_stdin_is_one_line(mistake, model, stdin, words):
    assert words in mistake("generate", "-m", model, stdin=stdin)
