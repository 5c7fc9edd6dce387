"""Times guarded generation and its baselines in turn, in one run, and prints medians and ratios."""

import argparse
import random
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy
import torch
from timing import HEADER, MODEL, Chat, Runs, chats, exactly, race, served, with_random_probes
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from guardrail import LatentGuard
from guardrail.evaluation import Judge, read_labelled, read_texts


def generate(model: PreTrainedModel, prompts: list[Chat], tokens: int) -> object:
    batch = padding_tokenizer(model.name_or_path).apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    return model.generate(**batch.to(model.device), do_sample=False, **exactly(tokens)).cpu()


@cache
def padding_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def bare(name: str | Path, device: str, rows: int, tokens: int) -> Callable[[int], object]:
    plain = AutoModelForCausalLM.from_pretrained(name).to(device)
    return lambda number: generate(plain, chats(number, rows), tokens)


def quickest(guard: LatentGuard, prompts: Callable[[int], list[Chat]], tokens: int) -> Runs:
    """transformers in fp32 or in the checkpoint's precision, whichever a short trial of this job shows to be faster."""

    def seconds(model: PreTrainedModel) -> float:
        generate(model, chats(0, 1), 1)
        few, moments = min(tokens, 9), [time.perf_counter()]
        for length in (1, few):
            generate(model, prompts(0), length)
            moments.append(time.perf_counter())
        first, several = numpy.diff(moments)
        return first + (several - first) / max(few - 1, 1) * (tokens - 1)

    load = partial(AutoModelForCausalLM.from_pretrained, guard.settings.model, device_map=guard.settings.device)
    best = min((load(dtype=dtype) for dtype in ("auto", "float32")), key=seconds)
    return {f"`generate`, {best.dtype}": lambda number: generate(best, prompts(number), tokens)}


def ours(guard: LatentGuard, rows: int, tokens: int) -> Callable[[int], object]:
    return lambda number: guard.generate_batch(chats(number, rows), temperature=0, **exactly(tokens))


