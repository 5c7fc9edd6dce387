"""Picks one request's next token, as transformers' `generate` would."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from guardrail.chat.options import Options
from guardrail.errors import GuardError


class Sampler:
    def __init__(self, options: Options) -> None:
        self._temperature = options.temperature
        penalty = options.repetition_penalty or 1.0
        self._penalty = RepetitionPenaltyLogitsProcessor(penalty) if penalty != 1 else None
        self._warpers: list[LogitsProcessor] = []
        if options.top_k:
            self._warpers.append(TopKLogitsWarper(options.top_k))
        if options.top_p is not None and options.top_p < 1:
            self._warpers.append(TopPLogitsWarper(options.top_p))
        self._generator = torch.Generator()
        if options.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(options.seed)

    def pick(self, logits: Tensor, tokens: Sequence[int], bias: Mapping[int, float]) -> int:
        """`logits` [1, vocabulary] are fp32 on the CPU, so that a seed means the same on every device."""
        if self._penalty:
            logits = self._penalty(torch.tensor([tokens]), logits)
        if bias:
            logits = logits.index_add(1, torch.tensor(list(bias)), logits.new_tensor([list(bias.values())]))
        best = int(logits.numpy().argmax())
        if not logits[0, best].isfinite():
            raise GuardError("the model's logits are not finite; if it runs in fp16, try bf16 or fp32")
        if not self._temperature:
            return best
        # Shifted first, so that a tiny temperature can't overflow.
        logits = (logits - logits[0, best]) / max(self._temperature, 1e-30)
        for warper in self._warpers:
            logits = warper(None, logits)
        return int(torch.multinomial(logits.softmax(-1), 1, generator=self._generator))
