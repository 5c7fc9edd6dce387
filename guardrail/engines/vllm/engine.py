"""Runs a model on vLLM for a guard, in lock step, so that each token is judged before the next is fed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from guardrail.enforcement.draft import Draft
from guardrail.enforcement.readings import Reading
from guardrail.engines.engine import End, Engine, Feed
from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.renderer import Passage
from guardrail.engines.vllm.model import VllmModel
from guardrail.engines.vllm.scheduler import Run
from guardrail.engines.vllm.writing import Selection, Writing
from guardrail.engines.windows import Window
from guardrail.errors import GuardError, ModelError
from guardrail.latent.tap import Control
from guardrail.worker import on_worker

_SAMPLE = "The river rose slowly after a week of rain."
_TOLERANCE = 0.03  # in cosines; half precision moves them by a few thousandths


class VllmEngine(Engine):
    def __init__(self, model: VllmModel) -> None:
        super().__init__(model.reference, model.tokenizer, model.worker)
        self._model, self._owner = model, False
        self.depth = model.reference.config.get_text_config().num_hidden_layers

    def arm(self, controls: Sequence[Control]) -> None:
        model = self._model
        if not model.engine:
            self.run(partial(model.start, controls)).result()
            self._owner = True
        self._controls, self._selection = controls, Selection(model.controls, model.places(controls))
        self.device = f"vllm:{model.engine.vllm_config.device_config.device_type}"
        # vLLM would end a request that fills the context before its last token is fed.
        self.context = model.engine.model_config.max_model_len - 1
        if self._owner:
            try:
                self._agree()
            except BaseException:
                self.close()
                raise
            model.reference.to("meta")

    @property
    def alive(self) -> bool:
        return not self._model.scheduler.failure

    def feeder(self, longest: int) -> Feed:
        return lambda tokens, first: self._read([{"tokens": tokens, "first": first}])[0][0]

    def surprise(self, passages: Sequence[Passage], gates: Sequence[Sequence[float]]) -> list[float]:
        jobs = [
            {
                "tokens": [*passage.frame, *passage.tokens],
                "first": len(passage.frame) - 1,
                "gates": self._selection.opening(own, len(passage.frame) - 1),
                "sampling": {"prompt_logprobs": 0},
            }
            for passage, own in zip(passages, gates, strict=True)
        ]
        return [
            -sum(output.prompt_logprobs[n][token].logprob for n, token in enumerate(p.tokens, len(p.frame)))
            for p, (_, output) in zip(passages, self._read(jobs), strict=True)
        ]

    def close(self) -> None:
        if self._owner:
            self._owner, stopped = False, self.run(self._model.stop)
            if not on_worker():
                stopped.result()

    def _forked(self) -> None:
        super()._forked()
        self._owner = False
        if self._model.engine:
            self._model.scheduler.runs.clear()
            self._model.scheduler.failure = GuardError("vLLM belongs to the process that started it")

    def _add(self, draft: Draft, wanted: Callable[[], bool], end: End) -> None:
        Writing(self._model.scheduler, self._selection, draft, wanted, end)

    def _step(self) -> bool:
        self._model.scheduler.step()
        return bool(self._model.scheduler.runs)

    def _measure(self, windows: list[Window]) -> list[list[Reading]]:
        jobs = [{"tokens": [*w.frame, *w.tokens], "first": len(w.frame) + w.overlap} for w in windows]
        return [readings for readings, _ in self._read(jobs)]

    def _read(self, jobs: list[dict[str, Any]]) -> list[tuple[list[Reading], Any]]:
        """Steps until each job's tokens are read. Replies go on meanwhile."""
        results: dict[int, tuple[list[Reading], Any]] = {}
        endings: list[Exception | None] = []

        def hear(index: int, readings: list[Reading], output: Any) -> bool:
            results[index] = self._selection.readings(readings), output
            return False

        for index, job in enumerate(jobs):
            self._model.scheduler.add(Run(hear=partial(hear, index), end=endings.append, **job))
        while len(endings) < len(jobs):
            self._model.scheduler.step()
        for error in filter(None, endings):
            raise error
        return [results[index] for index in range(len(jobs))]

    def _agree(self) -> None:
        """vLLM has its own code for a model, and the policies were fitted on transformers'."""
        local = LocalEngine(self._model.reference, self._model.tokenizer)
        sample = self.renderer.framed(_SAMPLE, "plain")
        local.arm(self._controls)
        for expected, found in zip(local.measure([sample])[0], self.measure([sample])[0], strict=True):
            if (gap := float(np.abs(expected.cosines - found.cosines).max())) > _TOLERANCE:
                raise ModelError(f"vLLM's states for '{self.name}' differ from transformers' by a cosine of {gap:.2f}")
