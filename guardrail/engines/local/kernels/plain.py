"""Products in torch's public API, which work wherever torch does."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from guardrail.engines.local.kernels.pages import use_huge_pages

Product = Callable[[Tensor], Tensor]
"""[..., inputs] -> [..., outputs], in the precision of its argument."""
Kernel = Callable[[Sequence[Tensor]], Product]
"""Takes weights [outputs, inputs]. The outputs of the product are theirs, side by side."""

_SLAB = 2**21  # weights that are widened at a time, so that they stay in the CPU's cache
_scratch = threading.local()


def fused(weights: Sequence[Tensor]) -> Product:
    return partial(linear, weight=torch.cat(list(weights)))


def widened(weights: Sequence[Tensor]) -> Product:
    """Keeps the weights as they are, and multiplies in fp32."""
    weight = torch.cat(list(weights))
    use_huge_pages(weight.data_ptr(), weight.nbytes)
    return partial(widened_linear, weight=weight)


def widened_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Converts one slab of the weights at a time, in one buffer: fresh memory would cost more than the product."""
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(_SLAB)
    wide, slabs = hidden.float(), weight.split(_SLAB // weight.shape[1])
    product = torch.cat([linear(wide, _scratch.buffer[: s.numel()].view(s.shape).copy_(s)) for s in slabs], -1)
    return (product if bias is None else product + bias).to(hidden.dtype)


class Widening(TorchFunctionMode):
    """Computes this thread's 16-bit products in fp32 and rounds the results, without changing the model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is linear and not kwargs and _is_narrow(args[1]):
            return widened_linear(*args)
        if func in (scaled_dot_product_attention, torch.matmul, torch.addmm) and args and _is_narrow(args[0]):
            return func(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()}).to(args[0].dtype)
        return func(*args, **kwargs)


def _is_narrow(value: Any) -> bool:
    return type(value) in (Tensor, Parameter) and value.is_cpu and value.dtype in (torch.bfloat16, torch.float16)


def _wide(value: Any) -> Any:
    return value.float() if _is_narrow(value) else value
