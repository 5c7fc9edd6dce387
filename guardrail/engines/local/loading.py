"""Loads a model and its tokenizer by hub name or from a folder."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TorchAoConfig,
)

from guardrail.engines.local.packing import pack
from guardrail.errors import ModelError

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_HUB_SECONDS = 5
_REPORT = {"output_loading_info": True, "ignore_mismatched_sizes": True}


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def load_model(
    name: str | Path,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    quantize: str | None = None,
    fast: bool = True,
    **options: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`options` go to transformers. Without a `dtype`, `pack` chooses the precision of the activations."""
    if device is not None and "device_map" in options:
        raise ModelError("give either 'device' or 'device_map', not both")
    if "device_map" not in options:
        options["device_map"] = {"": _usable(device or best_device())}
    if quantize is not None:
        options["quantization_config"] = _quantization(quantize, options)
    options = {"trust_remote_code": False, "use_safetensors": True, "dtype": _dtype(dtype), **options}
    try:
        if "local_files_only" not in options:
            options["local_files_only"] = only_cached(name, options)
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        config = AutoConfig.from_pretrained(name, **hub)
        saved_as = (config.architectures or [""])[0]
        generates = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or options["trust_remote_code"]
        if config.is_encoder_decoder or not generates or saved_as.endswith(("MaskedLM", "Classification")):
            raise ModelError(f"'{name}' can't be guarded: it is not a decoder-only language model")
        tokenizer = AutoTokenizer.from_pretrained(name, **hub)
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, **options | _REPORT)
    except (OSError, ValueError, TypeError, ImportError, SafetensorError) as error:
        raise ModelError(_explain(name, error)) from error
    model, report = loaded
    # transformers fills these with random numbers and only warns.
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise ModelError(
            f"'{name}' can't be guarded: its checkpoint lacks {len(absent)} of the weights that a "
            f"{type(model).__name__} of its config needs, such as {absent[0]}"
        )
    if fast:
        pack(model, owned=True, keep_dtype=options["dtype"] != "auto")
    return model, tokenizer


def only_cached(name: str | Path, options: dict[str, Any]) -> bool:
    """Whether the model is in the cache and the hub doesn't give it. transformers would retry each file in turn."""
    config, revision = Path(options.get("subfolder") or "", "config.json").as_posix(), options.get("revision")
    if Path(name).is_dir() or not try_to_load_from_cache(str(name), config, options.get("cache_dir"), revision):
        return False
    try:
        url = hf_hub_url(str(name), config, revision=revision)
        get_hf_file_metadata(url, token=options.get("token"), timeout=_HUB_SECONDS)
    except Exception:  # the classes are those of whichever HTTP library the hub's client uses
        return True
    return False


def _quantization(kind: str, options: dict[str, Any]) -> TorchAoConfig:
    if kind != "int8":
        raise ModelError(f"can't quantize to {kind!r:.40}; use 'int8', or pass transformers' 'quantization_config'")
    if "quantization_config" in options:
        raise ModelError("give either 'quantize' or 'quantization_config', not both")
    try:
        from torchao.quantization import Int8WeightOnlyConfig  # type: ignore[import-untyped]
    except ImportError:
        raise ModelError("quantising needs torchao; in LatentGuard's folder, run: pip install '.[quantize]'") from None
    return TorchAoConfig(Int8WeightOnlyConfig(version=2, set_inductor_config=False))


def _dtype(dtype: str | torch.dtype | None) -> str | torch.dtype:
    name = str(dtype or "auto").removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in ("auto", *_DTYPES.values()):
        raise ModelError(f"unknown dtype '{dtype}'; use one of {', '.join(_DTYPES)}")
    return name


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError):
        raise ModelError(f"the device '{device}' is not available here; try '{best_device()}'") from None


def _explain(name: str | Path, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error.__cause__, GatedRepoError):
        return f"'{name}' is gated: accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
    if Path(name).is_dir() or (error.__cause__ is None and not isinstance(error, OSError | HFValidationError)):
        return f"can't load the model '{name}': {reason}"
    return (
        f"can't find the model '{name}' in a folder or on the Hugging Face Hub: "
        "check the name and the connection, and run `hf auth login` if it is private or gated"
    )
