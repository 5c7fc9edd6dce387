"""Reads a chat generator in either style: deltas, as for Streamlit, or growing text, as for Gradio."""

from guardrail import InputError

_PROOF_OF_GROWTH = 3  # pieces; two deltas can extend each other by chance
_LONGEST_DELTA = 24  # characters; deltas that extend each other are shorter, and within one word


class Deltas:
    """What is new in each piece, whether a generator yields only that or all of its text so far."""

    def __init__(self, growing: bool | None) -> None:
        self.growing = growing
        self._waiting: list[str] = []
        self._text = ""

    def add(self, piece: object) -> list[str]:
        if not isinstance(piece, str | None):  # OpenAI's streams end on a delta of None
            raise InputError(f"a yielded {type(piece).__name__} can't be checked; yield strings")
        if not piece:
            return []
        if self.growing is None and self._waiting:
            if not piece.startswith(self._waiting[-1]):
                self.growing = False
            elif len(piece.split()) > 1 or len(piece) > _LONGEST_DELTA:
                self.growing = _grows([*self._waiting, piece], _PROOF_OF_GROWTH) or None
        self._waiting.append(piece)
        return [] if self.growing is None else self._drain()

    def finish(self, likely_growing: bool) -> list[str]:
        if self.growing is None:
            self.growing = _grows(self._waiting, 2 if likely_growing else _PROOF_OF_GROWTH)
        return self._drain()

    def _drain(self) -> list[str]:
        pieces, self._waiting = self._waiting, []
        return [self._new(piece) for piece in pieces] if self.growing else pieces

    def _new(self, text: str) -> str:
        if not text.startswith(self._text):
            raise InputError("the generator changed text that it had yielded; if it yields deltas, pass growing=False")
        new, self._text = text[len(self._text) :], text
        return new


def _grows(pieces: list[str], proof: int) -> bool:
    """Deltas such as "#", "##" or "1", "10" extend each other too, but they are made of one or two signs."""
    signs = set("".join(pieces[-1:]))
    return len(set(pieces)) >= proof and (len(signs) > 2 or sum(map(str.isalpha, signs)) > 1)
