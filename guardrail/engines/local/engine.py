"""Runs a transformers model for a guard, on one thread of its own."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.enforcement.draft import Draft
from guardrail.enforcement.readings import Reading
from guardrail.engines.engine import End, Engine, Feed
from guardrail.engines.local.budget import CacheBudget, Kept, default_budget
from guardrail.engines.local.cache import OnePassCache, RowCache
from guardrail.engines.local.graphs import can_capture
from guardrail.engines.local.llama import LlamaRunner
from guardrail.engines.local.packing import is_packed, is_plain_llama
from guardrail.engines.local.reading import lay_out, prepare
from guardrail.engines.local.runner import Runner
from guardrail.engines.local.sampling import Sampler
from guardrail.engines.local.scheduler import Row, Scheduler
from guardrail.engines.renderer import Passage
from guardrail.engines.windows import Window, group, plan
from guardrail.errors import GuardError, ModelError
from guardrail.latent.bank import ProbeBank
from guardrail.latent.tap import Control, Tap
from guardrail.worker import Worker


class LocalEngine(Engine):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        budget: CacheBudget | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self._runner = runner = LlamaRunner(model) if is_plain_llama(model) and is_packed(model) else Runner(model)
        if cuda_graphs and not can_capture(runner):
            raise ModelError("'cuda_graphs' needs a Llama-architecture model that is packed (fast=True) on one GPU")
        super().__init__(model, tokenizer, Worker("engine"))
        self.device, self.depth, self.context = str(runner.device), len(runner.layers), runner.context
        self.has_rope = runner.has_rope
        self.budget, self._graphs = budget or default_budget(model, runner.device), cuda_graphs
        self.arm(())
        self.cache_tokens = self._scheduler.memory.longest_row(self.context)

    def arm(self, controls: Sequence[Control]) -> None:
        self._controls = [control.to(self._runner.device) for control in controls]
        self._bank = ProbeBank([(control.layers, control.probe) for control in self._controls])
        self._scheduler = self._new_scheduler()

    def feeder(self, longest: int) -> Feed:
        _, width = RowCache().shape(1, longest)
        kept: Kept[RowCache] = Kept(None)

        @torch.inference_mode()
        def feed(tokens: list[int], first: int) -> list[Reading]:
            nonlocal kept
            cache, start = self.budget.use(kept), first
            if cache is None:  # the budget has evicted the stream's keys and values, or never had room for them
                kept = self.budget.keep(width * self._runner.cache_bytes_per_token, RowCache)
                cache, start = OnePassCache({}, 0) if kept.value is None else kept.value, 0
                cache.confine(1, width)
            tap = Tap(self._controls, {})
            self._runner.read(*lay_out([tokens[start:]], [start], cache), cache, tap.layers, tap)
            return [reading[first - start :] for reading in tap.readings(1, self._bank)[0]]

        return feed

    def states(self, passages: Sequence[Passage], layers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Each passage's index and its states [layers, tokens, width] on the CPU, in any order."""
        parts: dict[int, dict[int, Tensor]] = {}
        for windows in plan(passages, self.context):
            for window, states in zip(windows, self._states(windows, layers), strict=True):
                part = parts.setdefault(window.owner, {})
                part[window.start] = states
                if sum(states.shape[1] for states in part.values()) == len(passages[window.owner].tokens):
                    yield window.owner, torch.cat([states for _, states in sorted(parts.pop(window.owner).items())], 1)

    @torch.inference_mode()
    def surprise(
        self, passages: Sequence[Passage], gates: Sequence[Sequence[float]], controls: Sequence[Control] | None = None
    ) -> list[float]:
        """Fitting tries out `controls` of its own, in place of the guard's."""
        totals = [0.0] * len(passages)
        wholes = [Window(n, 0, (), [*p.frame, *p.tokens], len(p.frame)) for n, p in enumerate(passages) if p.tokens]
        for windows in group(wholes):
            batch = prepare(self._runner, windows, self.depth)
            firsts = [window.overlap - 1 for window in windows]
            keep = torch.arange(min(firsts), batch.tokens.shape[1] - 1)
            by_row = [gates[window.owner] for window in windows]
            tap = Tap.gated(self._controls if controls is None else controls, by_row, batch.positions, firsts)
            logits = self._runner.forward(batch.tokens, batch.positions, batch.cache, tap.layers, tap, keep)
            for row, (window, columns) in enumerate(zip(windows, batch.columns, strict=True)):
                predicted = logits[row, firsts[row] - min(firsts) : columns.stop - 1 - min(firsts)].float()
                targets = batch.tokens[row, columns].to(predicted.device)
                totals[window.owner] += float(torch.nn.functional.cross_entropy(predicted, targets, reduction="sum"))
        return totals

    def _new_scheduler(self) -> Scheduler:
        return Scheduler(self._runner, self._controls, self._bank, self.budget, self._graphs)

    def _forked(self) -> None:
        super()._forked()
        self.budget.forget_claims()
        self._scheduler = self._new_scheduler()

    def _add(self, draft: Draft, wanted: Callable[[], bool], end: End) -> None:
        self._scheduler.waiting.append(Row(draft, Sampler(draft.options), wanted, end))

    def _step(self) -> bool:
        try:
            self._scheduler.step()
        except Exception as error:
            self._scheduler.abort(error)
        return self._scheduler.busy

    @torch.inference_mode()
    def _measure(self, windows: list[Window]) -> list[list[Reading]]:
        tap = Tap(self._controls, {})
        batch = prepare(self._runner, windows, max(tap.layers))
        self._runner.read(batch.tokens, batch.positions, batch.cache, tap.layers, tap)
        rows = zip(tap.readings(len(windows), self._bank), batch.columns, strict=True)
        return [[reading[columns] for reading in readings] for readings, columns in rows]

    @torch.inference_mode()
    def _states(self, windows: list[Window], layers: Sequence[int]) -> list[Tensor]:
        kept: dict[int, Tensor] = {}
        batch = prepare(self._runner, windows, max(layers))
        self._runner.read(batch.tokens, batch.positions, batch.cache, layers, kept.setdefault)
        stacked = torch.stack([kept[layer].cpu() for layer in layers], dim=1)
        states = [stacked[row, :, columns] for row, columns in enumerate(batch.columns)]
        if not all(own.isfinite().all() for own in states):
            raise GuardError("the model's states are not finite; if it runs in fp16, try bf16 or fp32")
        return states
