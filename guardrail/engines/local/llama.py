"""The forward pass of a packed Llama model, with few enough calls that Python isn't the bottleneck."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import PreTrainedModel

from guardrail.engines.local.attention import BagCache, Bags, OneRow
from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.runner import Runner, Visit


class LlamaRunner(Runner):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        parts: Any = model
        self._decoder, self._head, config = parts.model, parts.lm_head.product, parts.config
        self._heads, self._shared = config.num_attention_heads, config.num_key_value_heads
        self._width, self._epsilon = (config.hidden_size,), config.rms_norm_eps
        self._least_length = torch.tensor(config.hidden_size * self._epsilon, device=self.device).sqrt()
        self._zero, self._halves = torch.zeros((), device=self.device), (config.intermediate_size,) * 2
        # Dynamic RoPE only changes these past the context, and its check for that would stop a CUDA graph.
        # The first half is negated, so that a roll is all that is left of rotate_half.
        rotary = self._decoder.rotary_emb
        self._frequencies = torch.cat([-rotary.original_inv_freq, rotary.original_inv_freq]).float()
        self._rotary_scale = rotary.attention_scaling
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

    def _forward(
        self, tokens: Tensor, positions: Tensor, cache: RowCache, taps: Collection[int], visit: Visit, keep: Tensor
    ) -> Tensor:
        tokens, positions = tokens.to(self.device), positions.to(self.device)
        rows, length = tokens.shape
        hidden = self._decoder.embed_tokens(tokens)
        attend = self._attention(positions, cache, hidden.dtype)
        norm = self._norm_in_fp32 if hidden.dtype == torch.float32 else self._norm
        for layer, (first_norm, qkv, output, second_norm, gate_up, down) in enumerate(self._blocks):
            if layer in taps:
                hidden = visit(layer, hidden)
            attended = attend(qkv(norm(hidden, first_norm)), layer).reshape(rows, length, -1)
            if layer == len(self._blocks) - 1:  # the other tokens have left their keys and values, and are done
                attended, hidden = attended[:, keep], hidden[:, keep]
            hidden = output(attended).add_(hidden)
            gate, up = gate_up(norm(hidden, second_norm)).split_with_sizes(self._halves, -1)
            hidden = down(silu(gate).mul_(up)).add_(hidden)
        logits: Tensor = self._head(norm(hidden, self._decoder.norm.weight.data))
        return logits

    def _attention(self, positions: Tensor, cache: RowCache, dtype: torch.dtype) -> Callable[[Tensor, int], Tensor]:
        """One pass's attention, as a function of a layer's fused queries, keys and values and of its index."""
        heads, shared, (rows, length) = self._heads, self._shared, positions.shape
        angles = positions[:, None, :, None] * self._frequencies
        cos, sin = ((part * self._rotary_scale).to(dtype) for part in (angles.cos(), angles.sin()))
        size, bags = cos.shape[-1], None

        def rotate(states: Tensor) -> Tensor:
            return torch.mul(states, cos).add_(states.roll(size // 2, -1).mul_(sin))

        if length == 1 and isinstance(cache, BagCache):
            # In half precision, a second way of summing would make a reply depend on its batch.
            if dtype == torch.float32 and cache.rows == slice(0, 1):
                return OneRow(cache, int(positions), heads, shared, rotate(torch.eye(size)[None, None])[0, 0]).attend
            bags = Bags(cache, positions, heads, shared, size)
        mask = None if bags else self._mask(positions.repeat(1, heads // shared), cache.width, None)

        def attend(fused: Tensor, layer: int) -> Tensor:
            by_head = fused.view(rows, length, -1, size).transpose(1, 2)
            rotating, value = by_head.split_with_sizes((heads + shared, shared), 1)
            query, key = rotate(rotating).split_with_sizes((heads, shared), 1)
            if bags:
                return bags.attend(query, key, value, layer)
            return _attend(query, *cache.update(key, value, layer), mask)

        return attend

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, self._width, eps=self._epsilon).mul_(weight)

    def _norm_in_fp32(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """The same in fewer of torch's operations, which only fp32 has the range and precision for."""
        length, root = torch.linalg.vector_norm(hidden, 2, -1, True), self._width[0] ** 0.5
        if length.numel() == 1 and length.is_cpu:
            return torch.addcmul(
                self._zero, hidden, weight, value=(length.item() ** 2 / root**2 + self._epsilon) ** -0.5
            )
        return torch.addcdiv(self._zero, hidden * weight, length.hypot_(self._least_length), value=root)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, heads, tokens, size] -> [rows, tokens, heads, size]

    The heads that share a key are laid out as more tokens of one head. With a mask, torch's own grouped-query
    attention has only its slowest kernel on CUDA.
    """
    if keys.stride(3) != 1:
        keys = torch.empty_like(values, memory_format=torch.contiguous_format).copy_(keys)
    attended = scaled_dot_product_attention(query.reshape(*keys.shape[:2], -1, keys.shape[3]), keys, values, mask)
    return attended.reshape(query.shape).transpose(1, 2)
