"""The plain form of a character, in which words and patterns are matched."""

import unicodedata
from collections.abc import Callable
from functools import lru_cache

import regex

Fold = Callable[[str], str]
"""Takes one character, or any ASCII text, whose length it keeps."""

_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cf}]")
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u2010\u2011", "''--")


def fold_for_patterns(text: str) -> str:
    """Drops an invisible character, and gives a full-width or styled one its usual form."""
    return text if text.isascii() else _plain(text, "NFKC")


def fold_for_words(text: str) -> str:
    """The same in lower case, and with accents apart from their letters, however they were stored."""
    return text.lower() if text.isascii() else _plain(text, "NFKD").casefold()


def fold_all(text: str, fold: Fold) -> str:
    return fold(text) if text.isascii() else "".join(map(fold, text))


@lru_cache(2**16)
def _plain(character: str, form: str) -> str:
    if _INVISIBLE.match(character):
        return ""
    plain = unicodedata.normalize("NFKC" if form == "NFKC" else "NFKD", character)
    # A trade mark sign or a footnote's number would become part of the word before it.
    is_mark = unicodedata.decomposition(character).startswith("<super>") and not character.isalpha()
    return character if is_mark else plain.translate(_PLAIN_MARKS)
