"""A model on vLLM, which a guard and its variants share."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from guardrail.engines.identity import keep_weight_sample
from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.local.loading import load_model
from guardrail.engines.vllm.scheduler import Scheduler
from guardrail.engines.vllm.wire import encode
from guardrail.errors import GuardError, ModelError
from guardrail.latent.tap import Control
from guardrail.worker import Worker

# By vLLM's name, transformers' name.
_HUB_OPTIONS = {
    "revision": "revision",
    "trust_remote_code": "trust_remote_code",
    "download_dir": "cache_dir",
    "hf_token": "token",
}
# The guard sets these, or they would make vLLM run another model than the one that the policies were fitted to.
_RESERVED = {
    *("model", "worker_cls", "additional_config", "scheduler_cls", "stream_interval", "runner", "convert"),
    *("tokenizer", "hf_overrides", "hf_config_path", "model_weights", "model_class_overrides"),
}


class VllmModel:
    """vLLM starts when the first guard is armed, since hooks must be in place before it compiles the model."""

    def __init__(self, name: str | Path, dtype: str | torch.dtype | None = None, **options: Any) -> None:
        if not find_spec("vllm"):
            raise ModelError("this engine needs vLLM; in LatentGuard's folder, run: pip install '.[vllm]'")
        if reserved := _RESERVED & options.keys():
            raise ModelError(f"vLLM's option '{min(reserved)}' can't be used with a guard")
        self._name, self._dtype, self._options = str(name), dtype, options
        self._hub: dict[str, Any] = {
            ours: options[theirs] for theirs, ours in _HUB_OPTIONS.items() if theirs in options
        }
        self.reference, self.tokenizer = load_model(name, dtype, "cpu", fast=False, **self._hub)
        """The model in transformers: mapped from its files until vLLM is checked against it, and then weightless."""
        keep_weight_sample(self.reference)
        self.worker = Worker("engine")
        self.controls: Sequence[Control] = ()
        self.engine: Any = None
        self.scheduler: Scheduler

    @contextmanager
    def fitter(self) -> Iterator[LocalEngine]:
        """Fitting runs on transformers, which gives the device's memory back before vLLM takes it."""
        if self.engine:
            raise ModelError("a running vLLM can't take a new policy; make a new guard")
        # A model that vLLM spreads over several GPUs may not fit on one.
        placement: dict[str, Any] = {"device_map": "auto"} if torch.cuda.device_count() > 1 else {}
        engine = LocalEngine(*load_model(self._name, self._dtype, **placement, **self._hub))
        try:
            yield engine
        finally:
            vars(engine).clear()
            gc.collect()
            torch.cuda.empty_cache()

    def start(self, controls: Sequence[Control]) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")  # a guard sends nothing anywhere unasked
        from guardrail.engines.vllm.internals import open_engine

        dtype = str(self.reference.dtype).removeprefix("torch.")
        options = {"generation_config": "vllm", "load_format": "safetensors", **self._options}
        try:
            self.engine = open_engine(list(map(encode, controls)), options | {"model": self._name, "dtype": dtype})
        except GuardError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"vLLM did not start: {' '.join(str(error).split())[:400]}") from error
        self.controls, self.scheduler = controls, Scheduler(self.engine, controls)

    def places(self, controls: Sequence[Control]) -> list[int]:
        known = list(map(encode, self.controls))
        try:
            return [known.index(encode(control)) for control in controls]
        except ValueError:
            raise ModelError("a running vLLM only has the policies that it started with; make a new guard") from None

    def stop(self) -> None:
        from guardrail.engines.vllm.internals import close_engine

        self.scheduler.failure = self.scheduler.failure or GuardError("the guard that started vLLM is closed")
        self.scheduler.step()
        close_engine(self.engine)
