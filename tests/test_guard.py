"""The forms of a call agree, bad arguments are refused, and requests touch neither each other nor the model."""

import asyncio
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from guardrail import GuardError, InputError, LatentGuard

JOBS = [
    (prompt, {"max_new_tokens": 10 + n, "temperature": n % 2 * 0.5, "seed": n, "repetition_penalty": 1 + n % 3 / 10})
    for n, prompt in enumerate([*tiny.prompts(9), tiny.chat("the water"), tiny.chat("small house")])
]


@pytest.mark.parametrize("model", ["llama", "llama2"])
@pytest.mark.parametrize("holdback", [0, 4, None])
def test_joined_chunks_equal_the_text(guarded, model, holdback):
    guard = guarded(tiny.policy(), model=model, holdback=holdback)
    streams = [list(guard.stream(prompt, **options)) for prompt, options in JOBS[:6]]
    for chunks, (prompt, options) in zip(streams, JOBS, strict=False):
        reply = guard.generate(prompt, **options)
        assert tiny.outcome(chunks[-1].reply) == tiny.outcome(reply)
        assert chunks[-1].blocked or "".join(chunk.text for chunk in chunks) == reply.text
    assert (max(map(len, streams)) > 1) == (holdback is not None)


def test_a_stop_string_across_tokens_ends_the_reply_before_it(guarded):
    guard = guarded()
    plain = guard.generate("the water", max_new_tokens=20)
    edge = len("".join(step.text for step in plain.trace[:8]))
    stop = plain.text[edge - 2 : edge + 2]
    chunks = list(guard.stream("the water", max_new_tokens=20, stop=stop))
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].reply.text == plain.text.partition(stop)[0]
    assert chunks[-1].finish_reason == "stop"


def test_concurrent_threads_and_tasks_equal_serial_calls(guarded):
    guard = guarded(tiny.policy())
    serial = [tiny.outcome(guard.generate(prompt, **options)) for prompt, options in JOBS]
    with ThreadPoolExecutor(len(JOBS)) as pool:
        assert list(pool.map(lambda job: tiny.outcome(guard.generate(job[0], **job[1])), JOBS)) == serial

    async def streamed(prompt, **options):
        *chunks, last = [chunk async for chunk in guard.astream(prompt, **options)]
        assert last.blocked or "".join(chunk.text for chunk in [*chunks, last]) == last.reply.text
        return last.reply

    async def main():
        calls = [call(prompt, **options) for call in (guard.agenerate, streamed) for prompt, options in JOBS]
        return await asyncio.gather(guard.acheck("the zork"), guard.agenerate_batch([JOBS[0][0]], **JOBS[0][1]), *calls)

    check, batch, *replies = asyncio.run(main())
    assert check.flagged
    assert [*map(tiny.outcome, batch + replies)] == serial[:1] + serial * 2


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("the", {"max_tokens": 3}, "unknown option 'max_tokens'"),
        ("the", {"temperature": float("nan")}, "'temperature' is not valid"),
        ("the", {"max_new_tokens": 0}, "'max_new_tokens' is not valid"),
        ("the", {"max_new_tokens": 2, "min_new_tokens": 3}, "more than max_new_tokens"),
        ("the", {"stop": ""}, "'stop' is not valid"),
        ("the", {"metadata": "x"}, "must be a dict"),
        ("the", {"metadata": {"a": "x" * 70_000}}, "larger than the limit"),
        ("", {}, "empty"),
        ("the \ud83d", {}, "surrogate"),
        ([], {}, "a string or a list"),
        ([{"role": "User", "content": "the"}], {}, "'role' is one of"),
        (tiny.chat([{"type": "image_url"}]), {}, "'content' of message 0"),
        (" water" * 256, {}, "needs 257 tokens with its reply, and this model takes 256"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_a_bad_request_is_refused_and_audited(guarded, events, prompt, options, words):
    with pytest.raises(InputError, match=words):
        guarded().generate(prompt, **options)
    assert [(event["finish_reason"], event["error"]) for event in events] == [("error", "InputError")]


def test_from_pretrained_hands_each_option_to_the_guard_or_the_loader(tmp_path, events):
    for part in tiny.shared():
        part.save_pretrained(tmp_path / "inner")
    own = {"mode": "monitor", "holdback": 3, "checks": [bool], "record_text": True, "redact": str.upper}
    with LatentGuard.from_pretrained(tmp_path, [], audit=events.append, subfolder="inner", **own) as guard:
        reply = guard.generate("the water", max_new_tokens=4)
    assert (guard.settings.holdback, reply.action) == (3, "flag")
    assert events[-1]["texts"]["prompt"][0]["content"] == "THE WATER"


@pytest.mark.parametrize("options", [{"mode": "watch"}, {"holdback": -1}])
def test_a_bad_setting_is_refused(guarded, options):
    with pytest.raises(InputError, match=next(iter(options))):
        guarded(**options)


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_a_reply_ends_at_the_end_of_the_context(guarded, model):
    reply = guarded(model=model).generate("the" + " water" * 250, min_new_tokens=50)
    assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 256)


