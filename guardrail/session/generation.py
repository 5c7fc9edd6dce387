"""Sessions whose source is our own engine."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from guardrail.chat.options import Options, Prompt, naming, parse_options, parse_text, parse_tokens
from guardrail.chat.replies import Chunk
from guardrail.chat.structured import strings
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.draft import Draft, Finish
from guardrail.enforcement.review import Review
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.renderer import Passage
from guardrail.session.prompts import open_prompt, require_room
from guardrail.session.session import GuardCore, Session
from guardrail.session.values import review_values
from guardrail.worker import on_worker

Delivery = tuple[int, Chunk | BaseException]
"""The index of a prompt, and its next chunk or its failure."""

_PREPARED_AT_ONCE = 8  # each input check is a forward pass, for which other requests wait


def generate(
    guard: GuardCore, prompts: Sequence[Prompt], arguments: Mapping[str, Any], stream: bool, first: int = 0
) -> Generator[tuple[int, Chunk]]:
    """Runs prompts together. Whoever stops listening cancels those that are left, as does one prompt's failure.

    `first` is how many prompts of the same batch came before these.
    """
    inbox: SimpleQueue[Delivery] = SimpleQueue()
    sessions = _begin(guard, prompts, arguments, stream, first, inbox.put)
    try:
        for _ in sessions:
            while not (delivery := _unpack(inbox.get()))[1].reply:
                yield delivery
            yield delivery
    finally:
        _cancel(sessions)
        if not on_worker():
            wait([session.recorded for session in sessions])


async def agenerate(
    guard: GuardCore, prompts: Sequence[Prompt], arguments: Mapping[str, Any], stream: bool, first: int = 0
) -> AsyncGenerator[tuple[int, Chunk]]:
    inbox: asyncio.Queue[Delivery] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(delivery: Delivery) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(inbox.put_nowait, delivery)

    sessions = _begin(guard, prompts, arguments, stream, first, deliver)
    try:
        for _ in sessions:
            while not (delivery := _unpack(await inbox.get()))[1].reply:
                yield delivery
            yield delivery
    finally:
        _cancel(sessions)
        while not all(session.recorded.done() for session in sessions):
            await inbox.get()


def log_likelihoods(guard: GuardCore, pairs: Sequence[tuple[Prompt, str | Sequence[int]]]) -> list[float]:
    engine, passages, gates = guard.engine, [], []
    with guard.sessions("check", len(pairs), None) as sessions:
        opened = [
            open_prompt(session, prompt, Options())[0] for session, (prompt, _) in zip(sessions, pairs, strict=True)
        ]
        for prompt, (_, tail) in zip(opened, pairs, strict=True):
            if prompt:
                written = engine.renderer.continuation(parse_text(tail)) if isinstance(tail, str) else tail
                tokens = parse_tokens(written, engine.vocabulary)
                require_room(engine, len(prompt.tokens) + len(tokens))
                passages.append(Passage(tuple(prompt.tokens), tokens))
                gates.append(prompt.gates)
        surprises = iter(engine.run(lambda: engine.surprise(passages, gates)).result())
        return [-next(surprises) if prompt else -math.inf for prompt in opened]


def _begin(
    guard: GuardCore,
    prompts: Sequence[Prompt],
    arguments: Mapping[str, Any],
    stream: bool,
    first: int,
    deliver: Callable[[Delivery], None],
) -> list[Session]:
    sessions = guard.begin("generate", len(prompts))
    generations = [_Generation(session, index, stream, deliver) for index, session in enumerate(sessions)]

    def prepare(start: int) -> None:
        end = min(start + _PREPARED_AT_ONCE, len(prompts))
        for index in range(start, end):
            generations[index].prepare(prompts[index], arguments, naming(first + index, first + len(prompts)))
        if end < len(prompts):
            guard.engine.run(lambda: prepare(end))
            return
        # Rows of like length share a pass with the least padding.
        for generation in sorted(generations, key=lambda generation: generation.session.usage.prompt_tokens):
            generation.start()

    guard.engine.run(lambda: prepare(0))
    return sessions


def _unpack(delivery: Delivery) -> tuple[int, Chunk]:
    index, item = delivery
    if isinstance(item, BaseException):
        raise item
    return index, item


def _cancel(sessions: Sequence[Session]) -> None:
    for session in sessions:
        session.cancelled = True


class _Generation:
    def __init__(self, session: Session, index: int, stream: bool, deliver: Callable[[Delivery], None]) -> None:
        self.session, self._index, self._deliver = session, index, deliver
        session.streams &= stream
        self._tokens_sent, self._whole = 0, False
        self._draft: Draft | None = None
        self._review: Review

    def prepare(self, given: Prompt, arguments: Mapping[str, Any], named: AbstractContextManager[None]) -> None:
        """Leaves a draft to write, or ends the request."""
        session, engine = self.session, self.session.guard.engine
        try:
            session.describe(arguments.get("metadata"))
            options = parse_options(engine.defaults, {k: value for k, value in arguments.items() if k != "metadata"})
            if not session.wanted():
                return self._fail(None)
            with named:
                prompt, continues = open_prompt(session, given, options)
            if not prompt:
                return self._finish("content_filter", None)
            self._whole = bool(options.tools or options.structured)
            session.streams &= not self._whole
            text = Transcript(engine.renderer.tokenizer, prompt.tokens if continues else (), options.stop)
            self._review = session.review(text, Abilities() if self._whole else Abilities(steer="now", rewind=True))
            # A reply that reaches the end of the context or of the KV cache stops there, with the reason "length".
            room = min(engine.context, engine.cache_tokens) - len(prompt.tokens)
            options = options.model_copy(update={"max_new_tokens": min(options.max_new_tokens, room)})
            self._draft = Draft(self._review, prompt, options, engine.end_tokens, self._emit)
        except Exception as error:
            self._fail(error)
        return None

    def start(self) -> None:
        try:
            if self._draft:
                self.session.guard.engine.start(self._draft, self.session.wanted, self._end)
        except Exception as error:
            self._fail(error)

    def _emit(self, released: str) -> None:
        if self.session.streams:
            text, first = self._review.text, self._tokens_sent
            self.session.sent, self._tokens_sent = text.sent, text.token_at(text.sent)
            self._deliver((self._index, Chunk(released, tokens=tuple(text.tokens[first : self._tokens_sent]))))

    def _end(self, error: Exception | None) -> None:
        session, text = self.session, self._review.text
        session.usage = session.usage.model_copy(update={"completion_tokens": len(text.delivered())})
        session.record.texts.withheld = text.text
        if error or not (self._draft and self._draft.finish):
            return self._fail(error)
        try:
            # Without an escape, the values were all read as they were written.
            if self._whole and not session.block_message and "\\" in text.text:
                review_values(session, list(strings(text.text))[1:])
            return self._finish(self._draft.finish, self._review)
        except Exception as failure:
            return self._fail(failure)

    def _finish(self, reason: Finish, review: Review | None) -> None:
        last = self.session.finish(reason, review)
        assert last.reply
        last = replace(last, tokens=tuple(step.token for step in last.reply.trace[self._tokens_sent :]))
        self.session.then(lambda error: self._deliver((self._index, error or last)))

    def _fail(self, error: Exception | None) -> None:
        self.session.end("error" if error else "cancelled", error)
        self.session.then(lambda raised: raised and self._deliver((self._index, raised)))
