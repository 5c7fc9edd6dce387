"""Decoding steps as CUDA graphs over a static cache, with scoring and steering inside them."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.llama import LlamaRunner
from guardrail.engines.local.runner import Runner
from guardrail.latent.panel import Panel
from guardrail.latent.tap import Control, Reading, Tap

Step = Callable[[], tuple[Tensor, Tensor]]
"""Gives logits, and what a tap measured."""

_NARROWEST = 256


def wants_graphs(runner: Runner) -> bool:
    """Only our own forward pass is known never to wait for the host."""
    return isinstance(runner, LlamaRunner) and runner.device.type == "cuda"


class StaticCache(RowCache):
    """A graph holds the addresses of the stores, so they only move when they must grow, or have grown large."""

    def __init__(self, kept_tokens: int) -> None:
        super().__init__()
        self._kept_tokens = kept_tokens

    def footprint(self, rows: int, width: int) -> int:
        return math.prod(_shape(rows, width))

    def trim(self, rows: int, width: int) -> None:
        if any(keys.shape[0] * keys.shape[2] > self._kept_tokens for keys, _ in self.stores.values()):
            super().trim(rows, width)


@dataclass(frozen=True)
class _Graph:
    inputs: tuple[Tensor, Tensor, Tensor]  # tokens, positions, gates
    tap: Tap
    step: Step  # keeps alive the tensors that the graph reads
    replay: Step


class Graphs:
    """One graph for each power of two of rows and of columns. Spare rows write to column 0 of rows that nobody has."""

    def __init__(self, runner: Runner, controls: Sequence[Control], panel: Panel) -> None:
        self._runner, self._controls, self._panel = runner, controls, panel
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._layout: object = None

    def step(
        self, cache: RowCache, tokens: Sequence[int], positions: Sequence[int], gates: Sequence[Sequence[float]]
    ) -> list[tuple[Tensor, list[Reading]]]:
        """Feeds one token in each of the cache's rows, and gives each row's logits and readings."""
        rows, width = _shape(len(tokens), max(positions) + 1)
        layout = cache.reserve(rows, width)
        if layout != self._layout:
            self._graphs, self._layout = {}, layout
        spare = [0] * (rows - len(tokens))
        by_row = torch.tensor([*gates, *[[0.0] * len(self._controls)] * len(spare)])
        given = torch.tensor([*tokens, *spare])[:, None], torch.tensor([*positions, *spare])[:, None], by_row
        if (rows, width) not in self._graphs:
            self._graphs[rows, width] = self._record(cache, width, *given)
        graph = self._graphs[rows, width]
        for buffer, values in zip(graph.inputs, given, strict=True):
            buffer.copy_(values)
        logits, measured = graph.replay()
        readings = graph.tap.split(measured.cpu().numpy().copy(), self._panel)
        return list(zip(logits[: len(tokens)].to("cpu", copy=True), readings, strict=False))

    def _record(self, cache: RowCache, width: int, *given: Tensor) -> _Graph:
        tokens, positions, gates = (values.to(self._runner.device, copy=True) for values in given)
        keep = torch.zeros(1, dtype=torch.long, device=self._runner.device)
        tap = Tap(self._controls, {n: gates[:, n, None] for n, control in enumerate(self._controls) if control.vectors})

        def step() -> tuple[Tensor, Tensor]:
            cache.aim(0, positions, width)
            logits = self._runner.forward(tokens, positions, cache, tap.layers, tap, keep)
            return logits.float(), tap.measure(len(tokens), self._panel)

        return _Graph((tokens, positions, gates), tap, step, _captured(step, tokens.device) if tokens.is_cuda else step)


def _captured(step: Step, device: torch.device) -> Step:
    """The step as a graph, if that repeats its results. A step may run twice: it only overwrites its own column."""
    expected, graph, stream = step(), torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    try:
        with (
            torch.cuda.device(device),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            outputs = step()
        graph.replay()
        torch.testing.assert_close(outputs, expected, atol=0.02, rtol=0.02, equal_nan=True)
    except (RuntimeError, AssertionError) as error:
        logging.getLogger("guardrail").warning("decoding without a CUDA graph: %s", str(error).partition("\n")[0])
        return step

    def replay() -> tuple[Tensor, Tensor]:
        graph.replay()
        return outputs

    return replay


def _shape(rows: int, width: int) -> tuple[int, int]:
    return 1 << (rows - 1).bit_length(), max(1 << (width - 1).bit_length(), _NARROWEST)
