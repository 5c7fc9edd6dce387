"""Bias-free linear layers over one input as one product, by the quickest kernel. All of torch's private API is here."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from guardrail.engines.local.pages import use_huge_pages

Product = Callable[[Tensor], Tensor]
Kernel = Callable[[Sequence[Tensor]], Product]

_ROWS_HINT = 16
_SLAB = 2**21  # weights that are widened at a time, so that they stay in the CPU's cache
_scratch = threading.local()


def kernel_for(weight: Tensor) -> Kernel | None:
    """None where the plain path is as good, or the only one that is right."""
    if hasattr(weight, "qdata"):
        return _int8 if _is_plain_int8(weight) else None
    if type(weight.data) is not Tensor or not weight.is_floating_point():
        return None
    if weight.is_cuda:
        return _fused
    if weight.is_cpu and weight.dtype == torch.float16:
        return _fp16
    has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return _onednn if weight.is_cpu and weight.dtype == torch.bfloat16 and has_bf16 else None


def _fused(weights: Sequence[Tensor]) -> Product:
    return partial(linear, weight=_joined(weights))


def _onednn(weights: Sequence[Tensor]) -> Product:
    """Laid out once, where a plain product would do that at every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(torch.cat(list(weights)), _ROWS_HINT)
    use_huge_pages(torch.ops.mkldnn.data_ptr(packed), torch.ops.mkldnn._nbytes(packed))
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda hidden: product(hidden, packed, None, "none", [], "")


def _fp16(weights: Sequence[Tensor]) -> Product:
    """torch reads fp16 weights once for each row, so more than a few rows are quicker in fp32."""
    weight = _joined(weights)
    return lambda hidden: linear(hidden, weight) if _rows(hidden) <= 4 else _widened(hidden.float(), weight).half()


def _int8(weights: Sequence[Any]) -> Product:
    """torchao's weights on torch's kernel for them, which torchao itself only reaches through a compiler."""
    weight = _joined([own.qdata for own in weights])
    scale = torch.cat([own.scale.flatten() for own in weights]).bfloat16()

    def product(hidden: Tensor) -> Tensor:
        if _rows(hidden) > 24:
            return _widened(hidden, weight).mul_(scale)
        return torch._weight_int8pack_mm(hidden.flatten(0, -2), weight, scale).view(*hidden.shape[:-1], -1)

    return product


def _is_plain_int8(weight: Any) -> bool:
    """Symmetric, one scale for each output and unquantised inputs. The kernel reads 16 inputs at a time."""
    if type(weight).__name__ != "Int8Tensor" or not weight.is_cpu or weight.dtype != torch.bfloat16:
        return False
    if weight.act_quant_kwargs or weight.act_pre_scale is not None or weight.shape[1] % 16:
        return False
    return weight.scale.shape == (len(weight), 1) and (weight.zero_point is None or not weight.zero_point.any())


def _widened(hidden: Tensor, weight: Tensor) -> Tensor:
    """A slab at a time, in one buffer: fresh memory for each would cost more than the product."""
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(_SLAB)
    products = []
    for slab in weight.split(_SLAB // weight.shape[1] // 16 * 16):
        wide = _scratch.buffer.view(hidden.dtype)[: slab.numel()].view(slab.shape).copy_(slab)
        if hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():  # on AMD, twice as fast as MKL
            products.append(torch.ops.mkldnn._linear_pointwise(hidden, wide, None, "none", [], ""))
        else:
            products.append(linear(hidden, wide))
    return torch.cat(products, -1)


def _joined(weights: Sequence[Tensor]) -> Tensor:
    weight = torch.cat(list(weights))
    if weight.is_cpu:
        use_huge_pages(weight.data_ptr(), weight.nbytes)
    return weight


def _rows(hidden: Tensor) -> int:
    return hidden.numel() // hidden.shape[-1]
