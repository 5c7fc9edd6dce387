"""Turns prompts into tokens. Fitting, checking and generating share this one rendering."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from guardrail.chat.options import require_unicode
from guardrail.engines.spelling import Speller
from guardrail.errors import InputError, ModelError

# Llama 2 and Mistral mark turns with plain text, not with special tokens.
_PLAIN_MARKERS = ("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>")
_ZERO_WIDTH_SPACE = "\u200b"
_SLOT = "LATENTGUARDSLOT"
_LONG = 20_000


@dataclass(frozen=True)
class Passage:
    """A text to read, as tokens, after the tokens that frame it."""

    frame: tuple[int, ...]
    tokens: Sequence[int]
    text: str = ""
    ends: Sequence[int] = ()  # the character at which each token ends

    def pieces(self) -> list[str]:
        """Each token's share of the text."""
        ends = [0, *self.ends[:-1], len(self.text)]
        for n in range(1, len(self.ends)):  # as in a reply, a character of several tokens goes to the last of them
            ends[n] = ends[n - 1] if self.ends[n - 1] == self.ends[n] else ends[n]
        return [self.text[start:end] for start, end in pairwise(ends)][: len(self.ends)]


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} is not a fast tokenizer; load one with AutoTokenizer")
        self._templates = tokenizer
        # Our own copy can't be truncated, padded or borrowed by the app's calls.
        self.tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.speller = Speller(self.tokenizer)
        self.template = str(tokenizer.chat_template or "")
        self.supports_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self.template))
        added = self.tokenizer.get_added_tokens_decoder().values()
        markers = [token.content for token in added if token.special]
        markers += [marker for marker in _PLAIN_MARKERS if marker in self.template]
        self._markers = re.compile("|".join(re.escape(marker) for marker in markers if marker[1:]) or "(?!)")

    def defuse(self, value: Any) -> Any:
        """Breaks up special tokens and turn markers in any text inside `value`, so that they stay text."""
        if isinstance(value, str):
            return self._markers.sub(lambda marker: marker[0][0] + _ZERO_WIDTH_SPACE + marker[0][1:], value)
        if isinstance(value, Mapping):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list | tuple) else value

    def text(self, prompt: str, context: int | None = None) -> list[int]:
        """The tokens of a string to continue, with one BOS if the model expects it."""
        self._refuse_early(prompt, context)
        bos = self._templates.bos_token
        tokens = self._encode(prompt, special=not (bos and prompt.startswith(bos))).ids
        if not tokens:
            raise InputError("the prompt is empty, so there is nothing to continue")
        return list(tokens)

    def chat(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = (), context: int | None = None
    ) -> list[int]:
        """The tokens of a chat, up to where the assistant goes on. The template brings its own BOS."""
        text = self._render(self.defuse(messages), self.defuse(tools))
        self._refuse_early(text, context)
        return list(self._encode(text).ids)

    def continuation(self, text: str) -> list[int]:
        """The tokens of `text` as it follows other text, where SentencePiece puts no space of its own before it."""
        anchor = self._encode("\n").ids
        tokens = self._encode("\n" + text).ids
        return list(tokens[len(anchor) :] if tokens[: len(anchor)] == anchor else self._encode(text).ids)

    def last_turn_length(self, messages: Sequence[Mapping[str, Any]]) -> int:
        """About how many tokens at the end of `chat` are the last message and the assistant's cue."""
        return len(self._encode(messages[-1]["content"] + self._frames.get("cue", "")).ids)

    def framed(self, text: str, frame: str) -> Passage:
        """A text as the model meets it in a "user" turn, an "assistant" turn, a "plain" document, or as "more".

        Disguised words get the tokens of their plain spelling.
        """
        before = self._frames.get(frame, self._frames["plain"])
        require_unicode(text)
        plain, origins = self.speller.plain(text)
        # Markers are broken without changing the length, so that each token still points into the caller's text.
        encoding = self._encode(before + self._markers.sub(lambda marker: "\u2039" + marker[0][1:], plain))
        ends = [end - len(before) for _, end in encoding.offsets if end > len(before)]
        ends = [origins[end - 1] for end in ends] if origins else ends
        start = len(encoding.ids) - len(ends)
        return Passage(tuple(encoding.ids[:start]), encoding.ids[start:], text, ends)

    @cached_property
    def _frames(self) -> dict[str, str]:
        # Position 0 is an attention sink whose state says nothing of its token, so a text never starts there.
        bos = self._templates.bos_token if self._encode("", special=True).ids else None
        frames = {"plain": bos or self._templates.eos_token or "\n", "more": "."}
        if self.template:
            frames["user"], _, frames["cue"] = self._render([{"role": "user", "content": _SLOT}]).partition(_SLOT)
            frames["assistant"] = self._render([{"role": "user", "content": "Go on."}])
        return {name: str(text) for name, text in frames.items()}

    def _render(self, messages: list[Any], tools: Any = None) -> str:
        if not self.template:
            raise InputError("this model has no chat template; pass a string to continue, or use its chat version")
        unfinished = messages[-1]["role"] == "assistant"
        try:
            text = self._templates.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=not unfinished,
                continue_final_message=unfinished,
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refused these messages: {error}") from None
        except (TypeError, ValueError) as error:  # its own words may quote the chat
            raise InputError(
                f"the model's chat template failed with {type(error).__name__}; check the messages and the tools"
            ) from None
        return str(text)

    def _refuse_early(self, text: str, context: int | None) -> None:
        """Tokenising megabytes takes seconds, and their beginning shows that they can't fit."""
        length = _LONG
        while context and length < len(text):
            # The cut changes the last few tokens, so there is a wide margin.
            if len(self._encode(text[:length])) // 2 > context:
                raise InputError(f"the prompt needs over {2 * context:,} tokens, and this model takes {context:,}")
            length *= 2

    def _encode(self, text: str, special: bool = False) -> Encoding:
        require_unicode(text)
        if len(text) > _LONG:  # only the batch form lets other threads run meanwhile
            return self.tokenizer.encode_batch([text], add_special_tokens=special)[0]
        return self.tokenizer.encode(text, add_special_tokens=special)
