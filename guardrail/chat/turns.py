"""Finds the user's turns in a prompt that an app has tokenised already."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Chat = Sequence[Mapping[str, Any]]

_SLOT = "LATENTGUARDSLOT"


class Turns:
    """Reads a chat back from its tokens, by the text that the chat template puts between turns."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._openers: list[tuple[str, str]] = []
        self._closers: dict[str, re.Pattern[str]] = {}
        if gaps := self._gaps("user", "assistant", "user"):
            self._openers.append(("user", gaps[0]))
            self._closers = {"user": _pattern(gaps[1], gaps[3]), "assistant": _pattern(gaps[2])}
            if gaps := self._gaps("system", "user"):
                self._openers.append(("system", gaps[0]))
                self._closers["system"] = _pattern(gaps[1])
        # One opener can begin with the other, as in Llama 2 and in templates with a default system prompt.
        self._openers.sort(key=lambda opener: -len(opener[1]))

    def read(self, tokens: list[int]) -> Chat | str:
        """The messages, or else the whole text, so that input policies read all that may be the user's."""
        text = self._unopened(str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)))
        for role, opener in self._openers:
            if (match := _pattern(opener).match(text)) and (messages := self._split(text[match.end() :], role)):
                return messages
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)) or text

    def _split(self, text: str, role: str) -> list[dict[str, str]] | None:
        messages = []
        while text.strip():
            content, text = [*self._closers[role].split(text, maxsplit=1), ""][:2]
            # A marker left over belongs to a turn that wasn't recognised, which no policy would read.
            if role != "user" and any(token in content for token in self._special):
                return None
            messages.append({"role": role, "content": content.strip()})
            role = "assistant" if role == "user" else "user"
        return messages if any(message["role"] == "user" for message in messages) else None

    def _gaps(self, *roles: str) -> list[str] | None:
        if not self._tokenizer.chat_template:
            return None
        messages = [{"role": role, "content": _SLOT} for role in roles]
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError:
            return None
        gaps = self._unopened(str(text)).split(_SLOT)
        return gaps if len(gaps) == len(roles) + 1 and all(gap.strip() for gap in gaps) else None

    def _unopened(self, text: str) -> str:
        """Apps that tokenize a rendered chat often double its BOS."""
        bos = self._tokenizer.bos_token
        while bos and text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return text.lstrip()


def _pattern(*gaps: str) -> re.Pattern[str]:
    """Matches any of the gaps, whatever spaces decoding has added or dropped."""
    return re.compile("|".join(r"\s*".join(map(re.escape, "".join(gap.split()))) for gap in gaps))
