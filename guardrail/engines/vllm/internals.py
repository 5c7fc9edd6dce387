"""All that LatentGuard uses of vLLM's internals. Check it against each release that is added to `TESTED`."""

from functools import reduce
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from guardrail.engines.vllm.hooks import Hooks
from guardrail.engines.vllm.wire import Plan, Span, decode
from guardrail.errors import ModelError
from guardrail.latent.layers import layer_list

TESTED = ("0.32.0", "0.36.0")

# With any of these, a token would be fed or sampled where or when the hooks can't see it.
_BYPASSES = {
    "speculative_config": "speculative decoding",
    "lora_config": "LoRA adapters",
    "kv_transfer_config": "transfer or offloading of the KV cache",
    "scheduler_config.async_scheduling": "asynchronous scheduling",
    "cache_config.kv_sharing_fast_prefill": "fast prefill",
    "parallel_config.use_ubatching": "micro-batching",
    "parallel_config.enable_batch_sharded_sampling": "sharded sampling",
    "compilation_config.pass_config.enable_sp": "sequence parallelism",
}
_SPLITS = ("pipeline", "data", "decode_context", "prefill_context")


def open_engine(controls: list[dict[str, Any]], options: dict[str, Any]) -> Any:
    """An engine that only steps when it is told to."""
    if vllm.__version__.partition("+")[0] not in TESTED:
        raise ModelError(f"LatentGuard is untested on vLLM {vllm.__version__}; install {' or '.join(TESTED)}")
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise ModelError(f"LatentGuard runs vLLM on CUDA or the CPU, not on '{current_platform.device_type}'")
    from vllm.v1.executor import Executor

    # The additional config also keys vLLM's cache of compiled models.
    ours = {"worker_cls": f"{__name__}.Worker", "additional_config": {"latentguard": controls}}
    config = vllm.EngineArgs(**{"async_scheduling": False, **options, **ours}).create_engine_config()
    refused = [name for path, name in _BYPASSES.items() if _setting(config, path)]
    refused += [
        f"{kind}_parallel_size" for kind in _SPLITS if _setting(config, f"parallel_config.{kind}_parallel_size") > 1
    ]
    if refused:
        raise ModelError(f"the guard can't see every token with {refused[0]}; start vLLM without it")
    return vllm.LLMEngine(config, Executor.get_class(config), log_stats=False, multiprocess_mode=False)


def close_engine(engine: Any) -> None:
    engine.engine_core.shutdown()


def _setting(config: object, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, 0), path.split("."), config)


class _Guarded:
    """Mixed into vLLM's worker. Hooks go in as the model loads, before it is compiled."""

    model_runner: Any
    vllm_config: Any

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)  # type: ignore[misc]
        runner, config, model = self.model_runner, self.vllm_config, self.model_runner.get_model()
        controls = [decode(control) for control in config.additional_config["latentguard"]]
        layers = layer_list(model, config.model_config.hf_text_config.num_hidden_layers)
        like = torch.empty(0, dtype=config.model_config.dtype, device=runner.device)
        self._hooks = hooks = Hooks(layers, controls, config.scheduler_config.max_num_batched_tokens, like)
        second = hasattr(runner, "prepare_inputs")  # vLLM's V2 runner
        prepare, logits = runner.prepare_inputs if second else runner._prepare_inputs, model.compute_logits

        def prepare_and_tell(step: Any, *args: Any, **keywords: Any) -> Any:
            prepared = prepare(step, *args, **keywords)
            batch = prepared if second else runner.input_batch
            starts = batch.num_computed_tokens_np if second else batch.num_computed_tokens_cpu
            places = zip(batch.req_ids, starts, strict=False)
            hooks.before([Span(name, int(start), step.num_scheduled_tokens[name]) for name, start in places])
            return prepared

        setattr(runner, "prepare_inputs" if second else "_prepare_inputs", prepare_and_tell)
        model.compute_logits = lambda *args, **keywords: hooks.bias(logits(*args, **keywords))

    def latentguard_plan(self, plans: dict[str, Plan]) -> None:
        self._hooks.plans = plans

    def latentguard_collect(self) -> object:
        collected = self._hooks.collect()
        return collected if self.rank == 0 else None  # type: ignore[attr-defined]


def __getattr__(name: str) -> type:
    """Only a worker's process may import vLLM's workers, which patch torch."""
    if name != "Worker":
        raise AttributeError(name)
    if current_platform.is_cpu():
        from vllm.v1.worker.cpu_worker import CPUWorker as Worker
    else:
        from vllm.v1.worker.gpu_worker import Worker  # type: ignore[no-redef,unused-ignore]
    return type(name, (_Guarded, Worker), {})
