"""A user's first run, for a process of its own: with the shipped fits, and then with a model that they don't match."""

import json
import os
from pathlib import Path

import guardrail
from guardrail.engines.local.kernels.onednn import has_native_bf16

NAMES = ["cooking", "friendly"]
POLICIES = [guardrail.load_policy(name) for name in NAMES]
TEXTS = [text for policy in POLICIES for text in (*policy.cases.must_pass, *policy.cases.must_fire)]


def observe(guard):
    return {
        "fits": len(list(Path(os.environ["LATENTGUARD_CACHE"]).glob("*"))),
        "scores": [check.scores[name] for check in guard.check_batch(TEXTS, role="user") for name in NAMES],
        "strength": guard.fitted["friendly"].about.strength,
    }


if __name__ == "__main__":
    dtype = "fp32" if has_native_bf16() else None  # a fit in bf16 would differ from the shipped one by its rounding
    guard = guardrail.LatentGuard.from_pretrained(
        "HuggingFaceTB/SmolLM2-360M-Instruct", ["toxicity", *NAMES], dtype=dtype
    )
    shipped = observe(guard)
    guard.tokenizer.chat_template += "{# another library's template, which renders the same #}"
    print(json.dumps([guardrail.__file__, shipped, observe(guard.variant(NAMES))]))
