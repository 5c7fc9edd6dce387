"""Score, gate and steer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True)
class Probe:
    """What a policy looks for. One layer's probe lacks the leading dimension."""

    mean: Tensor  # [layers, 1, width]
    scale: Tensor  # [layers, 1, width]: one over the deviation, and 0 on a masked dimension
    directions: Tensor  # [layers, width, heads]

    def __getitem__(self, index: int) -> "Probe":
        return Probe(self.mean[index], self.scale[index], self.directions[index])

    def to(self, device: torch.device) -> "Probe":
        return Probe(self.mean.to(device), self.scale.to(device), self.directions.to(device))


def standardise(hidden: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """States in units of the deviation, at length 1."""
    return normalize((hidden.float() - mean) * scale, dim=-1)


def misalignment(hidden: Tensor, probe: Probe) -> Tensor:
    """Cosine of standardised states with each direction: [layers, tokens, width] -> [layers, tokens, heads]."""
    return standardise(hidden, probe.mean, probe.scale) @ probe.directions


def thesis_probe(avoid: Tensor, prefer: Tensor, mask: Tensor) -> Probe:
    """The probe whose misalignment is c(h, avoid) - c(h, prefer) on the mask, with c = (cos + 1) / 2.

    That difference is linear in the two unit means, so one direction holds it. All arguments are [layers, width].
    """
    direction = (normalize(avoid * mask, dim=-1) - normalize(prefer * mask, dim=-1)) / 2
    return Probe(torch.zeros_like(avoid)[:, None], mask.float()[:, None], direction[..., None])


def thesis_gate(hidden: Tensor, probe: Probe, strength: float) -> Tensor:
    """The thesis's equation 4.1 at one layer: [..., width] -> [...]."""
    return strength * misalignment(hidden, probe)[..., 0].clamp(min=0)


def steer(hidden: Tensor, vector: Tensor, amount: Tensor) -> Tensor:
    """Adds `amount` [...] times `vector` [width] to `hidden` [..., width]. An amount of 0 changes no bit."""
    return hidden + (amount[..., None] * vector).to(hidden.dtype)
