"""Decoding over a static cache. Without a GPU, these tests run all but the capture itself."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import tiny
import torch

from guardrail import ModelError
from guardrail.engines.local import engine, graphs

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("policies", [[], [tiny.policy()], [tiny.thesis_policy(), tiny.policy()]])
def test_static_steps_equal_plain_ones_as_rows_join_rewind_and_leave(guarded, monkeypatch, caplog, device, policies):
    model, tokenizer = copy.deepcopy(tiny.shared("llama"))
    plain = guarded(*policies, model=(copy.deepcopy(model).to(device), tokenizer))
    monkeypatch.setattr(engine, "can_capture", lambda _: True)
    monkeypatch.setattr(graphs, "_NARROWEST", 64)
    recorded, record = [], graphs.StaticCache._record
    monkeypatch.setattr(graphs.StaticCache, "_record", lambda *given: recorded.append(given[1]) or record(*given))
    static = guarded(*policies, model=(model.to(device), tokenizer), fast=True, cuda_graphs=True)
    for prompts in (tiny.prompts(1), [*tiny.prompts(4), tiny.chat(*tiny.prompts(13))], tiny.prompts(3, seed=2)):
        replies = [guard.generate_batch(prompts, max_new_tokens=30) for guard in (plain, static)]
        for one, other in zip(*replies, strict=True):
            assert tiny.outcome(one) == tiny.outcome(other)
            assert one.scores == pytest.approx(other.scores, abs=1e-3)
    assert len(set(recorded)) > 1
    assert "without a CUDA graph" not in caplog.text


def test_graphs_are_off_unless_asked_for_and_refused_where_they_cannot_run(guarded, monkeypatch):
    with pytest.raises(ModelError, match="on one GPU"):
        guarded(cuda_graphs=True)
    monkeypatch.setattr(engine, "can_capture", lambda _: True)
    monkeypatch.setattr(graphs.StaticCache, "step", pytest.fail)
    assert guarded().generate("the water", max_new_tokens=3).usage.completion_tokens == 3


def test_captures_take_turns_and_a_failed_one_leaves_its_thread_on_its_own_stream(monkeypatch, caplog):
    """torch's part is played by stand-ins that act as its source does."""
    thread, capturing, overlaps = threading.local(), [], []

    @contextmanager
    def on_stream(stream):
        before, thread.stream = thread.stream, stream
        try:
            yield
        finally:
            thread.stream = before

    @contextmanager
    def failing_capture(*_, stream, **__):
        thread.stream = stream
        capturing.append(stream)
        yield
        time.sleep(0.02)
        overlaps.append(len(capturing))
        capturing.pop()
        raise RuntimeError("the capture was invalidated")

    stand_ins = {"CUDAGraph": Mock, "Stream": lambda _: "side", "device": nullcontext, "stream": on_stream}
    for name, value in (stand_ins | {"graph": failing_capture, "current_stream": lambda _: thread.stream}).items():
        monkeypatch.setattr(torch.cuda, name, value)

    def capture(step):
        thread.stream = "own"
        return graphs._captured(step, "cuda") is step, thread.stream

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(capture, [tuple] * 4)) == [(True, "own")] * 4
    assert overlaps == [1] * 4
    assert "without a CUDA graph: the capture was invalidated" in caplog.text
