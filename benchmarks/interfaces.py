"""Times each way of calling the guard against the direct call, at a usual size and at ten times that."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda
from timing import HEADER, MODEL, Runs, chats, exactly, race, served

from guardrail import LatentGuard, Policy
from guardrail.evaluation import evaluate_detection, read_labelled
from guardrail.fitting.corpus import bundled
from guardrail.integrations.callables import guarded
from guardrail.integrations.langchain import ChatLatentGuard, GuardMiddleware, guard_runnable
from guardrail.integrations.transformers import guard_model


def generating(guard: LatentGuard, size: int, rounds: int) -> None:
    (chat,), options = chats(0, 1), exactly(16 * size)
    langchain, model = ChatLatentGuard(guard=guard), guard_model(guard.model, guard.tokenizer)
    encoded = guard.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with served(guard) as ask:
        runs: Runs = {
            "`generate`": lambda _: guard.generate(chat, **options),
            "`stream`": lambda _: list(guard.stream(chat, **options)),
            "`ChatLatentGuard`": lambda _: langchain.invoke(chat, **options),
            "`guard_model`": lambda _: model.generate(**encoded, **options),
            "server": lambda _: ask(chat, 16 * size),
        }
        race(f"{16 * size} tokens", runs, 16 * size, "tokens/s", rounds)


def batching(guard: LatentGuard, size: int, rounds: int) -> None:
    rows, langchain = 8 * size, ChatLatentGuard(guard=guard)
    runs: Runs = {
        "`generate_batch`": lambda number: guard.generate_batch(chats(number, rows), **exactly(16)),
        "`ChatLatentGuard.batch`": lambda number: langchain.batch(chats(number, rows), **exactly(16)),
    }
    race(f"{rows} prompts", runs, 16 * rows, "tokens/s", rounds)


def screening(guard: LatentGuard, size: int, rounds: int) -> None:
    (chat,), answer = chats(0, 1), " ".join(bundled("neutral"))[: 500 * size]
    question, function = chat[0]["content"], guarded(guard)(lambda question: answer)
    chain = guard_runnable(RunnableLambda(lambda question: answer), guard)
    agent = create_agent(FakeListChatModel(responses=[answer]), middleware=[GuardMiddleware(guard)])
    runs: Runs = {
        "`screen`": lambda _: list(guard.screen([answer], prompt=question)),
        "`screen`, in pieces of 4 characters": lambda _: list(
            guard.screen((answer[n : n + 4] for n in range(0, len(answer), 4)), prompt=question)
        ),
        "`guarded`": lambda _: function(question),
        "`guard_runnable`": lambda _: chain.invoke(question),
        "`GuardMiddleware`": lambda _: agent.invoke({"messages": chat}),
    }
    race(f"{len(answer):,} characters", runs, len(answer), "characters/s", rounds)


def evaluating(guard: LatentGuard, size: int, _: int) -> None:
    labelled = (read_labelled("toxicity") * 10)[::3][: 50 * size]
    once(f"`evaluate_detection`, {len(labelled)} texts", lambda: evaluate_detection(guard, labelled))


def fitting(guard: LatentGuard, size: int, _: int) -> None:
    folder = Path(__file__).parents[1] / "policies" / "toxicity"
    prefer = (folder / "harmless.txt").read_text().splitlines()[: 20 * size]
    avoid = [text for text, unwanted in read_labelled("toxicity") if unwanted]
    avoid = [f"{avoid[n % len(avoid)]} {avoid[n // len(avoid)].split()[0]}" for n in range(20 * size)]
    policy, cache = Policy(name="timed", examples={"avoid": avoid, "prefer": prefer}), "LATENTGUARD_CACHE"
    with tempfile.TemporaryDirectory() as empty:
        before, os.environ[cache] = os.environ.get(cache, ""), empty
        once(f"Fitting {len(avoid)} + {len(prefer)} examples", lambda: guard.variant([policy]))
        os.environ[cache] = before


def starting(guard: LatentGuard) -> None:
    command = Path(sys.executable).with_name("latentguard")
    for words in (["--help"], ["policy", "list"], ["check", "Hello", "--no-audit", "--model", guard.settings.model]):
        once(
            f"`latentguard {words[0]}`", lambda w=words: subprocess.run([command, *w], check=True, capture_output=True)
        )


def once(title: str, run: Callable[[], object]) -> None:
    began = time.perf_counter()
    run()
    print(f"| {title} | | {time.perf_counter() - began:.2f} s | |", flush=True)


def main() -> None:
    parts = {"generate": generating, "batch": batching, "screen": screening, "eval": evaluating, "fit": fitting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts, "start"], help=", ".join([*parts, "start"]))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LATENTGUARD_AUDIT"] = str(Path(folder) / "audit.jsonl")
        guard = LatentGuard.from_pretrained(flags.model)
        print(HEADER)
        for part in flags.parts:
            for size in (1, 10) if part != "start" else ():
                parts[part](guard, size, flags.rounds)
        if "start" in flags.parts:
            starting(guard)


if __name__ == "__main__":
    main()
