"""What the model was about to say when a policy fired, to which it is drawn back once the word is replaced.

Left alone, a model that has changed one word soon drifts to another subject.
"""

from collections.abc import Iterable, Sequence

PREVIEW = 32
"""How many tokens the model writes past a violation, for nobody to see, before the violation is taken back."""
_FOLLOW = 5.0  # added to the logit of the token that came next
_REJOIN = 2.0  # added to that of a token which would skip a few, or come back after other words
_WINDOW = 6  # tokens


class Intent:
    """`tokens` are those that the model wrote from position `start` of the reply on, before any correction."""

    def __init__(self, start: int, tokens: Sequence[int]) -> None:
        self.start, self._tokens = start, list(tokens)
        self._offending: set[int] = set()

    @property
    def end(self) -> int:
        return self.start + len(self._tokens)

    def reach_back(self, tokens: Sequence[int]) -> None:
        """These tokens, which stand just before `start`, are taken back too."""
        self.start, self._tokens = self.start - len(tokens), [*tokens, *self._tokens]

    def avoid(self, tokens: Iterable[int]) -> None:
        self._offending.update(tokens)

    def pulls(self, written: Sequence[int]) -> dict[int, float]:
        """What to add to the next token's logits, given the tokens that now stand from `start` on."""
        place, on_track = 0, True
        for token in written:
            near = self._tokens[place : place + _WINDOW]
            on_track = token in near
            place += near.index(token) + 1 if on_track else 0
        near = self._tokens[place : place + _WINDOW]
        # Where the next token offends, nothing pulls: to skip it would often break the sentence.
        pulls = dict.fromkeys(near[:1], _FOLLOW) if on_track else dict.fromkeys(near, _REJOIN)
        return {token: pull for token, pull in pulls.items() if token not in self._offending}
