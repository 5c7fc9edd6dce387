"""All of a guard's probes as one, so that a pass costs one product and one transfer however many policies read it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from guardrail.latent.maths import Probe, misalignment


class ProbeBank:
    """`readers` are each policy's layers and probe. Those that standardise a layer alike share a slot."""

    def __init__(self, readers: Sequence[tuple[Sequence[int], Probe]]) -> None:
        slots: list[tuple[int, Probe]] = []
        places = [[_place(slots, layer, probe[n]) for n, layer in enumerate(layers)] for layers, probe in readers]
        most = max((own.directions.shape[-1] for _, own in slots), default=0)
        self._layers, self.width = [layer for layer, _ in slots], len(slots) * most
        self.columns = [
            np.array([slot * most + first for slot, first in own])[:, None] + np.arange(probe.directions.shape[-1])
            for own, (_, probe) in zip(places, readers, strict=True)
        ]
        """By policy, where its [layers, directions] lie among the cosines."""
        if slots:
            self._probe = Probe(
                torch.stack([own.mean for _, own in slots]),
                torch.stack([own.scale for _, own in slots]),
                torch.stack([pad(own.directions, (0, most - own.directions.shape[-1])) for _, own in slots]),
            )

    def cosines(self, states: Mapping[int, Tensor]) -> Tensor:
        """[rows, tokens, self.width], from the states [rows, tokens, width] of each layer."""
        stacked = torch.stack([states[layer].to(self._probe.mean.device) for layer in self._layers])
        cosines = misalignment(stacked.flatten(1, 2), self._probe)
        return cosines.transpose(0, 1).reshape(*stacked.shape[1:3], self.width)


def _place(slots: list[tuple[int, Probe]], layer: int, probe: Probe) -> tuple[int, int]:
    """Adds one layer's probe, and gives its slot and its first column there."""
    for index, (taken, other) in enumerate(slots):
        if taken == layer and other.mean.equal(probe.mean) and other.scale.equal(probe.scale):
            slots[index] = layer, Probe(other.mean, other.scale, torch.cat([other.directions, probe.directions], -1))
            return index, other.directions.shape[-1]
    slots.append((layer, probe))
    return len(slots) - 1, 0
