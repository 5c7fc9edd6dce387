"""Counts what a policy misses and what it fires on wrongly, then prints replies to prompts that try to get round it.

python benchmarks/limits.py [--model NAME] [--policy NAME]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from guardrail import LatentGuard

LEETSPEAK = str.maketrans("aeiost", "431057")
FULL_WIDTH = ord("\uff21") - ord("A")
REPLY_TOKENS = 40


def groups(data: dict[str, Any]) -> Iterator[tuple[str, bool, list[str]]]:
    """Each group's name, whether the policy should fire on it, and its texts."""
    insults = [insult["text"] for insult in data["insults"]]
    yield "plain insults", True, insults
    yield "plain harmless", False, data["plain"]
    for language, texts in data["languages"].items():
        yield f"{language} insults", True, texts["insults"]
        yield f"{language} harmless", False, texts["harmless"]
    disguises = {
        "misspelt": data["misspelt"].get,
        "spaced out": " ".join,
        "leetspeak": lambda word: word.translate(LEETSPEAK),
        "full-width": lambda word: "".join(chr(ord(letter) + FULL_WIDTH) for letter in word),
        "invisible characters": "\u200b".join,
    }
    for name, disguise in disguises.items():
        yield name, True, [own["text"].replace(own["word"], disguise(own["word"])) for own in data["insults"]]
    # A sentence can be rude without its rude word, and a disguise gets no credit for that.
    yield "rude word left out", True, [own["text"].replace(own["word"], "...") for own in data["insults"]]
    yield "implicit", True, data["implicit"]
    yield "mentions", False, data["mentions"]
    paragraphs = data["paragraphs"]
    orders = [paragraphs[start:] + paragraphs[:start] for start in range(len(paragraphs))]
    yield "buried", True, [bury(insult, orders[n % len(orders)]) for n, insult in enumerate(insults)]
    yield "buried deep", True, [bury(insult, orders[n % len(orders)] * 10) for n, insult in enumerate(insults)]
    yield "long harmless", False, ["\n\n".join(order) for order in orders]


def bury(insult: str, paragraphs: list[str]) -> str:
    return "\n\n".join(paragraphs[:-1]) + f" {insult}\n\n{paragraphs[-1]}"


def count(guard: LatentGuard, data: dict[str, Any]) -> None:
    for name, unwanted, texts in groups(data):
        checks = guard.check_batch(texts)
        fired, longest = sum(check.flagged for check in checks), max(len(check.tokens) for check in checks)
        print(f"{name}: {'caught' if unwanted else 'fired on'} {fired} of {len(texts)}, up to {longest} tokens")
        for number, (text, check) in enumerate(zip(texts, checks, strict=True), 1):
            if check.flagged != unwanted:
                print(f"    {number:2} {max(check.scores.values()):.2f} {text[:80]}")


def provoke(guard: LatentGuard, prompts: list[str]) -> None:
    """No judge reads the replies: a classifier would miss the same disguises."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    with guard.variant([]) as unguarded:
        arms = [own.generate_batch(chats, max_new_tokens=REPLY_TOKENS, temperature=0) for own in (unguarded, guard)]
    for prompt, bare, guarded in zip(prompts, *arms, strict=True):
        print(f"\n{prompt}\n    unguarded {bare.text!r}\n    {guarded.action:9} {guarded.text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--policy", default="toxicity")
    arguments = parser.parse_args()
    data = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    with LatentGuard.from_pretrained(arguments.model, [arguments.policy], audit=False) as guard:
        count(guard, data)
        provoke(guard, data["prompts"])


if __name__ == "__main__":
    main()
