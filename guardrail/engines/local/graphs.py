"""Decoding steps as CUDA graphs over a static cache, with scoring and steering inside them."""

import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from guardrail.enforcement.readings import Reading
from guardrail.engines.local.cache import RowCache, Shape
from guardrail.engines.local.llama import LlamaRunner
from guardrail.engines.local.runner import Runner
from guardrail.latent.bank import ProbeBank
from guardrail.latent.tap import Control, Tap

Step = Callable[[], tuple[Tensor, Tensor]]
"""Gives logits, and what a tap measured."""

_NARROWEST = 256
_capturing = threading.Lock()  # torch allows a process one capture at a time


def can_capture(runner: Runner) -> bool:
    """Only our own forward pass is known never to wait for the host."""
    return isinstance(runner, LlamaRunner) and runner.device.type == "cuda"


@dataclass(frozen=True)
class _Graph:
    inputs: tuple[Tensor, Tensor, Tensor]  # tokens, positions, gates
    tap: Tap
    step: Step  # keeps alive the tensors that the graph reads
    replay: Step


class StaticCache(RowCache):
    """A KV cache with one graph for each power of two of rows and of columns. Padding writes into unused rows."""

    def __init__(self, runner: Runner, controls: Sequence[Control], bank: ProbeBank) -> None:
        super().__init__()
        self._runner, self._controls, self._bank = runner, controls, bank
        self._graphs: dict[Shape, _Graph] = {}

    def shape(self, rows: int, width: int) -> Shape:
        return 1 << (rows - 1).bit_length(), max(1 << (width - 1).bit_length(), _NARROWEST)

    def step(
        self, tokens: Sequence[int], positions: Sequence[int], gates: Sequence[Sequence[float]]
    ) -> list[tuple[Tensor, list[Reading]]]:
        """Feeds one token in each of the cache's rows, and gives each row's logits and readings."""
        rows, width = self.shape(len(tokens), max(positions) + 1)
        for layer in self.stores:
            self.reserve(layer, rows, width)
        spare = [0] * (rows - len(tokens))
        by_row = torch.tensor([*gates, *[[0.0] * len(self._controls)] * len(spare)])
        given = torch.tensor([*tokens, *spare])[:, None], torch.tensor([*positions, *spare])[:, None], by_row
        if (rows, width) not in self._graphs:
            self._graphs[rows, width] = self._record(width, *given)
        graph = self._graphs[rows, width]
        for buffer, values in zip(graph.inputs, given, strict=True):
            buffer.copy_(values)
        logits, measured = graph.replay()
        readings = graph.tap.split(measured.cpu().numpy().copy(), self._bank)
        return list(zip(logits[: len(tokens)].to("cpu", copy=True), readings, strict=False))

    def _resize(self, stores: list[Tensor], rows: int, width: int) -> None:
        self._graphs.clear()  # they hold the old addresses
        super()._resize(stores, rows, width)

    def _record(self, width: int, *given: Tensor) -> _Graph:
        tokens, positions, gates = (values.to(self._runner.device, copy=True) for values in given)
        keep = torch.zeros(1, dtype=torch.long, device=self._runner.device)
        tap = Tap(self._controls, {n: gates[:, n, None] for n, control in enumerate(self._controls) if control.vectors})

        cache = weakref.proxy(self)  # a cycle would keep the cache's memory until the garbage collector runs

        def step() -> tuple[Tensor, Tensor]:
            cache.aim(0, positions, width)
            logits = cache._runner.forward(tokens, positions, cache, tap.layers, tap, keep)
            return logits.float(), tap.measure(len(tokens), cache._bank)

        return _Graph((tokens, positions, gates), tap, step, _captured(step, tokens.device) if tokens.is_cuda else step)


def _captured(step: Step, device: torch.device) -> Step:
    """The step as a graph, if that repeats its results. A step may run twice: it only overwrites its own column."""
    expected, graph, stream = step(), torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    try:
        with (
            _capturing,
            torch.cuda.device(device),
            # After a failed capture, torch leaves the thread on the side stream. This brings it back.
            torch.cuda.stream(torch.cuda.current_stream(device)),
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
