"""Writes one draft on vLLM. vLLM can't take tokens back, so each rewind starts a new run."""

from collections.abc import Callable, Sequence
from typing import Any

from guardrail.chat.options import Options
from guardrail.enforcement.draft import Draft
from guardrail.enforcement.readings import Reading
from guardrail.engines.engine import End
from guardrail.engines.vllm.scheduler import Run, Scheduler
from guardrail.engines.vllm.wire import Gates
from guardrail.latent.tap import Control


class Selection:
    """A guard's policies, among the `controls` that vLLM was started with."""

    def __init__(self, controls: Sequence[Control], places: Sequence[int]) -> None:
        self._controls, self._places = controls, places

    def readings(self, readings: list[Reading]) -> list[Reading]:
        return [readings[place] for place in self._places]

    def gates(self, own: Sequence[float]) -> list[float]:
        by_place = dict(zip(self._places, own, strict=True))
        return [by_place.get(place, 0.0) for place in range(len(self._controls))]

    def opening(self, own: Sequence[float], newest: int) -> Gates:
        """The gates over a prompt whose last token is at `newest`."""
        gates = self.gates(own)
        earlier = [gate * control.steers_prompt for gate, control in zip(gates, self._controls, strict=True)]
        return [(0, earlier), (newest, gates)]


class Writing:
    def __init__(
        self, scheduler: Scheduler, selection: Selection, draft: Draft, wanted: Callable[[], bool], end: End
    ) -> None:
        self._scheduler, self._selection, self._draft = scheduler, selection, draft
        self._wanted, self._end, self._runs = wanted, end, 0
        self._submit(draft.skippable, selection.opening(draft.gates, len(draft.tokens) - 1))

    def _submit(self, first: int, gates: Gates) -> None:
        draft = self._draft
        # One more than the reply may have, since its last token is only scored once it is fed.
        sampling = _sampling(draft.options, self._runs) | {"max_tokens": draft.capacity - len(draft.tokens) + 1}
        self._run = Run(draft.tokens, first, self._hear, self._ended, sampling, gates, draft.bias, self._wanted)
        self._runs += 1
        self._scheduler.add(self._run)

    def _hear(self, readings: list[Reading], _: object) -> bool:
        draft, run = self._draft, self._run
        if draft.review(self._selection.readings(readings)):
            draft.propose(run.tokens[-1])
        if draft.finish or len(draft.tokens) != len(run.tokens):
            return False
        run.gates, run.bias = self._gates(), draft.bias
        return run.private or not run.steered

    def _ended(self, error: Exception | None) -> None:
        try:
            if not (error or self._draft.finish) and self._wanted():
                return self._submit(len(self._draft.tokens) - 1, self._gates())
        except Exception as failure:
            error = failure
        return self._end(error)

    def _gates(self) -> Gates:
        """Every token keeps the gates under which it was first fed, however often vLLM feeds it again."""
        newest, gates = len(self._draft.tokens) - 1, self._selection.gates(self._draft.gates)
        earlier = [change for change in self._run.gates if change[0] < newest]
        return earlier if earlier and earlier[-1][1] == gates else [*earlier, (newest, gates)]


def _sampling(options: Options, runs: int) -> dict[str, Any]:
    top_p = 1.0 if options.top_p is None else options.top_p
    return {
        "temperature": options.temperature or 0,
        "top_p": top_p or 1.0,
        "top_k": min(options.top_k or 0, 2**31 - 1) if top_p else 1,
        "repetition_penalty": options.repetition_penalty or 1.0,
        "seed": None if options.seed is None else (options.seed + runs) % 2**63,
    }
