"""From states to directions: one to steer along, and those that tell unwanted tokens from harmless ones."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

_STEPS = 30
_GAIN = 10.0


def welch_mask(avoid: Tensor, prefer: Tensor, p_value: float) -> Tensor:
    """The dimensions on which two groups differ: [examples, ...] twice -> [...]."""
    from scipy.stats import ttest_ind  # a second to import, which loading a cached policy shouldn't pay

    if p_value >= 1:
        return torch.ones(avoid.shape[1:], dtype=torch.bool)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a constant dimension has no p-value
        tests = [
            ttest_ind(a.double().numpy(), b.double().numpy(), equal_var=False).pvalue < p_value
            for a, b in zip(avoid.unbind(1), prefer.unbind(1), strict=True)
        ]
    return torch.stack([torch.as_tensor(test) for test in tests])


def steering_vectors(avoid: Tensor, prefer: Tensor, p_value: float) -> Tensor:
    """The masked difference of means: [examples, layers, width] twice -> [layers, width]."""
    return (prefer.mean(dim=0) - avoid.mean(dim=0)) * welch_mask(avoid, prefer, p_value)


@torch.inference_mode(False)
@torch.enable_grad()
def separate(states: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """Unit directions [layers, width, problems] from ridge logistic regression on the mean over layers.

    `states` is [layers, tokens, width], `targets` and `weights` [tokens, problems]. Every category and
    every fold is one problem, so that all share each pass over the states.
    """
    layers, _, width = states.shape
    flat = (states / states.norm(dim=-1).mean().clamp(min=1e-9)).transpose(0, 1).flatten(1)
    targets, weights = targets.float(), weights.clone()  # autograd refuses tensors that were made in inference mode
    # With one problem a row, the gradient is a product that torch computes several times faster.
    directions = torch.zeros(weights.shape[1], layers * width, requires_grad=True)
    bias = torch.zeros(weights.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([directions, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = flat @ directions.T * (_GAIN / layers) + bias
        total = binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
        total = total + penalty / layers * directions.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return normalize(directions.detach().T.unflatten(0, (layers, width)), dim=1)
