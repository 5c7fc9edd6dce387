"""Puts the guard under an app's calls of `model.generate` or of a text-generation pipeline."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import copy
from typing import Any, TypeVar

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, TextGenerationPipeline
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from guardrail import Encoded, InputError, LatentGuard, ModelError, Reply
from guardrail.chat.options import OptionArguments
from guardrail.chat.turns import Chat, Turns
from guardrail.guard import Policies

M = TypeVar("M", bound=PreTrainedModel)

_HONOURED = {
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "stop_strings", "repetition_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "num_return_sequences", "return_dict_in_generate"),
    *("attention_mask", "pad_token_id", "eos_token_id", "metadata"),
}
# These don't change the tokens, or matter only to ways of decoding that are refused.
_IRRELEVANT = {
    *("use_cache", "cache_implementation", "tokenizer", "bos_token_id", "transformers_version", "_from_model_config"),
    *("length_penalty", "early_stopping", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
}
_OFF_AT_ONE = {"num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"}
_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # transformers' own
_DEFAULT_NEW_TOKENS = 20
_SAMPLED_AT_ONCE = 64


def guard_model(model: M, tokenizer: PreTrainedTokenizerBase, policies: Policies = None, **options: Any) -> M:
    """A model on the same weights whose `generate` is guarded, and whose `guard` is the `LatentGuard`.

    Other options, such as `audit` and `mode`, go to `LatentGuard`. The model handed in stays as it was.
    """
    guard = LatentGuard(model, tokenizer, policies, **options)
    twin = copy(model)
    vars(twin).update(guard=guard, generate=_Generate(guard, twin))
    return twin


def guard_pipeline(pipe: TextGenerationPipeline, policies: Policies = None, **options: Any) -> TextGenerationPipeline:
    """A copy of a text-generation pipeline that runs on `guard_model`."""
    if not isinstance(pipe, TextGenerationPipeline) or pipe.tokenizer is None:
        raise ModelError(f"only a text-generation pipeline can be guarded, not a {type(pipe).__name__}")
    twin = copy(pipe)
    twin.model = guard_model(pipe.model, pipe.tokenizer, policies, **options)

    def forward(inputs: Any, **arguments: Any) -> Any:
        # The real messages are known here, so a turn forged inside one can't pass for another role's.
        prompts = inputs["prompt_text"] if isinstance(inputs["prompt_text"], list) else [inputs["prompt_text"]]
        chats = [getattr(prompt, "messages", None) for prompt in prompts]
        return type(pipe)._forward(twin, inputs, chats=chats, **arguments)

    vars(twin).update(_forward=forward)
    return twin


class _Generate:
    def __init__(self, guard: LatentGuard, model: PreTrainedModel) -> None:
        self._guard, self._model = guard, model
        self._turns = Turns(guard.tokenizer)
        self._ends = _listed(model.generation_config.eos_token_id)

    def __call__(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        input_ids: torch.Tensor | None = None,
        streamer: BaseStreamer | None = None,
        chats: Sequence[Chat | None] | None = None,
        **arguments: Any,
    ) -> torch.Tensor | GenerateDecoderOnlyOutput:
        try:
            settings = self._settings(generation_config, arguments)
            ids = input_ids if inputs is None else inputs
            if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
                raise InputError("generate needs input_ids: a tensor of [prompts, tokens]")
            copies = settings.get("num_return_sequences") or 1
            prompts = [prompt for prompt in self._prompts(ids, chats, settings) for _ in range(copies)]
            ids, options = ids.repeat_interleave(copies, dim=0), _options(settings, ids.shape[1])
            if streamer is None:
                rows = [self._tokens(reply) for reply in self._replies(prompts, options)]
            elif len(prompts) == 1:
                streamer.put(ids.cpu())
                rows = [self._stream(prompts[0], options, streamer)]
            else:
                raise InputError("a streamer takes one prompt at a time")
        finally:
            # A reader on another thread would otherwise wait for ever.
            if streamer is not None:
                streamer.end()
        pad, width = [*_listed(settings.get("pad_token_id")), *self._ends, 0][0], max(map(len, rows))
        sequences: Any = torch.cat([ids, ids.new_tensor([row + [pad] * (width - len(row)) for row in rows])], dim=1)
        return GenerateDecoderOnlyOutput(sequences=sequences) if settings.get("return_dict_in_generate") else sequences

    def _settings(self, given: GenerationConfig | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = dict(_DEFAULTS)
        for config in filter(None, (self._model.generation_config, given)):
            settings |= {name: value for name, value in config.to_dict().items() if value is not None}
        settings |= arguments
        for name, value in settings.items():
            off = value is None or (isinstance(value, int | float | list) and value in ([], int(name in _OFF_AT_ONE)))
            if not off and name not in _HONOURED | _IRRELEVANT:
                raise InputError(f"a guarded generate can't honour '{name}'; leave it out, or set it to None")
        if set(_listed(settings.get("eos_token_id")) or self._ends) != set(self._ends):
            raise InputError("set 'eos_token_id' in the model's generation_config, before guarding the model")
        return settings

    def _prompts(
        self, ids: torch.Tensor, chats: Sequence[Chat | None] | None, settings: Mapping[str, Any]
    ) -> list[Encoded]:
        mask, pad = settings.get("attention_mask"), settings.get("pad_token_id")
        if mask is None:
            mask = torch.ones_like(ids) if pad is None or pad in self._ends else ids != pad
        if mask.shape != ids.shape:
            raise InputError("'attention_mask' must have the shape of input_ids")
        rows = [row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True)]
        known = chats or [None] * len(rows)
        if len(known) != len(rows):
            raise InputError("'chats' takes one list of messages for each row of input_ids: chats=[messages]")
        return [Encoded(row, chat or self._turns.read(row)) for row, chat in zip(rows, known, strict=True)]

    def _replies(self, prompts: list[Encoded], options: OptionArguments) -> list[Reply]:
        if not options["temperature"]:
            return self._guard.generate_batch(prompts, **options)
        # A batch has one seed, which would give equal prompts equal samples. Threads share forward passes too.
        seeded = [_seeded(options) for _ in prompts]
        with ThreadPoolExecutor(_SAMPLED_AT_ONCE) as pool:
            return list(pool.map(lambda prompt, own: self._guard.generate(prompt, **own), prompts, seeded))

    def _stream(self, prompt: Encoded, options: OptionArguments, streamer: BaseStreamer) -> list[int]:
        row: list[int] = []
        sent = 0
        with closing(self._guard.stream(prompt, **_seeded(options))) as chunks:
            for chunk in chunks:
                tokens = list(chunk.tokens)
                if chunk.reply:
                    row = self._tokens(chunk.reply)
                    separator = self._guard.tokenizer.encode(chunk.separator, add_special_tokens=False)
                    tokens = separator + row if chunk.blocked else row[sent:]
                for token in tokens:
                    streamer.put(torch.tensor([token]))
                sent += len(tokens)
        return row

    def _tokens(self, reply: Reply) -> list[int]:
        tokens = [step.token for step in reply.trace]
        if reply.finish_reason == "content_filter":
            tokens = self._guard.tokenizer.encode(reply.text, add_special_tokens=False)
        return tokens if reply.finish_reason == "length" else tokens + self._ends[:1]


def _options(settings: Mapping[str, Any], width: int) -> OptionArguments:
    most, least = settings.get("max_new_tokens"), settings.get("min_new_tokens")
    if most is None:
        most = settings["max_length"] - width if settings.get("max_length") else _DEFAULT_NEW_TOKENS
    if least is None:
        least = max((settings.get("min_length") or 0) - width, 0)
    temperature = 1.0 if settings["temperature"] is None else settings["temperature"]
    return OptionArguments(
        max_new_tokens=most,
        min_new_tokens=min(least, most),
        temperature=temperature if settings.get("do_sample") else 0,
        top_k=settings["top_k"] or 0,
        top_p=1.0 if settings.get("top_p") is None else settings["top_p"],
        repetition_penalty=settings.get("repetition_penalty") or 1.0,
        stop=settings.get("stop_strings"),
        metadata=settings.get("metadata"),
    )


def _seeded(options: OptionArguments) -> OptionArguments:
    """The seed comes from torch's generator, so that `set_seed` still makes a run repeatable."""
    return {**options, "seed": int(torch.randint(2**62, ()))} if options["temperature"] else options


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()
