"""Reads and steers the residual stream during one forward pass, for every policy at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guardrail.enforcement.readings import Floats, Reading
from guardrail.latent.bank import ProbeBank
from guardrail.latent.maths import Probe, steer, thesis_gate


@dataclass(frozen=True)
class Control:
    """The tensors of one policy."""

    layers: tuple[int, ...]
    probe: Probe
    vectors: dict[int, Tensor]  # by steered layer
    gate: str
    strength: float

    @property
    def steers_prompt(self) -> bool:
        """The calibrated gate leaves what comes before the prompt's last token alone."""
        return self.gate != "calibrated"

    def to(self, device: torch.device) -> "Control":
        vectors = {layer: vector.to(device) for layer, vector in self.vectors.items()}
        return replace(self, probe=self.probe.to(device), vectors=vectors)


class Tap:
    """`gates` maps a policy's index to its gate [rows, tokens]; policies without an entry only read."""

    def __init__(self, controls: Sequence[Control], gates: dict[int, Tensor]) -> None:
        self._controls = controls
        self._gates = gates
        self.states: dict[int, Tensor] = {}
        self.amounts: dict[tuple[int, int], Tensor] = {}  # by policy and layer
        self.layers = {layer for control in controls for layer in control.layers}
        self.layers.update(layer for index in gates for layer in controls[index].vectors)

    @staticmethod
    def gated(
        controls: Sequence[Control], gates: Sequence[Sequence[float]], positions: Tensor, firsts: Sequence[int]
    ) -> "Tap":
        """`gates` is by row, then by policy. A row's `first` is its prompt's last token."""
        masks = {}
        for index, by_row in enumerate(zip(*gates, strict=True)):
            if any(by_row):
                starts = torch.tensor(firsts) * (not controls[index].steers_prompt)
                masks[index] = torch.tensor(by_row)[:, None] * (positions >= starts[:, None])
        return Tap(controls, masks)

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        self._keep(self.states, layer, entering := hidden)
        for index, gate in self._gates.items():
            control = self._controls[index]
            if layer in control.vectors:
                strength: Tensor | float = control.strength
                if control.gate == "thesis":
                    probe = control.probe[control.layers.index(layer)].to(hidden.device)
                    strength = thesis_gate(entering, probe, control.strength)
                amount = gate[:, : hidden.shape[1]].to(hidden.device) * strength
                self._keep(self.amounts, (index, layer), amount)
                hidden = steer(hidden, control.vectors[layer].to(hidden.device), amount)
        return hidden

    def readings(self, rows: int, bank: ProbeBank) -> list[list[Reading]]:
        """By row, then by policy. `bank` holds the probes of this tap's controls."""
        return self.split(self.measure(rows, bank).cpu().numpy(), bank)

    def measure(self, rows: int, bank: ProbeBank) -> Tensor:
        """The last pass's cosines and amounts in one tensor [rows, tokens, columns], still on the device."""
        if not self._controls:
            return torch.zeros(rows, 0, 0)
        cosines = bank.cosines(self.states)
        amounts = [self.amounts[n, layer] for n in self._gates for layer in self._controls[n].vectors]
        return torch.cat([cosines, *(amount.to(cosines.device)[..., None] for amount in amounts)], -1)

    def split(self, measured: Floats, bank: ProbeBank) -> list[list[Reading]]:
        """What `measure` gave, by row and then by policy."""
        by_policy, start = [], bank.width
        for index, (control, columns) in enumerate(zip(self._controls, bank.columns, strict=True)):
            if index in self._gates:
                steering = measured[..., start : start + len(control.vectors)]
                start += len(control.vectors)
            else:
                steering = np.zeros((*measured.shape[:2], len(control.vectors)), np.float32)
            by_policy.append((measured[..., columns], steering))
        return [[Reading(cosines[n], steering[n]) for cosines, steering in by_policy] for n in range(len(measured))]

    def _keep(self, store: dict[Any, Tensor], key: object, value: Tensor) -> None:
        store[key] = value
