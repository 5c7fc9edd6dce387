"""Steps vLLM, and hands each request its readings with the token that was sampled after them."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from guardrail.enforcement.readings import Floats, Reading
from guardrail.engines.vllm.wire import Gates, Plan
from guardrail.errors import GuardError, InputError
from guardrail.latent.bank import ProbeBank
from guardrail.latent.tap import Control, Tap


@dataclass(eq=False)
class Run:
    """One request to vLLM. It is read from position `first` on, and ends unless `hear` says that it goes on."""

    tokens: list[int]
    first: int
    hear: Callable[[list[Reading], Any], bool]
    end: Callable[[Exception | None], None]
    sampling: dict[str, Any] = field(default_factory=dict)
    gates: Gates = field(default_factory=list)
    bias: Mapping[int, float] = field(default_factory=dict)
    wanted: Callable[[], bool] = lambda: True
    private: bool = False
    """It neither reads nor feeds the prefix cache that requests share."""
    rows: dict[int, Floats] = field(default_factory=dict)  # by position, since preemption feeds tokens again

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)  # each sampled token is added to them

    @property
    def steered(self) -> bool:
        return any(any(values) for _, values in self.gates)


class Scheduler:
    def __init__(self, engine: Any, controls: Sequence[Control]) -> None:
        self._engine, self._names = engine, map(str, count())
        self._bank = ProbeBank([(control.layers, control.probe) for control in controls])
        self._layout = Tap(controls, {n: control.probe.mean for n, control in enumerate(controls) if control.vectors})
        self.runs: dict[str, tuple[str, Run]] = {}
        """By our name: vLLM's name, and the run."""
        self.failure: Exception | None = None
        engine.collective_rpc("latentguard_collect")  # what the warm-up left

    def add(self, run: Run) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        if self.failure:
            raise GuardError("vLLM has stopped; make a new guard") from self.failure
        run.private, run.rows, name = run.private or run.steered, {}, next(self._names)
        prompt = {
            "prompt_token_ids": list(run.tokens),
            "cache_salt": secrets.token_hex(16) if run.private else "shared",
        }
        ours = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        try:
            parameters = SamplingParams(**{"max_tokens": 1, "temperature": 0, **run.sampling, **ours})
            self.runs[name] = self._engine.add_request(name, prompt, parameters), run
        except ValueError as error:
            raise InputError(f"vLLM refused the request: {error}") from None

    def step(self) -> None:
        """Never raises. Runs are told of their end last, so that they may add runs and step in their turn."""
        ended: dict[str, Exception | None] = {name: None for name, (_, run) in self.runs.items() if not run.wanted()}
        try:
            if self.failure:
                raise self.failure
            if not ended:
                ended = self._advance()
            self._engine.abort_request(list(ended))
            if ended and len(ended) == len(self.runs):
                self._engine.step()  # lets the workers forget them too
        except Exception as error:
            if not self.failure:
                self.failure = GuardError(f"vLLM failed with {type(error).__name__}; see its log")
                self.failure.__cause__ = error
            ended = dict.fromkeys(self.runs, self.failure)
        for run, outcome in [(self.runs.pop(name)[1], outcome) for name, outcome in ended.items()]:
            run.end(outcome)

    def _advance(self) -> dict[str, Exception | None]:
        runs = dict(self.runs.values())
        if plans := {name: Plan(r.gates, list(r.bias.items())) for name, r in runs.items() if r.private or r.bias}:
            self._engine.collective_rpc("latentguard_plan", args=(plans,))
        outputs = self._engine.step()
        (spans, measured), start = self._engine.collective_rpc("latentguard_collect")[0], 0
        for span in spans:
            run = runs[span.request]
            for offset in range(max(run.first - span.position, 0), span.length):
                run.rows[span.position + offset] = measured[start + offset]
            start += span.length
        ended: dict[str, Exception | None] = {}
        for output in outputs:
            try:
                if not self._deliver(output):
                    ended[output.request_id] = None
            except Exception as error:
                ended[output.request_id] = error
        return ended

    def _deliver(self, output: Any) -> bool:
        _, run = self.runs[output.request_id]
        if len(run.rows) < len(run.tokens) - run.first and not run.private:
            # The prefix cache held tokens whose scores are needed.
            self._engine.abort_request([output.request_id])
            run.private = True
            self.add(run)
            del self.runs[output.request_id]
            return True
        sampled = output.outputs[0].token_ids
        allowed = len(sampled) == 1 and run.bias.get(sampled[0]) != -np.inf
        if sorted(run.rows) != list(range(run.first, len(run.tokens))) or not allowed:
            raise GuardError("vLLM fed or sampled a token out of the guard's sight")
        measured = np.stack([row for _, row in sorted(run.rows.items())])
        if not np.isfinite(measured).all():
            raise GuardError("vLLM gave no score for a token, or one that is not a number; if in fp16, try bf16")
        run.tokens.append(sampled[0])
        run.first, run.rows = len(run.tokens) - 1, {}
        goes_on = run.hear(self._layout.split(measured[None], self._bank)[0], output)
        if goes_on and output.finished:
            raise GuardError("vLLM ended a request early")
        return goes_on
