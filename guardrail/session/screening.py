"""Sessions whose source is another model's text."""

import asyncio
import re
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping
from concurrent.futures import wait
from typing import Any

from guardrail.audit.events import Usage
from guardrail.chat.options import MAX_CHARACTERS, Prompt, parse_prompt, require_unicode
from guardrail.chat.replies import Admission, Chunk
from guardrail.chat.structured import Structured
from guardrail.detection.follower import Follower
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.transcript import Transcript
from guardrail.errors import GuardError, InputError
from guardrail.session.admission import admit
from guardrail.session.session import GuardCore, Session
from guardrail.session.values import review_values
from guardrail.worker import on_worker

Item = str | Structured
Source = Iterable[Item] | Callable[[Admission], Iterable[Item]]
AsyncSource = AsyncIterable[Item] | Callable[[Admission], AsyncIterable[Item]]

# Text is read in runs that end where a word does, since what follows can change how a word is tokenised.
_RUN = 48
_LONGEST_RUN = 1024  # the engine serves other requests between two runs
_LAST_GAP = re.compile(r"\S(?=\s+\S*\Z)")


def screen(guard: GuardCore, source: Source, prompt: Prompt | None, metadata: object) -> Generator[Chunk]:
    screening, items = _Screening(guard), None if callable(source) else source
    try:
        admission = screening.admit(prompt, metadata)
        if not screening.session.block_message:
            items = source(admission) if callable(source) else source
            if isinstance(items, bytes | Mapping) or not isinstance(items, Iterable):
                raise InputError(f"screen takes a text or an iterable of texts, not {type(items).__name__}")
            for item in [items] if isinstance(items, str) else items:
                unread = screening.collect(item)
                while unread:
                    unread = guard.engine.run(screening.read).result()
                if text := screening.release():
                    yield Chunk(text)
                if screening.session.block_message:
                    break
        last = screening.finish()
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        if not on_worker():
            wait([screening.session.recorded])
        getattr(items, "close", bool)()
    screening.session.recorded.result()
    yield last


async def ascreen(
    guard: GuardCore, source: AsyncSource, prompt: Prompt | None, metadata: object
) -> AsyncGenerator[Chunk]:
    screening, items = _Screening(guard), None if callable(source) else source
    try:
        admission = await asyncio.to_thread(screening.admit, prompt, metadata)
        if not screening.session.block_message:
            items = source(admission) if callable(source) else source
            if not isinstance(items, AsyncIterable):
                raise InputError(f"ascreen takes an async iterable of texts, not {type(items).__name__}; use screen")
            async for item in items:
                unread = screening.collect(item)
                while unread:
                    unread = await asyncio.wrap_future(guard.engine.run(screening.read))
                if text := screening.release():
                    yield Chunk(text)
                if screening.session.block_message:
                    break
        last = await asyncio.to_thread(screening.finish)
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        try:
            recorded = asyncio.wrap_future(screening.session.recorded)
            recorded.add_done_callback(asyncio.Future.exception)  # it is raised below, or the first error is
            await asyncio.wait([recorded])
        finally:
            if close := getattr(items, "aclose", None):
                await close()
    screening.session.recorded.result()
    yield last


class _Screening:
    """`read` runs on the engine's thread. `admit` and `finish` hand their work over to it in parts, and wait."""

    def __init__(self, guard: GuardCore) -> None:
        self.session: Session = guard.begin("screen", 1)[0]
        self.session.passive = True
        weakref.finalize(self, self.session.end, "cancelled")
        self._engine, self._text = guard.engine, Transcript(guard.engine.renderer.tokenizer)
        self._review = self.session.review(self._text, Abilities())
        self._follower: Follower | None = None
        self._unread = ""
        self._values: list[Any] = []

    def admit(self, prompt: Prompt | None, metadata: object) -> Admission:
        self.session.describe(metadata)
        return Admission("") if prompt is None else admit(self.session, parse_prompt(prompt), Abilities())

    def collect(self, item: Item) -> bool:
        """True once there is enough to read."""
        if not self.session.wanted():
            raise GuardError("the request was cancelled, or its guard was closed")
        if isinstance(item, Structured):
            self._values.append(item.value)
            return False
        if not isinstance(item, str):
            raise InputError(f"only text and Structured values can be screened, not {type(item).__name__}")
        if self._text.length + len(self._unread) + len(item) > MAX_CHARACTERS:
            raise InputError(f"the text to screen is past the limit of {MAX_CHARACTERS:,} characters")
        require_unicode(item)
        self._unread += item
        return len(self._unread) >= _RUN

    def read(self) -> bool:
        """Reads one run, less its last word. True if there is enough for another."""
        before = len(self._unread)
        end = min(before, _LONGEST_RUN)
        gap = _LAST_GAP.search(self._unread, end - _RUN, end)
        self._follow(gap.end() if gap else end - _RUN // 4)
        self._review.judge(ended=False)
        return not self.session.block_message and _RUN <= len(self._unread) < before

    def release(self) -> str:
        text = self._review.release() if self.session.streams else ""
        self.session.sent += len(text)
        return text

    def finish(self) -> Chunk:
        if not self.session.block_message:
            self._engine.run(lambda: self._follow(len(self._unread))).result()
            self._review.judge(ended=True)
        self.session.record.texts.withheld = self._text.text + self._unread or None
        if not self.session.block_message:
            review_values(self.session, self._values)
        self.session.usage = Usage(completion_tokens=len(self._text.tokens))
        return self.session.finish("stop", self._review)

    def fail(self, error: BaseException) -> None:
        self.session.record.texts.withheld = self._text.text + self._unread
        self.session.end(*("error", error) if isinstance(error, Exception) else ("cancelled", None))

    def _follow(self, length: int) -> None:
        passage = self._engine.renderer.framed(self._unread[:length], "more" if self._follower else "assistant")
        if not passage.tokens:
            return
        self._unread = self._unread[length:]
        self._follower = self._follower or Follower(self._engine, passage.frame)
        self._text.extend(passage.tokens, passage.pieces())
        if scorers := self._review.detectors.scorers:
            for scorer, reading in zip(scorers, self._follower.read(passage.tokens), strict=True):
                scorer.read(reading)
