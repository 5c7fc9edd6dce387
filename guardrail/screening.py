"""Another model's text on its way: input check, scores as it arrives, released text, audit event."""

import asyncio
import re
import sys
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping
from concurrent.futures import wait
from typing import Any

from guardrail.audit.events import Usage
from guardrail.enforcement.draft import Draft
from guardrail.enforcement.terms import Opening
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.follower import Follower
from guardrail.errors import GuardError, InputError
from guardrail.generation import Pipeline
from guardrail.options import MAX_CHARACTERS, Options, Prompt, parse_prompt, require_unicode
from guardrail.replies import Admission, Chunk
from guardrail.structured import Structured
from guardrail.worker import on_worker

Item = str | Structured
Source = Iterable[Item] | Callable[[Admission], Iterable[Item]]
AsyncSource = AsyncIterable[Item] | Callable[[Admission], AsyncIterable[Item]]

# Text is read in runs that end where a word does, since what follows can change how a word is tokenised.
_RUN = 48
_LONGEST_RUN = 1024  # the engine serves other requests between two runs
_LAST_GAP = re.compile(r"\S(?=\s+\S*\Z)")


def screen(pipeline: Pipeline, source: Source, prompt: Prompt | None, metadata: object) -> Generator[Chunk]:
    screening, items = _Screening(pipeline), None if callable(source) else source
    try:
        admission = screening.admit(prompt, metadata)
        if not screening.message:
            items = source(admission) if callable(source) else source
            if isinstance(items, bytes | Mapping) or not isinstance(items, Iterable):
                raise InputError(f"screen takes a text or an iterable of texts, not {type(items).__name__}")
            for item in [items] if isinstance(items, str) else items:
                unread = screening.collect(item)
                while unread:
                    unread = pipeline.engine.run(screening.read).result()
                if text := screening.release():
                    yield Chunk(text)
                if screening.message:
                    break
        screening.finish()
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        if not on_worker():
            wait([screening.request.recorded])
        getattr(items, "close", bool)()
    yield screening.last_chunk()


async def ascreen(
    pipeline: Pipeline, source: AsyncSource, prompt: Prompt | None, metadata: object
) -> AsyncGenerator[Chunk]:
    screening, items = _Screening(pipeline), None if callable(source) else source
    try:
        admission = await asyncio.to_thread(screening.admit, prompt, metadata)
        if not screening.message:
            items = source(admission) if callable(source) else source
            if not isinstance(items, AsyncIterable):
                raise InputError(f"ascreen takes an async iterable of texts, not {type(items).__name__}; use screen")
            async for item in items:
                unread = screening.collect(item)
                while unread:
                    unread = await asyncio.wrap_future(pipeline.engine.run(screening.read))
                if text := screening.release():
                    yield Chunk(text)
                if screening.message:
                    break
        await asyncio.to_thread(screening.finish)
    except BaseException as error:
        screening.fail(error)
        raise
    finally:
        try:
            recorded = asyncio.wrap_future(screening.request.recorded)
            recorded.add_done_callback(asyncio.Future.exception)  # `last_chunk` or the first error reports it
            await asyncio.wait([recorded])
        finally:
            if close := getattr(items, "aclose", None):
                await close()
    yield screening.last_chunk()


class _Screening:
    """`read` runs on the engine's thread. `admit` and `finish` hand their work over to it in parts, and wait."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        (self.request,) = pipeline.ledger.begin("screen", 1)
        self.request.passive = True
        weakref.finalize(self, self.request.end, "cancelled")
        self.message: str | None = None
        self._terms = pipeline.terms.unsteered()
        self._transcript = Transcript(pipeline.engine.renderer.tokenizer, (), ())
        self._released: list[str] = []
        endless = Options(max_new_tokens=sys.maxsize)
        findings = self.request.findings
        self._draft = Draft(self._terms, Opening(()), endless, self._transcript, findings, self._released.append)
        self._follower: Follower | None = None
        self._unread = ""
        self._values: list[Any] = []
        self._size = self._sent = 0
        # While the log can't be written, no text leaves ahead of its event.
        self._stream = pipeline.ledger.writable

    def admit(self, prompt: Prompt | None, metadata: object) -> Admission:
        self.request.describe(metadata)
        if prompt is None:
            return Admission("")
        admission = self._pipeline.inspector.admit(parse_prompt(prompt), self.request.findings, instead="block")
        self.message = admission.blocked_with
        return admission

    def collect(self, item: Item) -> bool:
        """True once there is enough to read."""
        if not self.request.wanted():
            raise GuardError("the request was cancelled, or its guard was closed")
        if isinstance(item, Structured):
            self._values.append(item.value)
            return False
        if not isinstance(item, str):
            raise InputError(f"only text and Structured values can be screened, not {type(item).__name__}")
        self._size += len(item)
        if self._size > MAX_CHARACTERS:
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
        return not self.message and _RUN <= len(self._unread) < before

    def release(self) -> str:
        text = "".join(self._released) if self._stream and not self.message else ""
        self._released.clear()
        self._sent += len(text)
        return text

    def finish(self) -> None:
        if not self.message:
            self._pipeline.engine.run(lambda: self._follow(len(self._unread))).result()
        if not self.message:
            self._draft.conclude()
            findings = self.request.findings
            self.message = self._draft.message or self._pipeline.inspector.vet(self._values, findings)
        self.request.usage = Usage(completion_tokens=len(self._transcript.tokens))
        said, text = self.request.findings.said, self._transcript.text + self._unread
        said.withheld = "\n".join(filter(None, [text, said.withheld])) or None
        said.answered(self.message or text, blocked=bool(self.message))
        self.request.end("content_filter" if self.message else "stop")

    def fail(self, error: BaseException) -> None:
        self.request.findings.said.withheld = self._transcript.text + self._unread
        if isinstance(error, Exception):
            self.request.end("error", error)
        else:
            self.request.end("cancelled")

    def last_chunk(self) -> Chunk:
        self.request.recorded.result()
        if self.message:
            return Chunk(self.message, self.request.reply("content_filter", self.message, ()))
        text = self._transcript.text + self._unread
        return Chunk(text[self._sent :], self.request.reply("stop", text, self._draft.trace()))

    def _follow(self, length: int) -> None:
        engine = self._pipeline.engine
        passage = engine.renderer.framed(self._unread[:length], "more" if self._follower else "assistant")
        if not passage.tokens:
            return
        self._unread = self._unread[length:]
        self._follower = self._follower or engine.follower(passage.frame)
        readings = self._follower.read(passage.tokens) if self._terms.rules else []
        for n, (token, piece) in enumerate(zip(passage.tokens, passage.pieces(), strict=True)):
            self._draft.tokens.append(token)
            if not self._draft.review([reading[n : n + 1] for reading in readings], piece):
                self.message = self._draft.message
                return
