"""The KV cache's budget holds whatever the traffic, and changes no reply."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tiny
import torch

from guardrail import InputError, LatentGuard, ModelError
from guardrail.engines.local import budget, engine
from guardrail.engines.local.cache import OnePassCache, RowCache

TOKEN_BYTES = 2 * 4 * 32 * 4  # keys and values, layers, width, fp32


def model():
    return tiny.tempted(*tiny.build(max_position_embeddings=2048))


@pytest.fixture
def peak(monkeypatch):
    """Measures the tensors that caches really hold, after each forward pass and each copy of a prompt."""
    tensors, seen = weakref.WeakValueDictionary(), SimpleNamespace(bytes=0)
    allocate, read, put = RowCache._allocate, RowCache.read, RowCache.put

    def track(made):
        tensors.update({id(tensor): tensor for tensor in made})
        return made

    def measure(result):
        live = [reference() for reference in tensors.valuerefs()]
        seen.bytes = max(seen.bytes, sum(tensor.nbytes for tensor in live if tensor is not None))
        return result

    monkeypatch.setattr(RowCache, "_allocate", lambda *arguments: track(allocate(*arguments)))
    monkeypatch.setattr(OnePassCache, "_allocate", allocate)
    monkeypatch.setattr(RowCache, "read", lambda *a: measure({n: track(own) for n, own in read(*a).items()}))
    monkeypatch.setattr(RowCache, "put", lambda *arguments: measure(put(*arguments)))
    return seen


@pytest.mark.parametrize("graphs", [False, True])
def test_requests_kept_prompts_streams_and_variants_stay_within_one_budget(guarded, peak, monkeypatch, graphs):
    monkeypatch.setattr(engine, "can_capture", lambda _: True)
    rng, size = random.Random(0), 1024 * TOKEN_BYTES
    prompts = [" ".join(rng.choices(tiny.GOOD_WORDS, k=words)) for words in [3] * 16 + [500, 90, 200, 4, 300, 90] * 2]
    jobs = [(rng.randrange(2), kind, prompt) for prompt in prompts for kind in ("generate", "screen")]

    def run(guards, which, kind, prompt):
        if kind == "generate":
            return tiny.outcome(guards[which].generate(prompt, max_new_tokens=8))
        *_, last = guards[which].screen(f"{word} " for word in prompt.split())
        return last.reply.text, pytest.approx(last.reply.scores, abs=1e-3)

    roomy = guarded(tiny.policy(), model=model())
    with ThreadPoolExecutor(16) as pool:
        expected = list(pool.map(lambda job: run([roomy, roomy], *job), jobs))
        assert peak.bytes > 2 * size
        roomy._engine.budget.claim(roomy, roomy._engine.budget.size)  # evicts all that it has kept
        peak.bytes = 0
        tight = guarded(tiny.policy(), model=model(), kv_cache_size=size, cuda_graphs=graphs)
        guards = [tight, tight.variant([tiny.policy()], cuda_graphs=graphs)]
        found = list(pool.map(lambda job: run(guards, *job), jobs))
    assert [(own[0], getattr(own[1], "expected", own[1]), *own[2:]) for own in found] == expected
    assert size / 2 < peak.bytes <= size * 1.25  # while a cache is resized, one of its four layers is held twice


def test_a_request_larger_than_the_budget_is_refused_or_ends_at_it(guarded):
    guard = guarded(model=model(), kv_cache_size=f"{128 * TOKEN_BYTES // 1024} KiB")
    with pytest.raises(InputError, match="the KV cache holds 128; shorten it, or raise 'kv_cache_size'"):
        guard.generate("the" + " water" * 130)
    reply = guard.generate("the water", max_new_tokens=500, min_new_tokens=500)
    assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 128)


@pytest.mark.parametrize("size", [0, -5, True, "lots", 2.5j])
def test_a_size_that_is_none_is_named(size):
    with pytest.raises(InputError, match="give bytes, or a size such as '8GiB'"):
        LatentGuard(*tiny.shared(), [], kv_cache_size=size)


def test_a_size_that_holds_no_request_is_refused():
    with pytest.raises(ModelError, match=f"is 8 bytes, and this model needs at least {64 * TOKEN_BYTES:,}"):
        LatentGuard(*tiny.shared(), [], kv_cache_size=8)


@pytest.mark.parametrize(("limit", "free"), [("max", 40), (str(20 * 2**30), 18)])
def test_the_default_is_half_of_what_the_machine_or_its_container_has_free(guarded, monkeypatch, tmp_path, limit, free):
    (tmp_path / "memory.max").write_text(limit + "\n")
    monkeypatch.setattr(budget, "_CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * 2**30, available=40 * 2**30))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=2 * 2**30))
    pair = tiny.build()
    first, second = guarded(model=pair), guarded(model=pair)
    assert first._engine.budget is second._engine.budget
    assert first._engine.budget.size == free * 2**30 // 2


class Owner:
    pass


def test_an_owner_that_was_refused_goes_first_and_one_that_is_dropped_gives_its_share_back():
    shared, busy, starved = budget.CacheBudget(10), Owner(), Owner()
    assert shared.claim(busy, 12, 8) == 8
    assert shared.claim(starved, 5) is None
    assert shared.claim(busy, 8) is None
    del busy
    gc.collect()
    assert shared.claim(starved, 5) == 5


def test_what_was_used_longest_ago_is_evicted_first():
    shared = budget.CacheBudget(10)
    first, second = (shared.keep(4, lambda: torch.ones(1)) for _ in range(2))
    shared.use(first)
    shared.claim(owner := Owner(), 3)
    assert (first.value is None, second.value is None) == (False, True)
    assert shared.keep(8, pytest.fail).value is None
    del owner
