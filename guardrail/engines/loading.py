"""Loads a model for the engine that the user names."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.engines.local.loading import load_model
from guardrail.engines.vllm.model import VllmModel
from guardrail.errors import ModelError


def load(
    name: str | Path,
    engine: str,
    dtype: str | torch.dtype | None,
    device: str | torch.device | None,
    quantize: str | None,
    fast: bool = True,
    /,
    **options: Any,
) -> tuple[PreTrainedModel | VllmModel, PreTrainedTokenizerBase]:
    if engine == "local":
        return load_model(name, dtype, device, quantize, fast, **options)
    if engine != "vllm":
        raise ModelError(f"unknown engine {engine!r:.40}; use 'local' or 'vllm'")
    if device is not None or quantize is not None or not fast:
        raise ModelError("'device', 'quantize' and 'fast' are the local engine's; vLLM has options of its own for them")
    model = VllmModel(name, dtype, **options)
    return model, model.tokenizer
