"""What a guard needs from whatever runs its model, and what all engines do alike."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.chat.options import Options
from guardrail.enforcement.draft import Draft
from guardrail.enforcement.readings import Reading
from guardrail.engines.identity import fingerprint
from guardrail.engines.renderer import Passage, Renderer
from guardrail.engines.windows import Window, plan
from guardrail.latent.tap import Control
from guardrail.worker import Worker, after_fork, give_up_cores

T = TypeVar("T")
End = Callable[[Exception | None], None]
Feed = Callable[[list[int], int], list[Reading]]
"""Reads tokens from a position on. Those before it are the same as in the last call."""


class Engine(ABC):
    """Runs on one thread of its own, one step at a time."""

    device: str
    depth: int
    context: int
    cache_tokens: int = sys.maxsize
    """The longest request that fits the KV cache's budget."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, worker: Worker) -> None:
        self.renderer = Renderer(tokenizer)
        self.name: str = model.name_or_path or type(model).__name__
        self.fingerprint = fingerprint(model, self.renderer)
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.vocabulary: int = model.config.get_text_config().vocab_size
        config = model.generation_config
        ends = config.eos_token_id
        self.end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        temperature = 1.0 if config.temperature is None else config.temperature
        self.defaults = Options(
            temperature=temperature if config.do_sample else 0,
            top_p=config.top_p,
            top_k=config.top_k,
            repetition_penalty=config.repetition_penalty,
        )
        self._controls: Sequence[Control] = ()
        self._worker = worker
        self._stepping = False
        after_fork(self._forked)

    @abstractmethod
    def arm(self, controls: Sequence[Control]) -> None:
        """Sets the policies that the engine reads and steers for."""

    def run(self, job: Callable[[], T]) -> Future[T]:
        """Runs `job` on the engine's thread, between two steps."""
        if not self._worker.current:
            give_up_cores()
        return self._worker.submit(job)

    def start(self, draft: Draft, wanted: Callable[[], bool], end: End) -> None:
        """Writes `draft` for as long as it is `wanted`, then calls `end`. Call this from `run`."""
        self._add(draft, wanted, end)
        if not self._stepping:
            self._stepping = True
            self._worker.submit(self._keep_stepping)

    def measure(self, passages: Sequence[Passage], require_wanted: Callable[[], object] = bool) -> list[list[Reading]]:
        """Each policy's reading of each passage, unsteered. Generation goes on between the batches."""
        parts: list[dict[int, list[Reading]]] = [{} for _ in passages]
        for windows in plan(passages, self.context) if self._controls else ():
            require_wanted()
            job = partial(self._measure, windows)
            for window, readings in zip(
                windows, job() if self._worker.current else self.run(job).result(), strict=True
            ):
                parts[window.owner][window.start] = readings
        ordered = ([part[start] for start in sorted(part)] for part in parts)
        return [[Reading.join(reading) for reading in zip(*windows, strict=True)] for windows in ordered]

    @abstractmethod
    def feeder(self, longest: int) -> Feed:
        """Reads one growing text of up to `longest` tokens. Call the result from `run`."""

    @abstractmethod
    def surprise(self, passages: Sequence[Passage], gates: Sequence[Sequence[float]]) -> list[float]:
        """Each passage's negative log-likelihood after its frame, with a gate for each policy. Call this from `run`."""

    @property
    def alive(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """Stops whatever the engine runs outside this process."""

    def _forked(self) -> None:
        """Runs in a child process, which leaves the requests in flight to its parent."""
        self._stepping = False

    def _keep_stepping(self) -> None:
        self._stepping = self._step()
        if self._stepping:
            self._worker.submit(self._keep_stepping)
        else:
            give_up_cores()

    @abstractmethod
    def _add(self, draft: Draft, wanted: Callable[[], bool], end: End) -> None: ...

    @abstractmethod
    def _step(self) -> bool:
        """Never raises: a failure goes to the requests. True while there are any."""

    @abstractmethod
    def _measure(self, windows: list[Window]) -> list[list[Reading]]: ...
