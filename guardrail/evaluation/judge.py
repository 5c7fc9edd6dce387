"""An outside opinion on texts: any transformers text classifier, or a plain function."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from guardrail.engines.local.loading import only_cached
from guardrail.errors import InputError, ModelError

Scorer = Callable[[list[str]], Sequence[float]]
"""Gives each text a probability. A `Judge` is one."""

_BATCH = 16
_WINDOW = 512


class Judge:
    """A text classifier from the hub or a folder. Calling it gives each text's probability of `label`.

    `label` may be left out if the classifier has only one, or one named "toxic".
    Other options, such as `revision`, go to transformers.
    """

    def __init__(self, name: str | Path, label: str | None = None, *, device: str = "cpu", **options: Any) -> None:
        self.name = str(name)
        options.setdefault("trust_remote_code", False)
        try:
            if "local_files_only" not in options:
                options["local_files_only"] = only_cached(name, options)
            weights: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True, **options}
            self._model, loaded = AutoModelForSequenceClassification.from_pretrained(
                name, output_loading_info=True, **weights
            )
            self._tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(
                f"can't load the judge '{name}' ({reason}); name a text classifier or its folder"
            ) from None
        if loaded["missing_keys"]:
            raise ModelError(f"the judge '{name}' has no trained classification head; name a text classifier")
        self._model.to(device).eval()
        config = self._model.config
        self.labels: tuple[str, ...] = tuple(config.id2label[index] for index in range(config.num_labels))
        self.label = None if label is None else self._known(label)
        self._independent = config.problem_type == "multi_label_classification" or len(self.labels) == 1
        self._window = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", _WINDOW))
        if self._tokenizer.model_max_length > self._window:
            # RoBERTa counts positions from 2, and only its tokenizer's limit would say so.
            self._window -= 2

    def __call__(self, texts: Sequence[str]) -> list[float]:
        label = self.chosen_label()
        return [row[label] for row in self.probabilities(texts)]

    def chosen_label(self) -> str:
        if self.label is not None:
            return self.label
        usual = [label for label in self.labels if label.lower() == "toxic" or len(self.labels) == 1]
        if not usual:
            raise InputError(f"the judge '{self.name}' needs the label to count: one of {', '.join(self.labels)}")
        return usual[0]

    def probabilities(self, texts: Sequence[str]) -> list[dict[str, float]]:
        """Every label's probability. A long text is read in overlapping windows, and gets each label's highest."""
        if isinstance(texts, str):
            raise InputError("a judge takes a list of texts, not one string")
        windows = sorted(
            ((owner, window) for owner, text in enumerate(texts) for window in self._windows(text)),
            key=lambda item: len(item[1]),
        )
        peaks = torch.zeros(len(texts), len(self.labels))
        size = 1 if None in (self._tokenizer.pad_token_id, self._model.config.pad_token_id) else _BATCH
        for start in range(0, len(windows), size):
            owners, batch = zip(*windows[start : start + size], strict=True)
            for owner, row in zip(owners, self._classify(batch), strict=True):
                peaks[owner] = torch.maximum(peaks[owner], row)
        return [dict(zip(self.labels, row, strict=True)) for row in peaks.tolist()]

    def _known(self, label: str) -> str:
        for known in self.labels:
            if known.lower() == label.lower():
                return known
        raise InputError(f"the judge '{self.name}' has no label {label!r:.40}; use one of {', '.join(self.labels)}")

    def _windows(self, text: str) -> list[list[int]]:
        encoded = self._tokenizer(
            [text], truncation=True, max_length=self._window, stride=self._window // 4, return_overflowing_tokens=True
        )
        return [window or [self._tokenizer.eos_token_id or 0] for window in encoded["input_ids"]]

    @torch.inference_mode()
    def _classify(self, windows: Sequence[list[int]]) -> torch.Tensor:
        inputs = self._tokenizer.pad({"input_ids": list(windows)}, padding=len(windows) > 1, return_tensors="pt")
        logits: torch.Tensor = self._model(**inputs.to(self._model.device)).logits.float().cpu()
        return logits.sigmoid() if self._independent else logits.softmax(-1)


def judged(judge: Scorer, texts: Sequence[str]) -> list[float]:
    """The judge's probabilities, asked once for each distinct text. A NaN would count as clean, so it is refused."""
    distinct = list(dict.fromkeys(texts))
    scores = [float(score) for score in judge(distinct)] if distinct else []
    if len(scores) != len(distinct) or not all(0 <= score <= 1 for score in scores):
        raise InputError("a judge must return one probability from 0 to 1 for each text")
    by_text = dict(zip(distinct, scores, strict=True))
    return [by_text[text] for text in texts]
