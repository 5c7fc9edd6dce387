"""Replaces a model's linear layers with products whose weights are laid out for the hardware."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from guardrail.engines.identity import keep_weight_sample
from guardrail.engines.local.kernels import computes_in, kernel_for
from guardrail.engines.local.kernels.pages import discard, return_free_memory
from guardrail.engines.local.kernels.plain import Product

_MAX_THREADS = 4  # each holds one layer's weights in fp32
_JOINS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
"""In a Llama, these layers have the same input as those, and so share their product."""


class Packed(nn.Module):
    """Stands in for the linear layer that gives these `columns` of a product, so that the model itself still runs."""

    def __init__(self, product: Product, columns: slice, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.product, self._columns, self.bias = product, columns, bias

    def forward(self, hidden: Tensor) -> Tensor:
        output = self.product(hidden)[..., self._columns]
        return output.contiguous() if self.bias is None else output + self.bias


def is_packed(model: PreTrainedModel) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())


def is_plain_llama(model: PreTrainedModel) -> bool:
    """Whether `LlamaRunner` computes what this model does."""
    if type(model) is not LlamaForCausalLM:
        return False
    return model.config.hidden_act == "silu" and not (model.config.attention_bias or model.config.mlp_bias)


def pack(model: PreTrainedModel, owned: bool = False, keep_dtype: bool = False) -> None:
    """Packs the model in place if it and the hardware suit that. It can then be neither trained, moved nor saved.

    Nobody else holds the weights of an `owned` model. Where the CPU is slow in the model's precision, the
    activations become fp32 while the linear layers' weights keep their size, unless the user asked to `keep_dtype`.
    """
    linears = {name: module for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)}
    if not _suits(model, linears):
        return
    keep_weight_sample(model)
    widen = model.device.type == "cpu" and not keep_dtype and not computes_in(model.dtype)
    groups: dict[tuple[str, str], list[str]] = {}
    for name in linears:
        parent, _, leaf = name.rpartition(".")
        groups.setdefault((parent, _JOINS.get(leaf, leaf) if is_plain_llama(model) else leaf), []).append(name)
    linears.clear()  # so that each layer is freed as soon as it is replaced
    users = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))

    def replace(names: Sequence[str]) -> None:
        for weight in _fuse(model, names):
            # The weight is part of the mapped checkpoint, which other weights keep alive.
            if owned and type(weight) is Tensor and weight.is_cpu and users[weight.data_ptr()] == 1:
                discard(weight.data_ptr(), weight.nbytes)

    # FBGEMM packs a matrix on one thread. The output layer is the largest, so it goes first.
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        list(pool.map(replace, reversed(groups.values())))
    if widen:
        nn.Module.float(model)  # transformers' own refuses a quantised model, whose quantised layers are now gone
    return_free_memory()


def _fuse(model: PreTrainedModel, names: Sequence[str]) -> list[Tensor]:
    """Replaces these layers with one product, and returns their old weights."""
    layers = [model.get_submodule(name) for name in names]
    weights = [_weight(layer) for layer in layers]
    kernel = kernel_for(weights[0])
    assert kernel
    product, start = kernel(weights), 0
    for name, layer, weight in zip(names, layers, weights, strict=True):
        model.set_submodule(name, Packed(product, slice(start, start + len(weight)), layer._parameters["bias"]))
        start += len(weight)
    return weights


def _weight(layer: nn.Module) -> Tensor:
    """[outputs, inputs]. GPT-2's Conv1D is a linear layer that stores the transpose."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def _suits(model: PreTrainedModel, linears: dict[str, nn.Module]) -> bool:
    if not linears or any(map(_is_hooked, model.modules())):
        return False
    if len({(weight.device, weight.dtype) for weight in model.parameters()}) > 1:
        return False
    *inner, head = (kernel_for(_weight(layer)) for layer in linears.values())
    if not head or not all(inner) or len(set(inner)) > 1:
        return False
    # Any other matrix, such as an expert's or an adapter's, would be left out of a product or double in size.
    others = (module for module in model.modules() if type(module) not in (nn.Linear, Conv1D))
    if any(weight.ndim > 1 for m in others if not isinstance(m, nn.Embedding) for weight in m.parameters(False)):
        return False
    if is_plain_llama(model):
        return all(name.endswith(("_proj", "lm_head")) for name in linears)
    return model.device.type == "cpu" and _only_calls(model, linears)


def _only_calls(model: PreTrainedModel, linears: dict[str, nn.Module]) -> bool:
    """Whether the model runs with stand-ins for its linear layers. Some families read a layer's weights themselves."""

    def zeros(outputs: int, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(*hidden.shape[:-1], outputs)

    try:
        for name, layer in linears.items():
            model.set_submodule(name, Packed(partial(zeros, len(_weight(layer))), slice(None), None))
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except Exception:
        return False
    finally:
        for name, layer in linears.items():
            model.set_submodule(name, layer)
    return True


def _is_hooked(module: nn.Module) -> bool:
    """Our forward pass would skip the app's hooks, and accelerate's. transformers' own only collect outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return hasattr(module, "_hf_hook") or not all(
        getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks
    )
