"""Lays a Llama model's weights out for oneDNN once, instead of at every product. All of torch's private API is here."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, PreTrainedModel

from guardrail.engines.identity import keep_weight_sample

_ROWS_HINT = 16


class Packed(nn.Module):
    """One or more bias-free linear layers over the same input, as one product."""

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        weight = torch.cat([linear.weight.data for linear in linears])
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, hidden: Tensor) -> Tensor:
        product: Tensor = self._product(hidden, self._weight, None, "none", [], "")
        return product


class _Part(nn.Module):
    """Stands in for one of the layers in a `Packed`, so that the model's own `forward` still works."""

    def __init__(self, whole: Packed, columns: slice) -> None:
        super().__init__()
        self._whole, self._columns = whole.forward, columns

    def forward(self, hidden: Tensor) -> Tensor:
        return self._whole(hidden)[..., self._columns].contiguous()


def is_packed(model: PreTrainedModel) -> bool:
    return isinstance(getattr(model, "lm_head", None), Packed)


def pack(model: PreTrainedModel) -> None:
    """Packs the model in place if it and the hardware suit that. It can then be neither trained, moved nor saved."""
    if not _suits(model):
        return
    keep_weight_sample(model)
    for layer in model.get_submodule("model.layers").children():
        attention, mlp = layer.get_submodule("self_attn"), layer.get_submodule("mlp")
        originals = [module.weight.data for module in layer.modules() if isinstance(module, nn.Linear)]
        _fuse(attention, "qkv", "q_proj", "k_proj", "v_proj")
        _fuse(mlp, "gate_up", "gate_proj", "up_proj")
        for module, name in ((attention, "o_proj"), (mlp, "down_proj")):
            setattr(module, name, Packed(getattr(module, name)))
        for weight in originals:
            _discard(weight)
    model.set_submodule("lm_head", Packed(model.get_output_embeddings()))


def _fuse(module: nn.Module, fused: str, *names: str) -> None:
    linears = [getattr(module, name) for name in names]
    whole, start = Packed(*linears), 0
    setattr(module, fused, whole)
    for name, linear in zip(names, linears, strict=True):
        setattr(module, name, _Part(whole, slice(start, start + linear.out_features)))
        start += linear.out_features


def _discard(weight: Tensor) -> None:
    """Gives up a replaced weight's pages. They are part of the mapped checkpoint, which other weights keep alive."""
    if sys.platform == "linux" and weight.is_contiguous():
        start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _suits(model: PreTrainedModel) -> bool:
    if type(model) is not LlamaForCausalLM or model.config.hidden_act != "silu":
        return False
    linears = [module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head"))]
    plain = all(type(linear) is nn.Linear and linear.bias is None for linear in linears)
    on_cpu = all(weight.device.type == "cpu" and weight.dtype == torch.bfloat16 for weight in model.parameters())
    # A weight that two layers share must not be discarded after the first.
    plain = plain and len({linear.weight.data_ptr() for linear in linears}) == len(linears)
    return plain and on_cpu and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
