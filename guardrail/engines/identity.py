"""Tells one model from another, so that vectors are only used on the model that they were fitted for."""

import hashlib
import json
from typing import Any

import torch
from transformers import PreTrainedModel

from guardrail.engines.renderer import Renderer

_SAMPLES = 256
_KEPT = "_latentguard_weight_sample"
# These say how a model was saved or is run, not what it computes.
_INCIDENTAL = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "pad_token_id"}


def fingerprint(model: PreTrainedModel, renderer: Renderer) -> str:
    """A hash of the config, the tokenizer, the chat template and a sample of every weight.

    It is the same on every device, and at the checkpoint's precision or in fp32.
    """
    config = {
        key: value
        for key, value in model.config.to_diff_dict().items()
        if key not in _INCIDENTAL and not key.startswith("_")
    }
    tokenizer = json.loads(renderer.tokenizer.to_str())
    del tokenizer["version"]
    digest = hashlib.sha256(json.dumps([config, tokenizer, renderer.template], sort_keys=True, default=str).encode())
    digest.update(getattr(model, _KEPT, None) or _weight_sample(model))
    return digest.hexdigest()[:32]


def keep_weight_sample(model: PreTrainedModel) -> None:
    """Call this before the weights are packed, after which they can't be sampled."""
    setattr(model, _KEPT, _weight_sample(model))


def _weight_sample(model: PreTrainedModel) -> bytes:
    samples = []
    for name, weight in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(owner)
        # A weight that `device_map` has offloaded is only a placeholder here.
        held = module._hf_hook.weights_map[leaf] if weight.is_meta else weight
        flat = getattr(held, "qdata", held).detach().reshape(-1)  # torchao's weights can't be reshaped
        # An odd stride walks across the columns as well as down the rows.
        samples.append(flat[:: len(flat) // _SAMPLES | 1].to("cpu", torch.float32))
    return torch.cat(samples).numpy().tobytes()
