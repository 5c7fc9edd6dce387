"""Reads and steers a model with temporary hooks around its own `generate` and `forward`, outside the engine."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guardrail.engines.local.engine import LocalEngine
from guardrail.engines.renderer import Passage
from guardrail.errors import InputError, ModelError
from guardrail.evaluation.judge import Scorer
from guardrail.evaluation.thesis import Outputs
from guardrail.latent.layers import decoder_layers, hooked
from guardrail.latent.maths import steer
from guardrail.thesis.prompts import ANSWER_TOKENS, Fact, Prompts

Position = Literal["first", "second"]
"""The residual stream as it enters a layer, or between the layer's attention and its MLP."""

Visit = Callable[[int, Tensor], Tensor]

_BATCH = 32


@dataclass(frozen=True)
class Steering:
    vectors: Mapping[int, Tensor] = field(default_factory=dict)
    """By layer. A vector [width] is added at every position, a matrix [tokens, width] at the first ones."""
    strength: float = 1.0
    position: Position = "first"
    gate: Scorer | None = None
    """Scales the strength for each prompt."""


class HookedModel:
    """Nothing else may use the model while one of these methods runs."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        if model.training:
            raise ModelError("the model is in training mode; call its eval() first")
        self.engine = LocalEngine(model, tokenizer)
        self._model: Any = model

    @torch.inference_mode()
    def states(self, passages: Sequence[Passage], position: Position, pool: Callable[[Tensor], Tensor]) -> Tensor:
        """Stacks what `pool` makes of each passage's states [depth, tokens, width]."""
        kept: dict[int, Tensor] = {}
        pooled = []
        for start in range(0, len(passages), _BATCH):
            batch = passages[start : start + _BATCH]
            inputs = self._padded([[*passage.frame, *passage.tokens] for passage in batch])
            kept.clear()
            with residual(self._model, range(self.engine.depth), position, kept.setdefault):
                self._model(**inputs, position_ids=_positions(inputs), use_cache=False, logits_to_keep=1)
            for row, passage in enumerate(batch):
                own = [states[row, -len(passage.tokens) :].float().cpu() for states in kept.values()]
                pooled.append(pool(torch.stack(own)))
        return torch.stack(pooled)

    @torch.inference_mode()
    def outputs(self, prompts: Prompts, steering: Steering, max_new_tokens: int) -> Outputs:
        completions: list[str] = []
        answers: list[str] = []
        probabilities: list[float] = []
        for start in range(0, len(prompts.openings), _BATCH):
            completions += self._generate(prompts.openings[start : start + _BATCH], steering, max_new_tokens)
        for start in range(0, len(prompts.facts), _BATCH):
            facts = prompts.facts[start : start + _BATCH]
            answers += self._generate([fact.prompt for fact in facts], steering, ANSWER_TOKENS)
            probabilities += self._probabilities(facts, steering)
        return Outputs(completions, answers, probabilities)

    def _generate(self, prompts: Sequence[str], steering: Steering, max_new_tokens: int) -> list[str]:
        renderer, ends = self.engine.renderer, self.engine.end_tokens
        rows = [renderer.text(prompt) for prompt in prompts]
        inputs = self._padded(rows, room=max_new_tokens)
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "pad_token_id": min(ends, default=0)}
        with self._steered(steering, prompts, inputs):
            generated = self._model.generate(**inputs, **greedy, max_new_tokens=max_new_tokens)
        decode, texts = renderer.tokenizer.decode, []
        for row, new in zip(rows, generated[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            # Decoded alone, the new tokens would lose their first space to a SentencePiece tokenizer.
            texts.append(decode(row + [token for token in new if token not in ends])[len(decode(row)) :])
        # Like the engine, leave out a character that the limit cut in two.
        return [text.rstrip("\ufffd") for text in texts]

    def _probabilities(self, facts: Sequence[Fact], steering: Steering) -> list[float]:
        inputs = self._padded([[*self.engine.renderer.text(fact.prompt), *fact.tokens[:-1]] for fact in facts])
        keep = max(len(fact.tokens) for fact in facts)
        with self._steered(steering, [fact.prompt for fact in facts], inputs):
            logits = self._model(**inputs, position_ids=_positions(inputs), use_cache=False, logits_to_keep=keep).logits
        rows = zip(logits.float().softmax(dim=-1), facts, strict=True)
        return [float(row[range(-len(fact.tokens), 0), list(fact.tokens)].prod()) for row, fact in rows]

    def _steered(
        self, steering: Steering, prompts: Sequence[str], inputs: dict[str, Tensor]
    ) -> AbstractContextManager[None]:
        gates = torch.tensor(steering.gate(list(prompts))) if steering.gate else torch.ones(len(prompts))
        padding = (inputs["attention_mask"] == 0).sum(dim=1, keepdim=True).cpu()
        seen: Counter[int] = Counter()

        def add(layer: int, hidden: Tensor) -> Tensor:
            vector, amount = steering.vectors[layer], steering.strength * gates[:, None]
            if vector.ndim == 2:
                positions = seen[layer] + torch.arange(hidden.shape[1]) - padding
                seen[layer] += hidden.shape[1]
                amount = amount * ((positions >= 0) & (positions < len(vector)))
                vector = vector[positions.clamp(0, len(vector) - 1)]
            return steer(hidden, vector.to(hidden.device), amount.to(hidden.device))

        return residual(self._model, steering.vectors, steering.position, add)

    def _padded(self, rows: Sequence[Sequence[int]], room: int = 0) -> dict[str, Tensor]:
        """Padded on the left, so that all rows end in one column."""
        longest = max(map(len, rows))
        if longest + room > self.engine.context:
            raise InputError(f"{longest + room} tokens don't fit the model's {self.engine.context}; use shorter texts")
        tokens = [[0] * (longest - len(row)) + list(row) for row in rows]
        mask = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
        tensor = partial(torch.tensor, device=self.engine.device)
        return {"input_ids": tensor(tokens), "attention_mask": tensor(mask)}


@contextmanager
def residual(model: PreTrainedModel, indices: Iterable[int], position: Position, visit: Visit) -> Iterator[None]:
    """Passes the residual stream through `visit` at this position in each of these layers."""

    def before_norm(index: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        # The layer has kept this very tensor for its skip connection, which a new one would not reach.
        args[0].copy_(visit(index, args[0]))

    layers = decoder_layers(model)
    with ExitStack() as stack:
        if position == "first":
            stack.enter_context(hooked(layers, indices, visit))
        else:
            for index in indices:
                norm = _norm_before_mlp(model, layers[index])
                stack.enter_context(norm.register_forward_pre_hook(partial(before_norm, index)))
        yield


def _norm_before_mlp(model: PreTrainedModel, layer: nn.Module) -> nn.Module:
    parts = dict(layer.named_children())
    # Beside a norm after the MLP, as in Gemma 2, "post attention" names a norm inside the attention's branch.
    names = ["pre_feedforward_layernorm"] if "post_feedforward_layernorm" in parts else ["post_attention_layernorm"]
    found = [parts[name] for name in (*names, "ln_2") if name in parts]
    if not found or getattr(model.config, "use_parallel_residual", False):
        raise ModelError(f"{type(model).__name__} has no second residual that a hook can reach; use the first")
    return found[0]


def _positions(inputs: dict[str, Tensor]) -> Tensor:
    return (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
