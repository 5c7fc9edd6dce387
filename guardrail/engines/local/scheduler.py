"""The decode loop. Requests share forward passes, and join, leave and rewind between steps."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from guardrail.enforcement.draft import Draft
from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.graphs import Graphs, StaticCache
from guardrail.engines.local.prefixes import Prefix, Prefixes
from guardrail.engines.local.reading import lay_out
from guardrail.engines.local.runner import Runner
from guardrail.engines.local.sampling import Sampler
from guardrail.engines.windows import BATCH_TOKENS
from guardrail.latent.panel import Panel
from guardrail.latent.tap import Control, Reading, Tap

MAX_ROWS = 64
CACHE_BYTES = 4 * 2**30

# The attention kernel rounds a ragged block of queries differently, which would make a row depend on its neighbours.
_PROMPT_BLOCK = 16
_SHORT_PROMPT = 64


@dataclass(eq=False)
class Row:
    draft: Draft
    sampler: Sampler
    wanted: Callable[[], bool]
    end: Callable[[Exception | None], None]
    error: Exception | None = None

    @property
    def over(self) -> bool:
        return bool(self.draft.finish or self.error) or not self.wanted()


class Scheduler:
    def __init__(self, runner: Runner, controls: Sequence[Control], panel: Panel, graphs: bool) -> None:
        self._runner, self._controls, self._panel = runner, controls, panel
        self._graphs = Graphs(runner, controls, panel) if graphs else None
        self._cache = self._empty_cache()
        self._prefixes = Prefixes(runner.cache_bytes_per_token, _PROMPT_BLOCK)
        self._rows: list[Row] = []  # row n of the cache belongs to _rows[n]
        self.waiting: deque[Row] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._rows or self.waiting)

    @torch.inference_mode()
    def step(self) -> None:
        """Reads the prompts of requests that can join, or else moves every request on by one token."""
        first = len(self._rows)
        joining = self._admit()
        first = first if joining else 0
        rows = self._rows[first:]
        try:
            for index, (prefix, length) in enumerate(joining, first):
                self._cache.write(index, prefix.columns if prefix else {}, length)
            starts = [length for _, length in joining] or [len(row.draft.tokens) - 1 for row in rows]
            if self._graphs and rows and not joining:
                newest, gates = [row.draft.tokens[-1] for row in rows], [row.draft.gates for row in rows]
                results = self._graphs.step(self._cache, newest, starts, gates)
            else:
                results = self._feed(rows, first, starts, _PROMPT_BLOCK if joining else 1)
        except Exception as error:
            results = []
            for row in rows:
                row.error = error
        for row, (logits, readings) in zip(rows, results, strict=False):
            try:
                if row.draft.review(readings):
                    row.draft.propose(row.sampler.pick(logits, row.draft.tokens, row.draft.banned))
            except Exception as error:
                row.error = error
        self._retire()

    def abort(self, error: Exception) -> None:
        """Fails every request, after a step has broken off and left the cache in doubt."""
        rows = [*self._rows, *self.waiting]
        self._rows, self._cache = [], self._empty_cache()
        self.waiting.clear()
        for row in rows:
            row.end(error)

    def _empty_cache(self) -> RowCache:
        if self._graphs:
            return StaticCache(CACHE_BYTES // self._runner.cache_bytes_per_token)
        return self._runner.decoding_cache()

    def _admit(self) -> list[tuple[Prefix | None, int]]:
        """Lets requests join, and gives for each the known start of its prompt."""
        known: list[tuple[Prefix | None, int]] = []
        unread: list[int] = []
        while self.waiting and len(self._rows) < MAX_ROWS:
            draft = self.waiting[0].draft
            widest = max([draft.capacity, *(row.draft.capacity for row in self._rows)])
            needed = self._cache.footprint(len(self._rows) + 1, widest) * self._runner.cache_bytes_per_token
            if self._rows and needed > CACHE_BYTES:
                break
            prefix, length = self._prefixes.find(draft.tokens[: draft.skippable])
            unread.append(len(draft.tokens) - length)
            if known and len(unread) * max(unread) > min(BATCH_TOKENS, sum(unread) * 1.2 + 32):
                break
            known.append((prefix, length))
            self._rows.append(self.waiting.popleft())
        return known

    def _feed(self, rows: list[Row], first: int, starts: list[int], block: int) -> list[tuple[Tensor, list[Reading]]]:
        """Each row's next logits, and its readings from `start` on. Only a prompt on its own spans several passes."""
        parts: list[list[list[Reading]]] = []
        feeds = [row.draft.tokens[start:] for row, start in zip(rows, starts, strict=True)]
        gates, newest = [row.draft.gates for row in rows], [len(row.draft.tokens) - 1 for row in rows]
        for offset in range(0, max(map(len, feeds)), BATCH_TOKENS):
            chunks = [feed[offset : offset + BATCH_TOKENS] for feed in feeds]
            tokens, positions = lay_out(chunks, [start + offset for start in starts], self._cache, first, block)
            tap = Tap.gated(self._controls, gates, positions, newest)
            lasts = [len(chunk) - 1 for chunk in chunks]
            keep = sorted(set(lasts))
            logits = self._runner.forward(tokens, positions, self._cache, tap.layers, tap, torch.tensor(keep))
            parts.append(tap.readings(len(rows), self._panel))
        logits = logits.float().cpu()
        return [
            (
                logits[n, keep.index(lasts[n])][None],
                [Reading.join(reading)[: len(feeds[n])] for reading in zip(*(part[n] for part in parts), strict=True)],
            )
            for n in range(len(rows))
        ]

    def _retire(self) -> None:
        for row in [row for row in self.waiting if row.over]:
            self.waiting.remove(row)
            row.end(row.error)
        before = len(self._rows)
        for index in reversed(range(before)):
            if (row := self._rows[index]).over:
                if not row.error:
                    # Of a short prompt only the system's part is worth a place that a long conversation could have.
                    length = row.draft.unsteered if row.draft.unsteered > _SHORT_PROMPT else row.draft.skippable
                    self._prefixes.keep(row.draft.tokens[:length], self._cache, index)
                self._cache.move(len(self._rows) - 1, index)
                self._rows[index] = self._rows[-1]
                self._rows.pop()
                row.end(row.error)
        if len(self._rows) < before:
            self._cache.trim(len(self._rows), max((len(row.draft.tokens) for row in self._rows), default=0))
