"""Times a guard on vLLM against stock, unguarded vLLM, in turn and in one run. It needs vLLM installed."""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from timing import HEADER, MODEL, Runs, chats, exactly, race

from guardrail import LatentGuard

OPTIONS = {"max_model_len": 1024, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.3}  # they share a device
ROWS = 16


@cache
def stock(model: str) -> Any:
    from vllm import LLM

    return LLM(model, **OPTIONS)


def unguarded(model: str, number: int, tokens: int) -> None:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    stock(model).chat(chats(number, ROWS), sampling, use_tqdm=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    # vLLM's processes spin while they wait for each other, which on a few cores would be all that is measured.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as apart:
        apart.submit(unguarded, flags.model, 0, 1)
        log, lengths = Path(folder) / "audit.jsonl", exactly(flags.tokens)
        local = LatentGuard.from_pretrained(flags.model, audit=log)
        with LatentGuard.from_pretrained(flags.model, engine="vllm", audit=log, **OPTIONS) as guard:
            runs: Runs = {
                "unguarded vLLM": lambda number: apart.submit(unguarded, flags.model, number, flags.tokens).result(),
                "guarded vLLM": lambda number: guard.generate_batch(chats(number, ROWS), temperature=0, **lengths),
                "guarded local": lambda number: local.generate_batch(chats(number, ROWS), temperature=0, **lengths),
            }
            print(HEADER)
            race(f"{ROWS} requests", runs, ROWS * flags.tokens, "tokens/s", flags.rounds)


if __name__ == "__main__":
    main()
