"""Matrix products on the quickest kernel that the hardware has. All of torch's private API is in this package.

A kernel is a function that stores the weights of bias-free linear layers over one input, and returns their product.
"""

import torch
from torch import Tensor

from guardrail.engines.local.kernels import fbgemm, int8, onednn, plain
from guardrail.engines.local.kernels.plain import Kernel


def kernel_for(weight: Tensor) -> Kernel | None:
    """None for a device or a quantised format that only torch itself can handle."""
    if hasattr(weight, "qdata"):
        return int8.kernel if int8.suits(weight) else None
    if type(weight.data) is not Tensor or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    if not weight.is_cpu:
        return plain.fused if weight.is_cuda else None
    if computes_in(weight.dtype):
        return onednn.kernel if onednn.available() else None
    return fbgemm.kernel if fbgemm.available() else plain.widened


def computes_in(dtype: torch.dtype) -> bool:
    """Whether products in this precision are quick on this CPU. If not, they are computed in fp32."""
    return dtype != torch.float16 and (dtype != torch.bfloat16 or onednn.has_native_bf16())
