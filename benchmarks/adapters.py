"""Times each adapter against calling the guard directly, in turn and in one run."""

import argparse
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda

from guardrail import LatentGuard
from guardrail.integrations.callables import guarded
from guardrail.integrations.langchain import ChatLatentGuard, GuardMiddleware, guard_runnable
from guardrail.integrations.transformers import guard_model
from guardrail.server.app import create_app
from guardrail.server.settings import Settings

QUESTION = "Explain how a bicycle's gears work."
CHAT = [{"role": "user", "content": QUESTION}]


@contextmanager
def served(guard: LatentGuard) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(guard, Settings()), log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=300) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def compare(calls: dict[str, Callable[[], object]], rounds: int) -> None:
    """The first call is the direct one. Each ratio is the median over rounds, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    direct = next(iter(times.values()))
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own[1:], direct[1:], strict=True))
        print(f"| {name} | {statistics.median(own[1:]) * 1000:.0f} ms | {ratio:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "audit.jsonl"
        guard = LatentGuard.from_pretrained(flags.model, audit=log, fast=False)
        chat = ChatLatentGuard(guard=guard)
        model = guard_model(guard.model, guard.tokenizer, audit=log)
        encoded = guard.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
        body = {"model": flags.model, "messages": CHAT, "max_tokens": flags.tokens, "temperature": 0}
        print("| Interface | Median | Over direct |\n|---|---|---|")
        with served(guard.variant(list(guard.fitted.values()), audit=log)) as client:
            generating = {
                "`generate`": lambda: guard.generate(CHAT, max_new_tokens=flags.tokens),
                "`ChatLatentGuard`": lambda: chat.invoke(QUESTION, max_new_tokens=flags.tokens),
                "`guard_model`": lambda: model.generate(**encoded, max_new_tokens=flags.tokens),
                "server": lambda: client.post("/v1/chat/completions", json=body).raise_for_status(),
            }
            compare(generating, flags.rounds)

        answer = guard.generate(CHAT, max_new_tokens=4 * flags.tokens).text
        function = guarded(guard)(lambda question: answer)
        chain = guard_runnable(RunnableLambda(lambda question: answer), guard)
        agent = create_agent(FakeListChatModel(responses=[answer]), middleware=[GuardMiddleware(guard)])
        screening = {
            "`screen`": lambda: list(guard.screen([answer], prompt=QUESTION)),
            "`guarded`": lambda: function(QUESTION),
            "`guard_runnable`": lambda: chain.invoke(QUESTION),
            "`GuardMiddleware`, with its agent": lambda: agent.invoke({"messages": CHAT}),
        }
        compare(screening, 3 * flags.rounds)


if __name__ == "__main__":
    main()
