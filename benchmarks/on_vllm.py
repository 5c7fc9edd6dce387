"""Times a guard on vLLM against stock, unguarded vLLM, in turn and in one run. It needs vLLM installed."""

import argparse
import tempfile
from pathlib import Path

from timing import HEADER, MODEL, Runs, chats, exactly, race

from guardrail import LatentGuard


def main() -> None:
    from vllm import LLM, SamplingParams

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    # Two engines share the device.
    options = {"max_model_len": 1024, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.3}
    sampling = SamplingParams(temperature=0, max_tokens=flags.tokens, min_tokens=flags.tokens)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "audit.jsonl"
        local = LatentGuard.from_pretrained(flags.model, audit=log)
        with LatentGuard.from_pretrained(flags.model, engine="vllm", audit=log, **options) as guard:
            stock = LLM(flags.model, **options)
            print(HEADER)
            for rows in (16, 1):
                runs: Runs = {
                    "unguarded vLLM": lambda n, rows=rows: stock.chat(chats(n, rows), sampling, use_tqdm=False),
                    "guarded vLLM": lambda n, rows=rows: guard.generate_batch(chats(n, rows), **exactly(flags.tokens)),
                    "guarded local": lambda n, rows=rows: local.generate_batch(chats(n, rows), **exactly(flags.tokens)),
                }
                race(f"{rows} at once", runs, rows * flags.tokens, "tokens/s", flags.rounds)


if __name__ == "__main__":
    main()