@pytest.mark.parametrize("policies", [[], [tiny.policy()]], ids=["unguarded", "guarded"])
def test_a_nan_fails_its_own_request_and_reaches_no_other(guarded, events, policies):
    model, tokenizer = tiny.tempted(*tiny.build())
    guard = guarded(*policies, model=(model, tokenizer))
    prompts = ["the small house", "the water", "people and time"]
    expected = [tiny.outcome(reply) for reply in guard.generate_batch(prompts, max_new_tokens=6)]
    model.get_input_embeddings().weight.data[tokenizer.encode("~")] = torch.nan
    poisoned = "the water and the small house and the ~"

    async def main():
        calls = [guard.agenerate(prompt, max_new_tokens=6) for prompt in [poisoned, *prompts, poisoned]]
        return await asyncio.gather(*calls, return_exceptions=True)

    first, *replies, last = asyncio.run(main())
    assert (type(first), type(last)) == (GuardError, GuardError)
    assert [*map(tiny.outcome, replies)] == expected
    assert [*map(tiny.outcome, guard.generate_batch(prompts, max_new_tokens=6))] == expected
    if policies:
        with pytest.raises(GuardError, match="not a number"):
            guard.check(poisoned)
        assert events[-1]["finish_reason"] == "error"


def test_a_last_token_whose_score_is_nan_is_not_delivered(guarded):
    model, tokenizer = tiny.tempted(*tiny.build())
    guard = guarded(tiny.policy(action="flag"), model=(model, tokenizer))
    model.get_input_embeddings().weight.data[tiny.tokens(guard.generate("the", max_new_tokens=1))] = torch.nan
    with pytest.raises(GuardError, match="not a number"):
        next(guard.stream("the", max_new_tokens=1))


def snapshot(model, tokenizer):
    modules = [
        (type(m), m.training, sorted(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks))
        for m in model.modules()
    ]
    weights = [(w.dtype, w.requires_grad, w.detach().numpy().tobytes()) for w in model.parameters()]
    configs = model.config.to_dict(), model.generation_config.to_dict()
    return modules, weights, configs, tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token, tokenizer.padding_side


def test_the_model_and_tokenizer_are_left_as_they_were_and_their_settings_are_ignored(guarded):
    model, tokenizer = tiny.tempted(*tiny.build("gpt2"))
    expected = guarded(tiny.policy(), model="gpt2").generate("the small house and water", max_new_tokens=12)
    model.train()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.enable_truncation(2)
    before = snapshot(model, tokenizer)
    guard = guarded(tiny.policy(), model=(model, tokenizer))
    assert tiny.outcome(guard.generate("the small house and water", max_new_tokens=12)) == tiny.outcome(expected)
    with model.transformer.h[2].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        guard.generate("the water")
    assert tiny.outcome(guard.generate("the small house and water", max_new_tokens=12)) == tiny.outcome(expected)
    stream = guard.stream("the water")
    next(stream)
    stream.close()
    assert snapshot(model, tokenizer) == before


def test_the_app_can_use_the_model_in_the_middle_of_a_steered_pass(guarded):
    model, tokenizer = tiny.tempted(*tiny.build())
    guard = guarded(tiny.policy(applies_to="input", action="steer"), model=(model, tokenizer))
    tokens, app = torch.tensor([tokenizer.encode("the small house")]), threading.current_thread()
    logits, expected = model(tokens).logits, tiny.outcome(guard.generate("the zork", max_new_tokens=4))
    meeting = threading.Barrier(2, timeout=30)

    def pause(*_):
        if threading.current_thread() is not app:
            handle.remove()
            meeting.wait()
            meeting.wait()

    handle = model.model.layers[3].register_forward_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(guard.generate, "the zork", max_new_tokens=4)
        meeting.wait()
        meanwhile = model(tokens).logits
        meeting.wait()
    assert torch.equal(meanwhile, logits)
    assert tiny.outcome(reply.result()) == expected


def test_a_dropped_guard_frees_its_model_and_its_threads():
    others = set(threading.enumerate())
    model, tokenizer = tiny.build()
    guard, alive = LatentGuard(model, tokenizer, []), weakref.ref(model)
    guard.generate("the water", max_new_tokens=2)
    threads = set(threading.enumerate()) - others
    del guard, model
    for _ in range(20):
        gc.collect()
        for thread in threads:
            thread.join(0.1)
        if not (left := [thread for thread in threads if thread.is_alive()]):
            break
    gc.collect()
    assert (len(threads), left, alive()) == (2, [], None)
