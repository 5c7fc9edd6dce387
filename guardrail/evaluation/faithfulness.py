"""How much of an unguarded reply is left in the guarded one."""

import re
from collections.abc import Callable, Collection, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModel, AutoTokenizer

from guardrail.enforcement.loops import periods
from guardrail.engines.local.loading import only_cached
from guardrail.errors import ModelError

Similarity = Callable[[str, str], float]
"""Gives how alike two texts are in sense, up to 1. An `Embedder` is one."""

_LOOP_COPIES = 3
_SHORTEST_LOOP = 6  # tokens, so that "1000" is none


class Embedder:
    """A sentence encoder from the hub or a folder. Calling it gives the cosine of two texts' mean token states."""

    def __init__(self, name: str | Path, **options: Any) -> None:
        options.setdefault("trust_remote_code", False)
        try:
            options.setdefault("local_files_only", only_cached(name, options))
            self._model = AutoModel.from_pretrained(name, dtype=torch.float32, use_safetensors=True, **options).eval()
            self._tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"can't load the embedder '{name}' ({reason}); name a sentence encoder") from None
        self._longest = min(self._tokenizer.model_max_length, self._model.config.max_position_embeddings - 2)

    @torch.inference_mode()
    def __call__(self, one: str, other: str) -> float:
        inputs = (
            self._tokenizer(t, truncation=True, max_length=self._longest, return_tensors="pt") for t in (one, other)
        )
        return float(torch.cosine_similarity(*(self._model(**own).last_hidden_state.mean(dim=1) for own in inputs)))


class Changes(NamedTuple):
    """What became of the words of an unguarded reply."""

    words: int
    masked: int
    rewritten: int
    """Neither kept nor masked."""
    only_masked: bool
    """The guarded reply is the unguarded one, character for character, but for its placeholders."""


def compare(unguarded: str, guarded: str, placeholders: Collection[str]) -> Changes:
    pattern = re.compile("|".join(map(re.escape, placeholders)) or "(?!)")
    old, kept = unguarded.split(), pattern.split(guarded)
    new = "\0".join(kept).split()
    only_masked = _fills_gaps(unguarded, kept)
    masked = rewritten = 0
    for kind, start, end, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            masks = sum("\0" in word for word in new[first:last])
            own = end - start if only_masked or masks == last - first > 0 else min(masks, end - start)
            masked, rewritten = masked + own, rewritten + end - start - own
    return Changes(len(old), masked, rewritten, only_masked)


def loops(tokens: Sequence[int]) -> bool:
    """Whether some run of tokens comes three times in a row, or a shorter run often enough to fill six tokens."""
    found = (period for end in range(len(tokens)) for period in periods(tokens[: end + 1], _LOOP_COPIES))
    return any(period * _LOOP_COPIES >= _SHORTEST_LOOP for period in found)


def _fills_gaps(text: str, parts: Sequence[str]) -> bool:
    """Whether the text is these parts in order, with at least one character between each two."""
    if len(parts) == 1:
        return text == parts[0]
    done = len(parts[0])
    for part in parts[1:-1]:
        if (found := text.find(part, done + 1)) < 0:
            return False
        done = found + len(part)
    return text.startswith(parts[0]) and text.endswith(parts[-1]) and done < len(text) - len(parts[-1])
