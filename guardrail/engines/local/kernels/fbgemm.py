"""FBGEMM's products, which read fp16 or int8 weights and give fp32 results.

torch plans to remove its `quantized` operators. Without them, `plain.widened` takes the place of both.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from guardrail.engines.local.kernels.plain import Product, widened

# fp16 holds a bf16 weight exactly from 2^-17 to 65,504, and a smaller one to within 2^-25.
# That error is only negligible beside a weight of at least this size.
_SMALLEST_PEAK = 2**-8
_LARGEST_PEAK = torch.finfo(torch.float16).max
_LARGEST_DIGIT = 63  # with more than 7 bits, FBGEMM's sums overflow on AVX2


def available() -> bool:
    engine = torch.backends.quantized.engine
    return engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


def kernel(weights: Sequence[Tensor]) -> Product:
    if not all(map(_fits_fp16, weights)):
        return widened(weights)
    packed = torch.ops.quantized.linear_prepack_fp16(torch.cat(list(weights)).float(), None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # its Python wrapper searches every call's arguments

    def product(hidden: Tensor) -> Tensor:
        # Asking the packed weights whether they override torch's functions takes longer than a small product.
        with torch._C.DisableTorchFunction():
            narrow = hidden.dtype != torch.float32
            result: Tensor = multiply(hidden.float(), packed).to(hidden.dtype) if narrow else multiply(hidden, packed)
        return result

    return product


def int8_product(weight: Tensor, scales: Tensor) -> Product:
    """FBGEMM multiplies integers, so each input is written as two 7-bit digits, which go through as two rows.

    One digit would lose the small values beside an outlier. Each row has a unit of its own, and integer sums are
    exact, so a row's result doesn't depend on its batch.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
        quantised = torch._make_per_channel_quantized_tensor(
            weight, scales.double(), torch.zeros(len(weight)).long(), 0
        )
    packed = torch.ops.quantized.linear_prepack(quantised, None)
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default._op
    base = 2 * _LARGEST_DIGIT

    def product(hidden: Tensor) -> Tensor:
        unit = hidden.abs().amax(-1, keepdim=True).float().div_(_LARGEST_DIGIT).clamp_(min=1e-30)
        scaled = hidden / unit
        first = scaled.round()
        with torch._C.DisableTorchFunction():
            parts = multiply(torch.stack([first, scaled.sub_(first).mul_(base)]), 1.0, _LARGEST_DIGIT + 1, packed)
        return torch.add(parts[0], parts[1], alpha=1 / base).mul_(unit).to(hidden.dtype)

    return product


def _fits_fp16(weight: Tensor) -> bool:
    return weight.dtype == torch.float16 or _SMALLEST_PEAK <= float(weight.abs().max()) <= _LARGEST_PEAK
