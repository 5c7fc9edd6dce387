"""The forward pass of a packed Llama model, with few enough calls that Python isn't the bottleneck."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import PreTrainedModel

from guardrail.engines.local.attention import BagCache, Bags
from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.runner import Runner, Visit


class LlamaRunner(Runner):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        parts: Any = model
        self._decoder, self._head, config = parts.model, parts.lm_head.product, parts.config
        self._heads, self._shared = config.num_attention_heads, config.num_key_value_heads
        self._width, self._epsilon = (config.hidden_size,), config.rms_norm_eps
        self._blocks = [
            (
                layer.input_layernorm.weight.data,
                layer.self_attn.q_proj.product,
                layer.self_attn.o_proj.product,
                layer.post_attention_layernorm.weight.data,
                layer.mlp.gate_proj.product,
                layer.mlp.down_proj.product,
            )
            for layer in self._decoder.layers
        ]

    def decoding_cache(self) -> RowCache:
        return BagCache() if self.device.type == "cpu" else RowCache()

    def forward(
        self, tokens: Tensor, positions: Tensor, cache: RowCache, taps: Collection[int], visit: Visit, keep: Tensor
    ) -> Tensor:
        tokens, positions = tokens.to(self.device), positions.to(self.device)
        rows, length = tokens.shape
        heads, shared, width, epsilon = self._heads, self._shared, self._width, self._epsilon
        hidden = self._decoder.embed_tokens(tokens)
        cos, sin = (part[:, None] for part in self._decoder.rotary_emb(hidden, positions.clamp(max=self.context - 1)))
        size = cos.shape[-1]
        sin[..., : size // 2].neg_()  # so that a roll is all that is left of rotate_half
        bags = Bags(cache, positions, heads, shared, size) if length == 1 and isinstance(cache, BagCache) else None
        mask = None if bags else self._mask(positions, cache.width, None)
        for layer, (first_norm, qkv, output, second_norm, gate_up, down) in enumerate(self._blocks):
            if layer in taps:
                hidden = visit(layer, hidden)
            mixed = qkv(rms_norm(hidden, width, eps=epsilon).mul_(first_norm))
            turning, value = (
                mixed.view(rows, length, -1, size).transpose(1, 2).split_with_sizes((heads + shared, shared), 1)
            )
            turned = (turning * cos).add_(turning.roll(size // 2, -1).mul_(sin))
            query, key = turned.split_with_sizes((heads, shared), 1)
            if bags:
                cache.put(key, value, layer)
                attended = bags.attend(query, layer)
            else:
                attended = _attend(query, *cache.update(key, value, layer), mask)
            hidden = output(attended.reshape(rows, length, -1)).add_(hidden)
            gate, up = gate_up(rms_norm(hidden, width, eps=epsilon).mul_(second_norm)).chunk(2, -1)
            hidden = down(silu(gate).mul_(up)).add_(hidden)
        logits: Tensor = self._head(self._decoder.norm(hidden[:, keep]))
        return logits


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, heads, tokens, size] -> [rows, tokens, heads, size]"""
    if query.shape[2] == 1:  # the heads that share a key stand in for tokens, so that it is read once
        return scaled_dot_product_attention(query.reshape(*keys.shape[:2], -1, keys.shape[3]), keys, values, mask)
    if keys.stride(3) != 1:
        keys = torch.empty_like(values, memory_format=torch.contiguous_format).copy_(keys)
    shared = keys.shape[1] != query.shape[1]
    return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=shared).transpose(1, 2)
