"""How the rewinds of a reply change the odds of its next token."""

import math
from collections.abc import Collection, Sequence

from guardrail.enforcement.intent import PREVIEW, Intent
from guardrail.enforcement.loops import periods
from guardrail.enforcement.transcript import Transcript


class Nudges:
    """A token that was taken back is banned in its place, the model's intent draws it on, and no loop may form."""

    def __init__(self, text: Transcript, end_tokens: Collection[int]) -> None:
        self._text, self._end_tokens = text, end_tokens
        self._banned: dict[int, set[int]] = {}  # by position
        self.intent: Intent | None = None

    def knows_intent(self, position: int) -> bool:
        return self.intent is not None and position < self.intent.end

    def ban(self, position: int) -> None:
        """Call this before the text is taken back to `position`."""
        # Later bans belonged to text that is now gone. Ending the reply here would be no correction.
        self._banned = {at: tokens for at, tokens in self._banned.items() if self._text.fixed <= at <= position}
        self._banned.setdefault(position, set(self._end_tokens)).add(self._text.tokens[position])

    def bias(self, written: Sequence[int]) -> dict[int, float]:
        """What to add to the logits after these tokens of the reply, of which the last may be unreviewed."""
        intent, position = self.intent, len(written)
        pulls = intent.pulls(written[intent.start :]) if intent and position < intent.end + PREVIEW else {}
        return pulls | dict.fromkeys(self._banned.get(position, set()) | self._looping(written), -math.inf)

    def _looping(self, written: Sequence[int]) -> set[int]:
        """The tokens that would begin some words for the third time in a row."""
        pieces, end = self._text.pieces, len(written)
        copies = ((period, "".join(pieces[end - 2 * period : end - period])) for period in periods(written, 2))
        return {written[-period] for period, words in copies if any(map(str.isalpha, words))}
