"""A reply's text as it grows token by token: what can still be taken back, and what may leave."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tokenizers import Tokenizer

_CLAUSE_END = re.compile(r"[.!?;:,\n\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f][\"')\]\u201d\u2019 ]*$")
_LONGEST_WORD = 8  # tokens
_JOINERS = "*#@$_'\u2019-"


class Transcript:
    """`before` are the tokens that the text continues: SentencePiece drops the leading space without them."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._continues = any(tokenizer.decode([token]) for token in reversed(before))
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._stop, self._longest_stop = stop, max(map(len, stop), default=0)
        self.tokens: list[int] = []
        self.pieces: list[str] = []  # empty for a token that doesn't complete a character
        self._ends = [0]
        self.tail = ""
        """Another writer's newest text, which has not been split into tokens yet."""
        self._stop_at: int | None = None
        self.fixed = 0
        """How many tokens can no longer be taken back."""
        self.sent = 0
        """How many characters have left."""

    @property
    def stopped(self) -> bool:
        return self._stop_at is not None

    @property
    def length(self) -> int:
        return self._ends[-1] + len(self.tail) if self._stop_at is None else self._stop_at

    @property
    def certain(self) -> int:
        """The length without an end that may yet become a stop string."""
        end = self[max(self.length - self._longest_stop, 0) :] if self._stop else ""
        starts = (at for at in range(len(end)) if any(stop.startswith(end[at:]) for stop in self._stop))
        return self.length - len(end) + next(starts, len(end))

    @property
    def text(self) -> str:
        return self[:]

    def __getitem__(self, characters: slice) -> str:
        """Joins only the pieces that are asked for, since a copy at each token would make a long text quadratic."""
        start, end, _ = characters.indices(self.length)
        first, in_tail = bisect_right(self._ends, start) - 1, self._ends[-1]
        joined = "".join(self.pieces[first : bisect_left(self._ends, end)])
        before = joined[start - self._ends[first] : max(end - self._ends[first], 0)]
        return before + self.tail[max(start - in_tail, 0) : max(end - in_tail, 0)]

    def sequel(self) -> "Transcript":
        """A transcript of what follows this text, which begins with the stop string if there was one."""
        sequel = Transcript(self._tokenizer, self._anchor)
        if self.stopped:
            sequel.extend(self.tokens[-1:], ["".join(self.pieces)[self.length :]])
        return sequel

    def start_of(self, token: int) -> int:
        return self._ends[token]

    def token_at(self, character: int) -> int:
        """The first token of those that make up this character."""
        if (ahead := character - self._ends[-1]) > 0 and self.tail:
            return len(self.tokens) + len(self._tokenizer.encode(self.tail[: ahead + 1], add_special_tokens=False)) - 1
        return bisect_left(self._ends, self._ends[bisect_right(self._ends, character) - 1])

    def extend(self, tokens: Sequence[int], pieces: Sequence[str]) -> None:
        """Another writer's text brings its own `pieces`, so that it leaves exactly as it came."""
        self.tokens += tokens
        self.pieces += pieces
        self._ends[-1:] = accumulate(map(len, pieces), initial=self._ends[-1])

    def append(self, token: int) -> None:
        start = max(self._ends[-1] - self._longest_stop, 0)
        self.extend([token], [self._decode(token)])
        end = self[start:] if self._stop else ""
        found = [start + at for stop in self._stop if (at := end.find(stop)) >= 0]
        self._stop_at = min(found, default=None)

    def take_back(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        del self.tokens[length:], self.pieces[length:], self._ends[length + 1 :]
        self._stop_at = None

    def release(self, end: int) -> str:
        """The new text up to `end`, less anything that may yet become a stop string."""
        leaving = self[self.sent : max(min(end, self.certain), 0)]
        self.sent += len(leaving)
        return leaving

    def delivered(self) -> list[tuple[int, str]]:
        """The tokens that make up the text, each with its share of it. A stop string's own are left out."""
        text, spans = self.text, zip(self.tokens, self._ends, self._ends[1:], strict=False)
        return [(token, text[start:end]) for token, start, end in spans if start < len(text) or not self.stopped]

    def word_start(self, index: int) -> int:
        """The first token of this token's word. One before `fixed` means that it began earlier still."""
        while index >= max(self.fixed, 1) and self._in_word(index):
            index -= 1
        return index

    def word_as_read(self, index: int) -> tuple[int, int]:
        """The first and last token of a word as the model read it, which for "i d i o t" is not how it is written."""
        first = last = index
        while first > max(index - _LONGEST_WORD, 0) and self._joins(first):
            first -= 1
        while last + 1 < min(index + _LONGEST_WORD, len(self.tokens)) and self._joins(last + 1):
            last += 1
        return first, last

    def clause_start(self, index: int) -> int:
        """The first token of this token's clause, in the same way."""
        index = self.word_start(index)
        while index >= max(self.fixed, 1) and not _CLAUSE_END.search(self.pieces[index - 1]):
            index -= 1
        return index

    def _decode(self, token: int) -> str:
        """The text that `token` completes.

        The tokens before are not decoded again: with byte fallback, one invalid byte or a cut through a character
        would turn the whole run of bytes into U+FFFD. A fixed anchor stands in for them and keeps the leading space.
        """
        done = next((n for n in range(len(self.pieces), 0, -1) if self.pieces[n - 1]), 0)
        anchor = self._anchor if done or self._continues else []
        text: str = self._tokenizer.decode([*anchor, *self.tokens[done:], token])
        return "" if text.endswith("\ufffd") else text[len(self._tokenizer.decode(anchor)) :]

    def _joins(self, index: int) -> bool:
        left, both = (self._tokenizer.decode(self.tokens[index - 1 : end]) for end in (index, index + 1))
        seam = both[max(len(left) - 1, 0) : len(left) + 1]
        return len(seam) == 2 and seam.isascii() and seam.replace("*", "a").isalpha()

    def _in_word(self, index: int) -> bool:
        left, right = self.pieces[index - 1][-1:], self.pieces[index][:1]
        return not left or all(not side or side.isalnum() or side in _JOINERS for side in (left, right))
