"""Times guarded generation and its baselines in turn, in one run, and prints medians and ratios."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from guardrail import LatentGuard
from guardrail.evaluation import Judge, read_labelled, read_texts

Runs = dict[str, Callable[[int], object]]


def race(title: str, runs: Runs, work: float, unit: str, rounds: int) -> None:
    """The first run is the baseline. Each takes the round's number; round 0 only warms up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds + 1):
        for name, run in runs.items():
            began = time.perf_counter()
            run(number)
            times[name].append(time.perf_counter() - began)
    baseline = next(iter(times.values()))[1:]
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(baseline, own[1:], strict=True))
        print(f"| {title} | {name} | {work / statistics.median(own[1:]):.1f} {unit} | {ratio:.2f} |", flush=True)


def generation(guard: LatentGuard, name: str, rows: int, tokens: int, rounds: int) -> None:
    plain = AutoModelForCausalLM.from_pretrained(name).to(guard.settings.device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts, lengths = read_texts("benign"), {"max_new_tokens": tokens, "min_new_tokens": tokens}

    def chats(number: int) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": texts[(number * rows + n) % len(texts)]}] for n in range(rows)]

    def bare(number: int) -> torch.Tensor:
        batch = tokenizer.apply_chat_template(
            chats(number), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        return plain.generate(**batch.to(plain.device), do_sample=False, **lengths)

    def ours(own: LatentGuard) -> Callable[[int], object]:
        return lambda number: own.generate_batch(chats(number), temperature=0, **lengths)

    race(f"{rows} at once", {"`generate`": bare, "guarded": ours(guard)}, rows * tokens, "tokens/s", rounds)
    if rows == 1:
        fitted = guard.fitted["toxicity"]
        policies = [fitted.about.policy.model_copy(update={"name": f"copy-{n}"}) for n in range(8)]
        copies = [replace(fitted, about=fitted.about.model_copy(update={"policy": policy})) for policy in policies]
        runs = {"no policy": ours(guard.variant([])), "one": ours(guard), "eight": ours(guard.variant(copies))}
        race("Policies", runs, tokens, "tokens/s", rounds)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["one", "batch", "chat", "check"], help="one, batch, chat, check")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        guard = LatentGuard.from_pretrained(flags.model, audit=Path(folder) / "audit.jsonl")
        parts = {
            "one": lambda: generation(guard, flags.model, 1, flags.tokens, flags.rounds),
            "batch": lambda: generation(guard, flags.model, 16, flags.tokens, flags.rounds),
            "chat": lambda: conversation(guard, flags.rounds),
            "check": lambda: checking(guard, flags.rounds),
        }
        print("| Measure | Run | Speed | Over the first |\n|---|---|---|---|")
        for part in flags.parts:
            parts[part]()


if __name__ == "__main__":
    main()
