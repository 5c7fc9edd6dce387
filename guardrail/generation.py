"""One generation on its way: messages, input check, engine, released text, audit event."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from guardrail.audit.events import Outcome, Usage
from guardrail.enforcement.draft import Draft, Finish
from guardrail.enforcement.terms import Opening, Terms
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.engine import Engine
from guardrail.engines.renderer import Passage
from guardrail.errors import InputError
from guardrail.inspection import Inspector
from guardrail.options import Encoded, Options, Prompt, naming, parse_options, parse_prompt, parse_text, parse_tokens
from guardrail.replies import Chunk
from guardrail.request import Ledger, Request
from guardrail.structured import strings
from guardrail.worker import on_worker

Delivery = tuple[int, Chunk | BaseException]
"""The index of a prompt, and its next chunk or its failure."""

_PREPARED_AT_ONCE = 8  # each input check is a forward pass, for which other requests wait


@dataclass(frozen=True)
class Pipeline:
    """Runs prompts together. Whoever stops listening cancels those that are left, as does one prompt's failure.

    `first` is how many prompts of the same batch came before these.
    """

    engine: Engine
    inspector: Inspector
    ledger: Ledger
    terms: Terms

    def run(
        self, prompts: Sequence[Prompt], arguments: Mapping[str, Any], stream: bool, first: int = 0
    ) -> Generator[tuple[int, Chunk]]:
        inbox: SimpleQueue[Delivery] = SimpleQueue()
        requests = self._begin(prompts, arguments, stream, first, inbox.put)
        try:
            for _ in requests:
                while not (delivery := _unpack(inbox.get()))[1].reply:
                    yield delivery
                yield delivery
        finally:
            _cancel(requests)
            if not on_worker():
                wait([request.recorded for request in requests])

    async def arun(
        self, prompts: Sequence[Prompt], arguments: Mapping[str, Any], stream: bool, first: int = 0
    ) -> AsyncGenerator[tuple[int, Chunk]]:
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(delivery: Delivery) -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(inbox.put_nowait, delivery)

        requests = self._begin(prompts, arguments, stream, first, deliver)
        try:
            for _ in requests:
                while not (delivery := _unpack(await inbox.get()))[1].reply:
                    yield delivery
                yield delivery
        finally:
            _cancel(requests)
            while not all(request.recorded.done() for request in requests):
                await inbox.get()

    def open(self, given: Prompt, options: Options, request: Request) -> Opening | str:
        """Where the reply starts after the input check, or the message that blocks it. Runs on the engine's thread."""
        renderer, prompt = self.engine.renderer, parse_prompt(given)
        if options.tools and (isinstance(prompt, str) or not renderer.supports_tools):
            raise InputError("tools need a list of messages, and a model whose chat template has tools")

        def render(prompt: str | list[dict[str, Any]]) -> list[int]:
            if isinstance(prompt, str):
                return renderer.text(prompt, self.engine.context)
            return renderer.chat(prompt, options.tools, self.engine.context)

        tokens = parse_tokens(given.tokens if isinstance(given, Encoded) else render(prompt), self.engine.vocabulary)
        request.usage = Usage(prompt_tokens=len(tokens))
        self._fits(len(tokens) + 1)
        if not tokens:
            raise InputError("the prompt is empty")
        instead: Outcome = "flag" if options.tools or options.structured else "steer"
        admission = self.inspector.admit(prompt, request.findings, instead)
        if admission.blocked_with:
            return admission.blocked_with
        if admission.prompt is not prompt:
            tokens = render(admission.prompt)
            request.usage = Usage(prompt_tokens=len(tokens))
            self._fits(len(tokens) + 1)
        if isinstance(prompt, str):
            return Opening(tokens, len(tokens), admission.steered, continues=True)
        return Opening(tokens, renderer.last_turn_length(prompt), admission.steered, prompt[-1]["role"] == "assistant")

    def log_likelihoods(self, pairs: Sequence[tuple[Prompt, str | Sequence[int]]]) -> list[float]:
        def measure(requests: list[Request]) -> list[float]:
            openings = [self.open(p, Options(), request) for (p, _), request in zip(pairs, requests, strict=True)]
            passages, gates = [], []
            for opening, (_, tail) in zip(openings, pairs, strict=True):
                if isinstance(opening, Opening):
                    written = self.engine.renderer.continuation(parse_text(tail)) if isinstance(tail, str) else tail
                    tokens = parse_tokens(written, self.engine.vocabulary)
                    self._fits(len(opening.tokens) + len(tokens))
                    passages.append(Passage(tuple(opening.tokens), tokens))
                    gates.append(self.terms.gates(opening.steered))
            surprises = iter(self.engine.surprise(passages, gates))
            return [-next(surprises) if isinstance(opening, Opening) else -math.inf for opening in openings]

        with self.ledger.requests("check", len(pairs), None) as requests:
            return self.engine.run(lambda: measure(requests)).result()

    def _fits(self, tokens: int) -> None:
        if tokens > self.engine.context:
            raise InputError(
                f"the prompt needs {tokens:,} tokens with its reply, and this model takes {self.engine.context:,}"
            )
        if tokens > self.engine.cache_tokens:
            raise InputError(
                f"the prompt needs {tokens:,} tokens with its reply, and the KV cache holds "
                f"{self.engine.cache_tokens:,}; shorten it, or raise 'kv_cache_size'"
            )

    def _begin(
        self,
        prompts: Sequence[Prompt],
        arguments: Mapping[str, Any],
        stream: bool,
        first: int,
        deliver: Callable[[Delivery], None],
    ) -> list[Request]:
        requests = self.ledger.begin("generate", len(prompts))
        generations = [_Generation(self, request, index, stream, deliver) for index, request in enumerate(requests)]

        def prepare(start: int) -> None:
            end = min(start + _PREPARED_AT_ONCE, len(prompts))
            for index in range(start, end):
                generations[index].prepare(prompts[index], arguments, naming(first + index, first + len(prompts)))
            if end < len(prompts):
                self.engine.run(lambda: prepare(end))
                return
            # Rows of like length share a pass with the least padding.
            for generation in sorted(generations, key=lambda generation: generation.request.usage.prompt_tokens):
                generation.start()

        self.engine.run(lambda: prepare(0))
        return requests


