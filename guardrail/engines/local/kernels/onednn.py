"""oneDNN's products, for fp32 weights and, on a CPU with bf16 instructions, for bf16 weights."""

import platform
from collections.abc import Sequence

import torch
from torch import Tensor

from guardrail.engines.local.kernels.pages import use_huge_pages
from guardrail.engines.local.kernels.plain import Product

_ROWS_HINT = 16


def available() -> bool:
    return bool(torch.backends.mkldnn.is_available())


def has_native_bf16() -> bool:
    """oneDNN obeys ONEDNN_MAX_CPU_ISA, but also claims bf16 on x86 CPUs where it only emulates it."""
    emulated = platform.machine() in ("x86_64", "AMD64") and not torch.cpu._is_avx512_bf16_supported()
    return available() and torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def kernel(weights: Sequence[Tensor]) -> Product:
    """Lays the weights out once, where a plain product would do that at every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(torch.cat(list(weights)), _ROWS_HINT)
    use_huge_pages(torch.ops.mkldnn.data_ptr(packed), torch.ops.mkldnn._nbytes(packed))
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda hidden: product(hidden, packed, None, "none", [], "")
