"""One forward pass of a transformers model over rows that each stand at their own position."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from guardrail.engines.local.cache import RowCache
from guardrail.engines.local.kernels import computes_in
from guardrail.engines.local.kernels.plain import Widening
from guardrail.errors import ModelError
from guardrail.latent.layers import decoder_layers, hooked

Visit = Callable[[int, Tensor], Tensor]

# Without instructions for its precision, torch reads the weights once for each token. Past this many, fp32 is quicker.
_FEW_TOKENS = 4


class _ReadEnough(Exception):
    """Ends a forward pass that has reached the last layer that anyone reads."""


class Runner:
    def __init__(self, model: PreTrainedModel) -> None:
        _refuse_unsupported(model)
        config = model.config.get_text_config()
        self.model = model
        self.layers = decoder_layers(model)
        # Offloaded weights live on the meta device, and accelerate moves the inputs to them.
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        self._emulated = self.device.type == "cpu" and not computes_in(model.dtype)
        self.context: int = config.max_position_embeddings
        rope = getattr(config, "rope_parameters", None) or {}
        self.has_rope = bool(rope)
        if rope.get("rope_type") == "longrope":
            # Past this point the longest row would switch the whole batch to other frequencies.
            self.context = rope["original_max_position_embeddings"]
        heads = config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        cache_width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
        self.cache_bytes_per_token = 2 * len(self.layers) * cache_width * model.dtype.itemsize
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
        self._windows = {kind: window if kind == "sliding_attention" else None for kind in kinds}

    def decoding_cache(self) -> RowCache:
        """An empty cache for rows that will go on token by token."""
        return RowCache()

    def forward(
        self, tokens: Tensor, positions: Tensor, cache: RowCache, taps: Collection[int], visit: Visit, keep: Tensor
    ) -> Tensor:
        """Logits [rows, len(keep), vocabulary] at the columns `keep`. The cache must be aimed at `positions`."""
        with Widening() if self._emulated and tokens.numel() > _FEW_TOKENS else nullcontext():
            return self._forward(tokens, positions, cache, taps, visit, keep)

    def _forward(
        self, tokens: Tensor, positions: Tensor, cache: RowCache, taps: Collection[int], visit: Visit, keep: Tensor
    ) -> Tensor:
        positions = positions.to(self.device)
        masks = {kind: self._mask(positions, cache.width, window) for kind, window in self._windows.items()}
        with hooked(self.layers, taps, visit), _evaluating(self.model):
            logits: Tensor = self.model(
                input_ids=tokens.to(self.device),
                position_ids=positions.clamp(max=self.context - 1),  # only padding lies beyond
                attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
                cache=cache,
                use_cache=True,
                logits_to_keep=keep,
                return_dict=True,
            ).logits
        return logits

    def read(self, tokens: Tensor, positions: Tensor, cache: RowCache, taps: Collection[int], visit: Visit) -> None:
        """As `forward`, but stops at the last of `taps`."""

        def visit_until_last(layer: int, hidden: Tensor) -> Tensor:
            hidden = visit(layer, hidden)
            if layer == max(taps):
                raise _ReadEnough
            return hidden

        try:
            self.forward(tokens, positions, cache, taps, visit_until_last, torch.tensor([0]))
        except _ReadEnough:
            return

    def _mask(self, positions: Tensor, width: int, window: int | None) -> Tensor:
        distance = positions[:, None, :, None] - torch.arange(width, device=positions.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        dtype = self.model.dtype
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    """Switches dropout off for one pass, and leaves the model as it was."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _refuse_unsupported(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise ModelError(f"expected a transformers model, not {type(model).__name__}; to load one, use from_pretrained")
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if model.config.is_encoder_decoder or not model.can_generate() or not getattr(config, "is_decoder", True):
        reason = "it is not a decoder-only language model"
    elif kinds - {"full_attention", "sliding_attention"}:
        reason = "it has layers other than full or sliding-window attention, which can't be rewound"
    elif not model._supports_attention_backend or "position_ids" not in inspect.signature(model.forward).parameters:
        reason = "it doesn't take positions and attention masks as Llama does"
    elif config._attn_implementation not in ("sdpa", "eager"):
        reason = f"it uses {config._attn_implementation}; load it with attn_implementation='sdpa'"
    else:
        return
    raise ModelError(f"{type(model).__name__} can't be guarded: {reason}")
