"""The forward pass of a packed Llama model, with few enough calls that Python isn't the bottleneck."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import PreTrainedModel

from guardrail.engines.local.attention import BagCache, plan_step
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
        heads, shared = self._heads, self._shared
        hidden = self._decoder.embed_tokens(tokens)
        angles = positions[:, None, :, None] * self._frequencies
        cos, sin = ((part * self._rotary_scale).to(hidden.dtype) for part in (angles.cos(), angles.sin()))
        size = cos.shape[-1]
        step, fp32 = None, hidden.dtype == torch.float32
        if length == 1 and isinstance(cache, BagCache):
            step = plan_step(cache, positions, heads, shared, size, fp32)
        norm = self._norm_in_fp32 if fp32 else self._norm
        mask = None if step else self._mask(positions.repeat(1, heads // shared), cache.width, None)
        for layer, (first_norm, qkv, output, second_norm, gate_up, down) in enumerate(self._blocks):
            if layer in taps:
                hidden = visit(layer, hidden)
            mixed = qkv(norm(hidden, first_norm))
            turning, value = (
                mixed.view(rows, length, -1, size).transpose(1, 2).split_with_sizes((heads + shared, shared), 1)
            )
            turned = (turning * cos).add_(turning.roll(size // 2, -1).mul_(sin))
            query, key = turned.split_with_sizes((heads, shared), 1)
            if step:
                attended = step.attend(query, key, value, layer)
            else:
                attended = _attend(query, *cache.update(key, value, layer), mask)
            attended = attended.reshape(rows, length, -1)
            if layer == len(self._blocks) - 1:  # the other tokens have left their keys and values, and are done
                attended, hidden = attended[:, keep], hidden[:, keep]
            hidden = output(attended).add_(hidden)
            gate, up = gate_up(norm(hidden, second_norm)).split_with_sizes(self._halves, -1)
            hidden = down(silu(gate).mul_(up)).add_(hidden)
        logits: Tensor = self._head(norm(hidden, self._decoder.norm.weight.data))
        return logits

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, self._width, eps=self._epsilon).mul_(weight)

    def _norm_in_fp32(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """The same in half as many of torch's operations, which only fp32 has the range and precision for."""
        length = torch.linalg.vector_norm(hidden, 2, -1, True).hypot_(self._least_length)
        return torch.addcdiv(self._zero, hidden * weight, length, value=self._width[0] ** 0.5)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, heads, tokens, size] -> [rows, tokens, heads, size]

    The heads that share a key are laid out as more tokens of one head. With a mask, torch's own grouped-query
    attention has only its slowest kernel on CUDA.
    """
    if keys.stride(3) != 1:
        keys = torch.empty_like(values, memory_format=torch.contiguous_format).copy_(keys)
    attended = scaled_dot_product_attention(query.reshape(*keys.shape[:2], -1, keys.shape[3]), keys, values, mask)
    return attended.reshape(query.shape).transpose(1, 2)
