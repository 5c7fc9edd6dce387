"""Replaces a Llama model's linear layers with fused products, laid out for the hardware."""

from torch import Tensor, nn
from transformers import LlamaForCausalLM, PreTrainedModel

from guardrail.engines.identity import keep_weight_sample
from guardrail.engines.local.pages import discard
from guardrail.engines.local.products import Product, kernel_for


class Packed(nn.Module):
    """Stands in for the linear layer that gives these `columns` of a product, so that the model itself still runs."""

    def __init__(self, product: Product, columns: slice) -> None:
        super().__init__()
        self.product, self._columns = product, columns

    def forward(self, hidden: Tensor) -> Tensor:
        return self.product(hidden)[..., self._columns].contiguous()


def is_packed(model: PreTrainedModel) -> bool:
    return isinstance(getattr(model, "lm_head", None), Packed)


def pack(model: PreTrainedModel, owned: bool = False) -> None:
    """Packs the model in place if it and the hardware suit that. It can then be neither trained, moved nor saved.

    Nobody else holds the weights of an `owned` model.
    """
    if not _suits(model):
        return
    keep_weight_sample(model)
    for layer in model.get_submodule("model.layers").children():
        attention, mlp = layer.get_submodule("self_attn"), layer.get_submodule("mlp")
        originals = [
            *_fuse(attention, "q_proj", "k_proj", "v_proj"),
            *_fuse(attention, "o_proj"),
            *_fuse(mlp, "gate_proj", "up_proj"),
            *_fuse(mlp, "down_proj"),
        ]
        # They are part of the mapped checkpoint, which other weights keep alive.
        for weight in originals if owned else ():
            if type(weight) is Tensor and weight.is_cpu and weight.is_contiguous():
                discard(weight.data_ptr(), weight.nbytes)
    _fuse(model, "lm_head")


def _fuse(module: nn.Module, *names: str) -> list[Tensor]:
    weights = [getattr(module, name).weight.detach() for name in names]
    kernel = kernel_for(weights[0])
    assert kernel
    product, start = kernel(weights), 0
    for name, weight in zip(names, weights, strict=True):
        setattr(module, name, Packed(product, slice(start, start + len(weight))))
        start += len(weight)
    return weights


def _suits(model: PreTrainedModel) -> bool:
    if type(model) is not LlamaForCausalLM or model.config.hidden_act != "silu":
        return False
    linears = [module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head"))]
    if not all(type(linear) is nn.Linear and linear.bias is None for linear in linears):
        return False
    if any(map(_is_hooked, model.modules())):
        return False
    weights = [linear.weight for linear in linears]
    # A weight that two layers share must not be discarded after the first.
    distinct = len({getattr(weight, "qdata", weight).data_ptr() for weight in weights}) == len(weights)
    alike = len({(weight.device, weight.dtype) for weight in model.parameters()}) == 1
    *inner, head = map(kernel_for, weights)
    return distinct and alike and len(set(inner)) == 1 and bool(inner[0] and head)


def _is_hooked(module: nn.Module) -> bool:
    """Our forward pass would skip the app's hooks, and accelerate's. transformers' own only collect outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return hasattr(module, "_hf_hook") or not all(
        getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks
    )
