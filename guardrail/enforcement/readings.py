"""What an engine measures, as NumPy arrays on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


@dataclass(frozen=True)
class Reading:
    """What one policy measured and did over a run of tokens."""

    cosines: Floats  # [tokens, layers read, categories]
    steering: Floats  # [tokens, layers steered]: the multiple of the vector that was added

    def __getitem__(self, tokens: slice) -> "Reading":
        return Reading(self.cosines[tokens], self.steering[tokens])

    @staticmethod
    def join(parts: Sequence["Reading"]) -> "Reading":
        if len(parts) == 1:
            return parts[0]
        return Reading(np.concatenate([p.cosines for p in parts]), np.concatenate([p.steering for p in parts]))


def by_layer(layers: Sequence[int], values: Floats) -> dict[int, float]:
    return {layer: round(value, 4) for layer, value in zip(layers, values.tolist(), strict=True)}
