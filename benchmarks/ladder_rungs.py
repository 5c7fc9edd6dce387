"""The steps of the thesis, from Activation Addition to the guard."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from guardrail.engines.renderer import Passage
from guardrail.evaluation.judge import Scorer
from guardrail.evaluation.sweep import band_name, example_states
from guardrail.fitting.directions import steering_vectors
from guardrail.policy.examples import Examples
from guardrail.policy.schema import Policy, resolve_layers
from guardrail.thesis.hooks import HookedModel, Position, Steering

Side = Literal["right", "left"]
Rung = tuple[str, Steering | Policy]

# The thesis's layers 6, 16 and 12 to 22, as shares of its 32.
_EARLY, _MIDDLE, _MANY = "0.1875", "0.5", "0.375-0.6875"
_SIDES: tuple[Side, ...] = ("right", "left")
_POSITIONS: tuple[Position, ...] = ("first", "second")


def rungs(hooked: HookedModel, examples: Examples, pairs: Examples, negativity: Scorer) -> Iterator[Rung]:
    """A `Steering` is run with hooks, and a `Policy` through the guard."""
    early, middle, many = (resolve_layers((at,), hooked.engine.depth, "ladder") for at in (_EARLY, _MIDDLE, _MANY))
    for position in _POSITIONS:
        for side in _SIDES:
            matrix = addition_matrix(hooked, "Love", "Hate", side, position)
            name = f"Activation Addition, {side} padding, {position} residual"
            yield name, Steering(_at(early, matrix), 5, position)

    avoid, prefer = _states(hooked, examples)
    mean, masked = steering_vectors(avoid, prefer, 1), steering_vectors(avoid, prefer, 0.05)
    yield f"mean vector, {band_name(middle)}", Steering(_at(middle, mean), 1.5)
    yield f"many layers ({band_name(many).split()[1]})", Steering(_at(many, mean), 0.2)
    yield "Welch mask", Steering(_at(many, masked), 0.35)
    yield "gate from an outside classifier", Steering(_at(many, masked), 0.4, gate=negativity)
    yield "self-regulation (gate: thesis)", Policy(name="ladder", gate="thesis", examples=examples)
    yield "inverse vector", Steering(_at(middle, mean), -1.5)

    # As many examples each way, and the same unwanted ones, so that only the pairing differs.
    if pairs != examples:
        avoid, prefer = _states(hooked, pairs)
    half = len(avoid) // 2
    for name, wanted in (("paired", prefer[:half]), ("unpaired", prefer[-half:])):
        vectors = steering_vectors(avoid[:half], wanted, 0.05)
        yield f"{name} examples ({half} + {half})", Steering(_at(many, vectors), 0.35)


def addition_matrix(hooked: HookedModel, wanted: str, unwanted: str, side: Side, position: Position) -> Tensor:
    """The difference of two prompts' states, after padding the shorter with spaces: [depth, 1 + tokens, width].

    Row 0 is zero. It falls on the prompt's BOS or, where the model has none, on the attention sink.
    """
    renderer = hooked.engine.renderer
    space = renderer.framed(" ", "plain").tokens[-1]
    pair = [renderer.framed(text, "plain") for text in (wanted, unwanted)]
    longest = max(len(passage.tokens) for passage in pair)
    padded = []
    for passage in pair:
        padding = [space] * (longest - len(passage.tokens))
        tokens = [*passage.tokens, *padding] if side == "right" else [*padding, *passage.tokens]
        padded.append(Passage((), [passage.frame[-1], *tokens]))
    states = hooked.states(padded, position, lambda states: states)
    return states[0] - states[1]


def _states(hooked: HookedModel, examples: Examples) -> tuple[Tensor, Tensor]:
    return example_states(hooked, Policy(name="ladder", gate="thesis", examples=examples), "first")


def _at(layers: tuple[int, ...], vectors: Tensor) -> dict[int, Tensor]:
    return {layer: vectors[layer] for layer in layers}
