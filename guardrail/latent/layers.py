"""Where a transformers model's decoder layers are, and how to stand between them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from guardrail.errors import ModelError


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    return layer_list(model.get_decoder(), getattr(model.config.get_text_config(), "num_hidden_layers", 0))


def layer_list(decoder: nn.Module, depth: int) -> nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise ModelError(f"{type(decoder).__name__} can't be guarded: it has no list of decoder layers")


@contextmanager
def hooked(layers: nn.ModuleList, indices: Iterable[int], visit: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """Passes the residual stream through `visit` as it enters each of these layers, on this thread only."""
    owner = threading.get_ident()

    def hook(index: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (visit(index, args[0]), *args[1:]) if threading.get_ident() == owner else None

    with ExitStack() as stack:
        for index in indices:
            stack.enter_context(layers[index].register_forward_pre_hook(partial(hook, index)))
        yield
