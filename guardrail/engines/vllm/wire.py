"""What passes between the guard and vLLM's worker processes. It is all plain data."""

import base64
from typing import Any, NamedTuple

from safetensors.torch import load, save

from guardrail.latent.maths import Probe
from guardrail.latent.tap import Control

Gates = list[tuple[int, list[float]]]
"""Each policy's gate from a position on, in order of position. Before the first, all are shut."""


class Plan(NamedTuple):
    """What one request needs of the next step."""

    gates: Gates
    bias: list[tuple[int, float]]
    """Tokens, and what to add to their logits."""


class Span(NamedTuple):
    """The tokens that a step fed for one request. Spans lie end to end, in the order of the step's tokens."""

    request: str
    position: int
    length: int


def encode(control: Control) -> dict[str, Any]:
    tensors = {**vars(control.probe), **{str(layer): vector for layer, vector in control.vectors.items()}}
    saved = save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})
    settings = {"layers": list(control.layers), "steered": list(control.vectors)}
    return settings | {"gate": control.gate, "strength": control.strength, "tensors": base64.b64encode(saved).decode()}


def decode(encoded: dict[str, Any]) -> Control:
    tensors = load(base64.b64decode(encoded["tensors"]))
    probe = Probe(tensors["mean"], tensors["scale"], tensors["directions"])
    vectors = {layer: tensors[str(layer)] for layer in encoded["steered"]}
    return Control(tuple(encoded["layers"]), probe, vectors, encoded["gate"], encoded["strength"])