def _unpack(delivery: Delivery) -> tuple[int, Chunk]:
    index, item = delivery
    if isinstance(item, BaseException):
        raise item
    return index, item


def _cancel(requests: Sequence[Request]) -> None:
    for request in requests:
        request.cancelled = True


class _Generation:
    def __init__(
        self, pipeline: Pipeline, request: Request, index: int, stream: bool, deliver: Callable[[Delivery], None]
    ) -> None:
        self.request = request
        self._pipeline, self._index, self._deliver = pipeline, index, deliver
        # While the log can't be written, no text leaves ahead of its event.
        self._stream = stream and pipeline.ledger.writable
        self._sent = self._tokens_sent = 0
        self._whole = False
        self._draft: Draft | None = None
        self._result: tuple[Finish, str] = ("stop", "")
        self.request.then(self._conclude)

    def prepare(self, prompt: Prompt, arguments: Mapping[str, Any], named: AbstractContextManager[None]) -> None:
        """Leaves a draft to write, or ends the request."""
        request, engine = self.request, self._pipeline.engine
        try:
            request.describe(arguments.get("metadata"))
            chosen = {name: value for name, value in arguments.items() if name != "metadata"}
            options = parse_options(engine.defaults, chosen)
            if not request.wanted():
                return request.end("cancelled")
            with named:
                opening = self._pipeline.open(prompt, options, request)
            if isinstance(opening, str):
                return self._finish("content_filter", opening)
            terms = self._pipeline.terms
            self._whole = bool(options.tools or options.structured)
            if self._whole:
                terms, self._stream = terms.unsteered(), False
            transcript = Transcript(
                engine.renderer.tokenizer, opening.tokens if opening.continues else (), options.stop
            )
            options = _within(options, min(engine.context, engine.cache_tokens) - len(opening.tokens))
            self._draft = Draft(terms, opening, options, transcript, request.findings, self._emit)
        except Exception as error:
            request.end("error", error)
        return None

    def start(self) -> None:
        try:
            if self._draft:
                self._pipeline.engine.start(self._draft, self.request.wanted, self._end)
        except Exception as error:
            self.request.end("error", error)

    def _emit(self, text: str) -> None:
        if self._stream and self._draft:
            transcript, first = self._draft.transcript, self._tokens_sent
            self._sent, self._tokens_sent = transcript.sent, transcript.tokens_sent()
            self._deliver((self._index, Chunk(text, tokens=tuple(transcript.tokens[first : self._tokens_sent]))))

    def _end(self, error: Exception | None) -> None:
        draft, request = self._draft, self.request
        assert draft
        request.usage = request.usage.model_copy(update={"completion_tokens": len(draft.transcript.delivered())})
        request.findings.said.withheld = draft.transcript.text
        if error or not draft.finish:
            return request.end("error" if error else "cancelled", error)
        text, message = draft.transcript.text, draft.message
        try:
            if self._whole and not message and "\\" in text:  # without an escape, the values were all read as written
                message = self._pipeline.inspector.vet(list(strings(text))[1:], request.findings) or ""
        except Exception as failure:
            return request.end("error", failure)
        return self._finish("content_filter" if message else draft.finish, message or text)

    def _finish(self, reason: Finish, text: str) -> None:
        self._result = (reason, text)
        self.request.findings.said.answered(text, blocked=reason == "content_filter")
        self.request.end(reason)

    def _conclude(self, error: BaseException | None) -> None:
        if error:
            self._deliver((self._index, error))
            return
        reason, text = self._result
        blocked = reason == "content_filter"
        trace = self._draft.trace() if self._draft and not blocked else ()
        tokens = tuple(step.token for step in trace[self._tokens_sent :])
        chunk = Chunk(text if blocked else text[self._sent :], self.request.reply(reason, text, trace), tokens)
        self._deliver((self._index, chunk))


def _within(options: Options, room: int) -> Options:
    """A reply that reaches the end of the context or of the KV cache stops there, with the reason "length"."""
    return options.model_copy(update={"max_new_tokens": min(options.max_new_tokens, room)})
