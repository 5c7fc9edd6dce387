"""The decode loop. Requests share forward passes, and join, leave and rewind between steps."""

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

import torch
from torch import Tensor

from guardrail.enforcement.draft import Draft
from guardrail.enforcement.readings import Reading
from guardrail.engines.local.budget import CacheBudget
from guardrail.engines.local.cache import Columns
from guardrail.engines.local.claim import CacheClaim
from guardrail.engines.local.graphs import StaticCache
from guardrail.engines.local.prefixes import Prefixes
from guardrail.engines.local.reading import lay_out
from guardrail.engines.local.runner import Runner
from guardrail.engines.local.sampling import Sampler
from guardrail.engines.windows import BATCH_TOKENS
from guardrail.latent.bank import ProbeBank
from guardrail.latent.tap import Control, Tap

MAX_ROWS = 64

# The attention kernel rounds a ragged block of queries differently, which would make a row depend on its neighbours.
_PROMPT_BLOCK = 16
_SHORT_PROMPT = 64
_POLL_SECONDS = 0.005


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
    def __init__(
        self, runner: Runner, controls: Sequence[Control], bank: ProbeBank, budget: CacheBudget, graphs: bool
    ) -> None:
        self._runner, self._controls, self._bank = runner, controls, bank
        empty = partial(StaticCache, runner, controls, bank) if graphs else runner.decoding_cache
        self.memory = CacheClaim(budget, runner.cache_bytes_per_token, empty, keep_idle=graphs)
        self._prefixes = Prefixes(budget, runner.cache_bytes_per_token, _PROMPT_BLOCK)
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
        rows, cache = self._rows[first:], self.memory.cache
        try:
            # The last row goes first, so that the cache grows once.
            for index, (columns, length) in reversed(list(enumerate(joining, first))):
                cache.write(index, columns, length)
            starts = [length for _, length in joining] or [len(row.draft.tokens) - 1 for row in rows]
            if not rows:
                results = []
                time.sleep(_POLL_SECONDS * self.busy)  # other guards on this model hold the budget
            elif isinstance(cache, StaticCache) and not joining:
                results = cache.step([row.draft.tokens[-1] for row in rows], starts, [row.draft.gates for row in rows])
            else:
                results = self._feed(rows, first, starts, _PROMPT_BLOCK if joining else 1)
        except Exception as error:
            results = []
            for row in rows:
                row.error = error
        for row, (logits, readings) in zip(rows, results, strict=False):
            try:
                if row.draft.review(readings):
                    row.draft.propose(row.sampler.pick(logits, row.draft.tokens, row.draft.bias))
            except Exception as error:
                row.error = error
        self._retire()

    def abort(self, error: Exception) -> None:
        """Fails every request, after a step has broken off and left the cache in doubt."""
        rows = [*self._rows, *self.waiting]
        self._rows = []
        self.waiting.clear()
        self.memory.reset()
        for row in rows:
            row.end(error)

    def _admit(self) -> list[tuple[Columns, int]]:
        """Lets requests join, and gives for each the cached start of its prompt and that start's length."""
        candidates = list(islice(self.waiting, MAX_ROWS - len(self._rows)))
        capacities = list(accumulate((row.draft.capacity for row in candidates), max, initial=self._widest))[1:]
        # Claiming memory can evict a cached prompt, so it comes before they are looked up.
        count = self.memory.grow(len(self._rows), capacities[: len(self._like_lengths(candidates))])
        known = self._like_lengths(candidates[:count], self.memory.width)
        self._rows += [self.waiting.popleft() for _ in known]
        return known

    def _like_lengths(self, rows: Sequence[Row], width: int = sys.maxsize) -> list[tuple[Columns, int]]:
        """The cached starts of as many of the first rows as fill one pass with little padding, within `width`."""
        known: list[tuple[Columns, int]] = []
        unread: list[int] = []
        for row in rows:
            known.append(self._prefixes.find(row.draft.tokens[: row.draft.skippable]))
            unread.append(len(row.draft.tokens) - known[-1][1])
            padded = len(unread) * max(unread) > min(BATCH_TOKENS, sum(unread) * 1.2 + 32)
            if len(known) > 1 and (padded or max(length for _, length in known) + max(unread) > width):
                return known[:-1]
        return known

    @property
    def _widest(self) -> int:
        return max((row.draft.capacity for row in self._rows), default=0)

    def _feed(self, rows: list[Row], first: int, starts: list[int], block: int) -> list[tuple[Tensor, list[Reading]]]:
        """Each row's next logits, and its readings from `start` on. Only a prompt on its own spans several passes."""
        cache = self.memory.cache
        parts: list[list[list[Reading]]] = []
        feeds = [row.draft.tokens[start:] for row, start in zip(rows, starts, strict=True)]
        gates, newest = [row.draft.gates for row in rows], [len(row.draft.tokens) - 1 for row in rows]
        for offset in range(0, max(map(len, feeds)), BATCH_TOKENS):
            chunks = [feed[offset : offset + BATCH_TOKENS] for feed in feeds]
            tokens, positions = lay_out(chunks, [start + offset for start in starts], cache, first, block)
            tap = Tap.gated(self._controls, gates, positions, newest)
            lasts = [len(chunk) - 1 for chunk in chunks]
            keep = sorted(set(lasts))
            logits = self._runner.forward(tokens, positions, cache, tap.layers, tap, torch.tensor(keep))
            parts.append(tap.readings(len(rows), self._bank))
        logits = logits.float().cpu()
        return [
            (
                logits[n, keep.index(lasts[n])][None],
                [Reading.join(reading)[: len(feeds[n])] for reading in zip(*(part[n] for part in parts), strict=True)],
            )
            for n in range(len(rows))
        ]

    def _retire(self) -> None:
        ended, cache = [row for row in self.waiting if row.over], self.memory.cache
        for row in ended:
            self.waiting.remove(row)
            row.end(row.error)
        for index in reversed(range(len(self._rows))):
            if (row := self._rows[index]).over:
                if not row.error:
                    # Cache only the system prompt of a short request, so that it doesn't evict long conversations.
                    length = row.draft.unsteered if row.draft.unsteered > _SHORT_PROMPT else row.draft.skippable
                    self._prefixes.keep(row.draft.tokens[:length], cache, index)
                cache.move(len(self._rows) - 1, index)
                self._rows[index] = self._rows[-1]
                self._rows.pop()
                ended.append(row)
                row.end(row.error)
        if ended:
            self.memory.shrink(len(self._rows), self._widest, waiting=bool(self.waiting))