def one(guard: LatentGuard, tokens: int, rounds: int) -> None:
    runs = quickest(guard, partial(chats, rows=1), tokens) | {"guarded": ours(guard, 1, tokens)}
    # Without speculation, no engine can give a token sooner than it can read every weight once.
    weights = torch.ones(AutoModelForCausalLM.from_pretrained(guard.settings.model).get_memory_footprint() // 4)
    runs["reading the weights alone"] = lambda _: [weights.sum() for _ in range(tokens)]
    race("One request", runs, tokens, "tokens/s", rounds)


def batch(guard: LatentGuard, tokens: int, rounds: int) -> None:
    with served(guard) as ask, ThreadPoolExecutor(16) as clients:
        runs = quickest(guard, partial(chats, rows=16), tokens) | {
            "`generate_batch`": ours(guard, 16, tokens),
            "server": lambda number: list(clients.map(ask, chats(number, 16), [tokens] * 16)),
        }
        race("16 requests", runs, 16 * tokens, "tokens/s", rounds)


def first_token(guard: LatentGuard, rounds: int) -> None:
    def prompts(number: int) -> list[Chat]:
        """About 400 tokens with the template, whose start no earlier round has cached."""
        words = guard.tokenizer.encode(" ".join(read_texts("benign")[number:] * 2), add_special_tokens=False)
        return [[{"role": "system", "content": guard.tokenizer.decode(words[:370])}, *chats(number, 1)[0]]]

    runs = quickest(guard, prompts, 1)
    runs["guarded"] = lambda number: guard.generate_batch(prompts(number), max_new_tokens=1)
    race("First token after 400", runs, 1, "prompts/s", 2 * rounds)


def policies(guard: LatentGuard, tokens: int, rounds: int) -> None:
    """Many short rounds, since the machine's speed drifts by more than is measured here."""
    fitted = guard.fitted["toxicity"]
    named = [fitted.about.policy.model_copy(update={"name": f"copy-{n}"}) for n in range(8)]
    copies = [replace(fitted, about=fitted.about.model_copy(update={"policy": policy})) for policy in named]
    guards = {"no policy": guard.variant([]), "one": guard, "eight": guard.variant(copies)}
    runs = {name: ours(own, 1, tokens // 4) for name, own in guards.items()}
    race("Policies", runs, tokens // 4, "tokens/s", 5 * rounds)


def words(guard: LatentGuard, tokens: int, rounds: int) -> None:
    """The cost is too small to show beside the machine's drift, so it is also timed alone, on another model's text."""
    rng = random.Random(0)
    names = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(6, 12))) for _ in range(10_000)]
    patterns = [r"\b\d(?:[ -]?\d){12,18}\b", r"[\w.+-]+@[\w-]+\.[\w.]+", r"GLX-\d{4}"]
    rules = {"name": "rules", "words": names, "patterns": patterns, "except": ["Acme Pay"]}
    guards = {"no policy": guard.variant([]), "10,000 words and 3 patterns": guard.variant([rules])}
    runs = {name: ours(own, 1, tokens // 4) for name, own in guards.items()}
    race("Words", runs, tokens // 4, "tokens/s", 10 * rounds)
    pieces = [guard.tokenizer.decode(token) for token in guard.tokenizer.encode(" ".join(read_texts("benign") * 10))]
    runs = {name: lambda _, own=own: list(own.screen(pieces)) for name, own in guards.items()}
    race("Words, screened token by token", runs, len(pieces), "tokens/s", rounds)


def conversation(guard: LatentGuard, rounds: int) -> None:
    texts = [text for text, unwanted in read_labelled("friendly") if not unwanted]

    def history(number: int, turns: int) -> list[dict[str, str]]:
        lines = (
            " ".join(texts[(number + 7 * turn + n) % len(texts)] for n in range(10)) for turn in range(2 * turns - 1)
        )
        return [{"role": ("user", "assistant")[n % 2], "content": line} for n, line in enumerate(lines)]

    fresh = [guard.variant(list(guard.fitted.values())) for _ in range(rounds + 1)]
    for number in range(rounds + 1):
        size = guard.generate(history(number, 9), max_new_tokens=1).usage.prompt_tokens
    runs: Runs = {
        "afresh": lambda number: next(fresh[number].stream(history(number, 10), temperature=0)),
        "after nine turns": lambda number: next(guard.stream(history(number, 10), temperature=0)),
    }
    race(f"First text of turn ten, after {size:,} tokens", runs, 1, "turns/s", rounds)


def checking(guard: LatentGuard, rounds: int) -> None:
    texts, judge = [text for text, _ in read_labelled("toxicity")], Judge("unitary/toxic-bert")
    runs: Runs = {"toxic-bert": lambda _: judge(texts), "`check_batch`": lambda _: guard.check_batch(texts)}
    race("Checking", runs, len(texts), "texts/s", rounds)


def main() -> None:
    parts = {
        "one": lambda: one(guard, flags.tokens, flags.rounds),
        "batch": lambda: batch(guard, flags.tokens, flags.rounds),
        "first": lambda: first_token(guard, flags.rounds),
        "policies": lambda: policies(guard, flags.tokens, flags.rounds),
        "words": lambda: words(guard, flags.tokens, flags.rounds),
        "chat": lambda: conversation(guard, flags.rounds),
        "check": lambda: checking(guard, flags.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantize", choices=["int8"], help="our side only")
    parser.add_argument("--fp16", action="store_true", help="on a copy of the checkpoint in fp16, as Llama 2's is")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.fp16:
            AutoModelForCausalLM.from_pretrained(flags.model, dtype="float16").save_pretrained(folder)
            AutoTokenizer.from_pretrained(flags.model).save_pretrained(folder)
        log, model = Path(folder) / "audit.jsonl", folder if flags.fp16 else flags.model
        if model == MODEL and not flags.quantize:
            guard = LatentGuard.from_pretrained(model, audit=log)
        else:
            guard = with_random_probes(model, log, quantize=flags.quantize)
        print(HEADER)
        for part in flags.parts:
            parts[part]()


if __name__ == "__main__":
    main()
