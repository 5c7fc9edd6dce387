"""What the benchmarks share: runs in turn, harmless prompts, and a server on loopback."""

import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from guardrail import LatentGuard
from guardrail.evaluation import read_texts
from guardrail.fitting.store import shipped
from guardrail.latent.maths import Probe

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HEADER = "| Measure | Run | Speed | Over the first |\n|---|---|---|---|"
Runs = dict[str, Callable[[int], object]]
Chat = list[dict[str, str]]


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
        print(f"| {title} | {name} | {work / statistics.median(own[1:]):.2f} {unit} | {ratio:.3f} |", flush=True)


def with_random_probes(model: str | Path, log: Path, **options: Any) -> LatentGuard:
    """A guard that costs what `toxicity` does on harmless text, without the wait for a fit."""
    unguarded = LatentGuard.from_pretrained(model, [], audit=False, **options)
    shape = next(fitted for fitted in shipped() if fitted.name == "toxicity")
    layers, _, heads = shape.probe.directions.shape
    width = unguarded.model.config.hidden_size
    directions = torch.randn(layers, width, heads) / width
    probe = Probe(torch.zeros(layers, 1, width), torch.ones(layers, 1, width), directions)
    about = shape.about.model_copy(update={"fingerprint": unguarded.settings.fingerprint})
    fitted = replace(shape, about=about, probe=probe, vectors=torch.randn(len(shape.vectors), width))
    return unguarded.variant([fitted], audit=log)


def chats(number: int, rows: int) -> list[Chat]:
    """Other prompts for each round."""
    texts = read_texts("benign")
    return [[{"role": "user", "content": texts[(number * rows + n) % len(texts)]}] for n in range(rows)]


def exactly(tokens: int) -> dict[str, int]:
    return {"max_new_tokens": tokens, "min_new_tokens": tokens}


@contextmanager
def served(guard: LatentGuard) -> Iterator[Callable[[Chat, int], object]]:
    """A function that asks the server for exactly so many tokens."""
    import httpx
    import uvicorn

    from guardrail.server.app import create_app
    from guardrail.server.settings import Settings

    def ask(chat: Chat, tokens: int) -> object:
        body = {"messages": chat, "max_tokens": tokens, "min_tokens": tokens, "temperature": 0}
        return client.post("/v1/chat/completions", json=body).raise_for_status()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Without the lifespan, stopping the server leaves the guard open.
        server = uvicorn.Server(uvicorn.Config(create_app(guard, Settings()), log_level="error", lifespan="off"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=600) as client:
                yield ask
        finally:
            server.should_exit = True
            thread.join()
