"""Fits the built-in policies to the models that they ship fitted for. `make fitted` runs this."""

import shutil
from pathlib import Path

import torch

from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.local.loading import load_model
from guardrail.fitting.fitted import SUFFIX
from guardrail.fitting.store import complete
from guardrail.policy.loading import built_in_policies, load_policy

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-360M")


def remake(model: str, folder: Path) -> None:
    policies = [policy for policy in map(load_policy, built_in_policies()) if policy.examples]
    fits = list(complete(policies, {}, LocalEngine(*load_model(model, "fp32"))))  # so that any CPU gives the same
    shutil.rmtree(folder, ignore_errors=True)
    for fitted in fits:
        fitted.save(folder / f"{fitted.name}{SUFFIX}", torch.float16)


if __name__ == "__main__":
    for name in MODELS:
        remake(name, Path(__file__).parent / "fitted" / Path(name).name)
