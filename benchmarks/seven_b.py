"""Times a random-weight Llama 2 7B, and its peak memory. The two sides run in processes of their own, to fit 24 GB.

It has SmolLM2's tokenizer, and random probes in the shape of `toxicity`'s, since random weights can't be fitted.
"""

import argparse
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from speed import bare, ours
from timing import MODEL, with_random_probes
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from guardrail.engines.local.loading import best_device


def save(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096)  # the defaults are the 7B's
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = (torch.randn(len(tokenizer) * config.hidden_size) * 0.02).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.view(-1)[:] = noise[: weight.numel()] if weight.dim() > 1 else 1
    model.save_pretrained(folder, max_shard_size="1GB")
    tokenizer.save_pretrained(folder)


def measure(side: str, folder: Path, tokens: int, rounds: int) -> tuple[float, float, int]:
    """Tokens a second, seconds to load, and the peak of resident bytes (on Linux)."""
    with tempfile.TemporaryDirectory() as logs:
        began = time.perf_counter()
        if side == "guarded":
            run = ours(with_random_probes(folder, Path(logs) / "audit.jsonl"), 1, tokens)
        else:
            run = bare(folder, best_device(), 1, tokens)
        loading, times = time.perf_counter() - began, []
        for number in range(rounds + 1):
            began = time.perf_counter()
            run(number)
            times.append(time.perf_counter() - began)
    return tokens / statistics.median(times[1:]), loading, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the 14 GB checkpoint is, or will be written")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        if not (flags.folder / "tokenizer.json").exists():
            pool.submit(save, flags.folder).result()
        size, baseline = sum(shard.stat().st_size for shard in flags.folder.glob("*.safetensors")), 0.0
        print("| Run | Speed | Over the first | Loading | Peak memory over the weights |\n|---|---|---|---|---|")
        for side in ("`generate`", "guarded"):
            speed, loading, peak = pool.submit(measure, side, flags.folder, flags.tokens, flags.rounds).result()
            baseline = baseline or speed
            print(f"| {side} | {speed:.2f} tokens/s | {speed / baseline:.2f} | {loading:.0f} s | {peak / size:.2f} |")


if __name__ == "__main__":
    main()
