"""Products with the weights that torchao has quantised to 8 bits."""

from collections.abc import Sequence
from typing import Any

import torch

from guardrail.engines.local.kernels import fbgemm
from guardrail.engines.local.kernels.plain import Product, widened


def suits(weight: Any) -> bool:
    """Whether the weight is symmetric, has one scale for each output, and takes unquantised inputs."""
    if type(weight).__name__ != "Int8Tensor" or not weight.is_cpu:
        return False
    if weight.act_quant_kwargs or weight.act_pre_scale is not None:
        return False
    return weight.scale.shape == (len(weight), 1) and (weight.zero_point is None or not weight.zero_point.any())


def kernel(weights: Sequence[Any]) -> Product:
    integers = [weight.qdata for weight in weights]
    scales = torch.cat([weight.scale.flatten() for weight in weights]).float()
    if fbgemm.available():
        return fbgemm.int8_product(torch.cat(integers), scales)
    unscaled = widened(integers)
    return lambda hidden: unscaled(hidden.float()).mul_(scales).to(hidden.dtype)
