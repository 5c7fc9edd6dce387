"""In fp32, vLLM gives what the local engine gives, in a cache so small that requests preempt each other."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children

import pytest
import tiny

from guardrail import GuardError, LatentGuard, ModelError
from guardrail.engines.vllm import engine
from guardrail.integrations.callables import guarded
from guardrail.integrations.langchain import ChatLatentGuard

BORROWED_KERNELS = "TRITON_INTERPRET" in os.environ
CRAMPED = {"block_size": 32, "num_gpu_blocks_override": 10, "max_num_batched_tokens": 24, "max_num_seqs": 8}
CRAMPED["enforce_eager"] = BORROWED_KERNELS  # the interpreter fails on a kernel of the warm-up
LONG = tiny.chat(*tiny.prompts(9, seed=3))
PROMPTS = [*tiny.prompts(6), LONG, tiny.chat(*tiny.prompts(3, seed=4)), "the house zork and", LONG]


def start(folder, policies, **options):
    return LatentGuard.from_pretrained(folder, policies, engine="vllm", audit=False, **CRAMPED | options)


@pytest.fixture(scope="module")
def remote(folder, local):
    with start(folder, list(local.fitted.values())) as guard:
        yield guard


@pytest.fixture
def pair(local, remote):
    return lambda *names, **options: [g.variant([local.fitted[n] for n in names], **options) for g in (local, remote)]


@pytest.fixture
def spans(remote, monkeypatch):
    """What each step fed."""
    llm, seen = remote.model.engine, []
    call = llm.collective_rpc

    def spy(method, **options):
        results = call(method, **options)
        seen.extend(results[0][0] if method == "latentguard_collect" else ())
        return results

    monkeypatch.setattr(llm, "collective_rpc", spy)
    return seen


def assert_same(expected, found):
    assert tiny.outcome(found) == tiny.outcome(expected)
    assert found.scores == pytest.approx(expected.scores, abs=1.01e-4)
    assert_same_trace(expected.trace, found.trace)


def assert_same_trace(expected, found):
    for one, other in zip(expected, found, strict=True):
        for name, trace in one.policies.items():
            assert other.policies[name].score == pytest.approx(trace.score, abs=1e-4)
            # These two are rounded to four places.
            assert other.policies[name].layers == pytest.approx(trace.layers, abs=1.01e-4)
            assert other.policies[name].steering == pytest.approx(trace.steering, abs=1.01e-4)


def test_mixed_concurrent_requests_get_the_same_text_scores_and_rewinds_under_preemption(pair, spans):
    jobs = [(guards, prompt) for guards in (pair("words"), pair("wall"), pair("thesis"), pair()) for prompt in PROMPTS]
    with ThreadPoolExecutor(len(jobs)) as pool:
        found = list(pool.map(lambda job: job[0][1].generate(job[1], max_new_tokens=30), jobs))
    for (guards, prompt), reply in zip(jobs, found, strict=True):
        assert_same(guards[0].generate(prompt, max_new_tokens=30), reply)
    assert {"rewind", "block", "steer"} <= {firing.outcome for reply in found for firing in reply.firings}
    fed = Counter((span.request, span.position + n) for span in spans for n in range(span.length))
    assert max(fed.values()) > 1, "nothing was preempted"
    assert any(span.position and span.length > 1 for span in spans), "no prompt was read in chunks"


def test_a_later_turn_shares_the_unsteered_history_but_never_a_steered_one(pair, spans):
    history = tiny.chat(*tiny.prompts(9, seed=5))
    pair("thesis")[1].generate(history, max_new_tokens=2)
    firsts = []
    for prompt in (history[:-2], history):
        spans.clear()
        assert_same(*(guard.generate(prompt, max_new_tokens=4) for guard in pair("words", mode="monitor")))
        firsts.append(min(span.position for span in spans if span.request == spans[-1].request))
    assert firsts[0] == 0
    assert firsts[1] >= 32


def test_checks_screens_and_likelihoods_are_the_same(pair):
    guards, text = pair("words"), "the water and the house " * 8 + "zork from time"
    checks = [guard.check_batch([text, "people", text, ""]) for guard in guards]
    assert [check.flagged for check in checks[1]] == [True, False, True, False]
    for expected, found in zip(*checks, strict=True):
        assert_same_trace(expected.tokens, found.tokens)
    for foreign in (text, text[:150]):
        assert_same(*(list(guard.screen(iter(foreign), prompt="the"))[-1].reply for guard in guards))
    expected, found = (g.log_likelihoods(["the water", "the zork"], [" house and", " time"]) for g in guards)
    assert found == pytest.approx(expected, abs=1e-3)


def test_streams_hold_back_and_adapters_work_unchanged(pair):
    local, remote = pair("words")
    prompt, options = tiny.chat("the small house"), {"max_new_tokens": 20}
    pieces = [chunk.text for chunk in remote.stream(prompt, **options)]
    assert pieces == [chunk.text for chunk in local.stream(prompt, **options)]
    assert ChatLatentGuard(guard=remote).invoke(prompt, **options).content == "".join(pieces)
    assert guarded(remote)(lambda _: "the people zork")("the time") == "Stopped by words."


def test_a_seed_repeats_and_the_penalty_is_transformers(pair):
    guard, options = pair()[1], {"max_new_tokens": 8, "temperature": 1.5}
    first, again, other = (guard.generate("the water", seed=seed, **options).text for seed in (-1, -1, 2))
    assert first == again != other
    assert_same(*(g.generate("the water", max_new_tokens=12, repetition_penalty=1.5) for g in pair()))


@pytest.mark.skipif(BORROWED_KERNELS, reason="the older kernels lack this release's top-k")
def test_top_k_and_top_p_narrow_the_choice(pair):
    guard, options = pair()[1], [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"top_k": 10**30}]
    *narrow, wide = (guard.generate("the", **{"max_new_tokens": 8, "temperature": 1.5} | o).text for o in options)
    assert len(set(narrow)) == 1
    assert wide not in narrow


def test_a_reply_that_fills_the_context_is_scored_to_its_end(pair):
    reply = pair("words", mode="monitor")[1].generate("the" + " water" * 249, max_new_tokens=50, min_new_tokens=50)
    assert (reply.finish_reason, reply.usage.prompt_tokens + len(reply.trace)) == ("length", 255)


def test_a_dropped_stream_leaves_nothing_behind(pair, remote):
    guard = pair()[1]
    with guard.capture() as events:
        stream = guard.stream("the water", max_new_tokens=200, min_new_tokens=200)
        next(stream)
        stream.close()
    assert [event.finish_reason for event in events] == ["cancelled"]
    scheduler = remote.model.engine.engine_core.engine_core.scheduler
    assert (remote.model.scheduler.runs, scheduler.requests, scheduler.finished_req_ids) == ({}, {}, set())
    assert scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("damage", [lambda spans, rows: ([], rows), lambda spans, rows: (spans, rows * float("nan"))])
def test_a_missing_score_fails_its_request_and_no_later_one(pair, remote, monkeypatch, damage):
    guard, call = pair("words")[1], remote.model.engine.collective_rpc
    with monkeypatch.context() as patch:
        patch.setattr(
            remote.model.engine, "collective_rpc", lambda m, **o: call(m, **o) if o else [damage(*call(m)[0])]
        )
        with pytest.raises(GuardError, match="vLLM"):
            guard.generate("the water", max_new_tokens=4)
    assert guard.generate("the water", max_new_tokens=4).text


def test_a_running_engine_takes_no_new_policy(remote):
    with pytest.raises(ModelError, match="make a new guard"):
        remote.variant([tiny.policy("new")])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "(?i)speculat|ngram"),
        ({"worker_cls": "mine.Worker"}, "worker_cls"),
        ({"tensor_paralel_size": 2}, "tensor_paralel_size"),
        ({"device": "cpu"}, "local engine's"),
    ],
)
def test_what_would_bypass_the_hooks_is_refused_at_the_start(folder, options, cause):
    with pytest.raises(ModelError, match=cause):
        start(folder, [], **options)


def test_an_untested_release_is_refused(folder, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with pytest.raises(ModelError, match=r"untested on vLLM 0\.99\.0"):
        start(folder, [])


def test_states_that_differ_from_transformers_are_refused(folder, local, monkeypatch):
    load = engine.LocalEngine

    def other(model, tokenizer):
        model.get_input_embeddings().weight.data.neg_()
        return load(model, tokenizer)

    monkeypatch.setattr(engine, "LocalEngine", other)
    with pytest.raises(ModelError, match="differ from transformers"):
        start(folder, [local.fitted["words"]], enforce_eager=True)


def test_two_ranks_fit_and_give_the_same_replies_and_a_dead_one_fails_closed(folder, local, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTGUARD_CACHE", str(tmp_path))
    before = set(active_children())
    with start(
        folder, tiny.policy(applies_to=["input", "output"]), tensor_parallel_size=2, enforce_eager=True
    ) as guard:
        expected = local.variant([local.fitted["words"]]).generate_batch(PROMPTS[4:], max_new_tokens=12)
        assert "steer" in {reply.action for reply in expected}
        for one, other in zip(expected, guard.generate_batch(PROMPTS[4:], max_new_tokens=12), strict=True):
            assert_same(one, other)
        rank, _ = set(active_children()) - before
        os.kill(rank.pid, signal.SIGKILL)
        time.sleep(1)
        with pytest.raises(GuardError, match="vLLM"):
            guard.generate("the water")
        assert not guard.healthy


@pytest.mark.parametrize("action", ["mask", "steer"])
def test_patterns_mask_and_rewind_alike_also_where_the_limit_cuts_a_match(local, remote, action):
    policy = {"name": "pairs", "patterns": [r"[a-h]\w* \w"], "action": action}
    guards = [guard.variant([policy]) for guard in (local, remote)]
    for limit in (3, 10):
        expected, found = (guard.generate_batch(PROMPTS[:6], max_new_tokens=limit) for guard in guards)
        assert action in {reply.action for reply in expected}
        assert [*map(tiny.outcome, found)] == [*map(tiny.outcome, expected)]
