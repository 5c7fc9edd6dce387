"""What a guarded runnable gives out, and when."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise
from math import inf
from operator import add
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessageChunk, AnyMessage, BaseMessage, BaseMessageChunk
from langchain_core.output_parsers import BaseCumulativeTransformOutputParser
from langchain_core.runnables import AddableDict, Runnable, RunnableGenerator, RunnableLambda
from pydantic import ValidationError

from guardrail import Blocked, Chunk, InputError, Reply, Structured
from guardrail.session.screening import Item

from . import wrapping
from .messages import VERDICT, with_text

_ADDABLE = (str, BaseMessageChunk, AddableDict)


class HeldOutputs:
    """One run's chunks, held until the guard has released their text, so that they keep their other fields."""

    def __init__(self, chain: Runnable[Any, Any], output_key: str | None, streaming: bool) -> None:
        self.chain, self.output_key, self.streaming = chain, output_key, streaming
        self.held: deque[tuple[float, Any]] = deque()
        """Each chunk, with the number of characters that must be released before it is."""
        self.answers: list[Any] = []
        self.read = self.released = 0
        self.unmatched = ""
        """Released text whose chunks are still held."""
        self.masked = self.editable = False
        """Whether the released text has come to differ from the chunks', and whether the answer is one whole value."""
        self.error: Exception | None = None
        last = _last_step(self.chain)
        self.cumulative = isinstance(last, BaseCumulativeTransformOutputParser) and not last.diff

    @contextmanager
    def keeping_parser_errors(self) -> Iterator[None]:
        try:
            yield
        except (OutputParserException, ValidationError) as error:
            self.error = error

    def hold(self, output: Any) -> str:
        """Keeps a chunk back, and gives its text."""
        if self.output_key is not None and not isinstance(output, Mapping):
            raise InputError(f"'output_key' needs a chain that gives dicts, not {type(output).__name__}")
        if self.output_key is not None and self.output_key not in output:
            # Until the answer shows up, the key may be a mistake and this chunk the real answer.
            self.held.append((self.read + 1, output))
            return ""
        answer = self._answer(output)
        if self.cumulative:
            # Such a parser streams ever fuller copies of one value, of which the last is enough.
            self.answers, self.held = [answer], deque([(inf, output)])
            return ""
        self.answers.append(answer)
        text = _text(answer)
        self.read += len(text)
        only_text = isinstance(answer, str) or (isinstance(answer, BaseMessage) and not wrapping.beside_text(answer))
        self.held.append((self.read if only_text and self.streaming else inf, output))
        return text

    def structured(self) -> Iterator[Item]:
        """What can only be checked whole."""
        if self.output_key is not None and not self.answers and not self.error:
            raise InputError(f"the chain's output has no key {self.output_key!r}")
        values = wrapping.parser_error_text(self.error) if self.error else []
        yield from wrapping.cut_off(self.answers)
        self.editable = len(self.answers) == 1 and (
            self.cumulative or not isinstance(self.answers[0], str | BaseMessage)
        )
        if self.editable:
            yield from (Structured(self.answers[0], editable=True), Structured(values))
            return
        alone = [answer for answer in self.answers if not isinstance(answer, _ADDABLE)]
        for whole in _joined(self.answers, BaseMessageChunk) + _by_key(self.answers) + alone:
            values += wrapping.beside_text(whole) if isinstance(whole, BaseMessage) else [whole]
        if values:
            yield Structured(values)

    def release(self, chunk: Chunk) -> Iterator[Any]:
        if chunk.reply is None:
            yield from self._released(chunk.text)
        elif chunk.blocked:
            yield self._keyed(self._refusal(chunk.reply, chunk.separator * self.streaming))
        elif self.error:
            raise self.error
        else:
            self._mask_rest(self.unmatched + chunk.text, chunk.reply)
            yield from self._rest(chunk.reply)

    def _released(self, text: str) -> Iterator[Any]:
        """Chunks leave as they came up to the first mask. From there on their text leaves alone, and they follow."""
        self.unmatched += text
        self.released += len(text)
        while self.held and self.held[0][0] <= self.released and not self.masked:
            own = _text(self._answer(self.held[0][1]))
            self.masked = not self.unmatched.startswith(own)
            if not self.masked:
                self.unmatched = self.unmatched[len(own) :]
                yield self.held.popleft()[1]
        last = self.answers[-1]
        if self.masked and self.unmatched and isinstance(last, str | AIMessageChunk):
            text, self.unmatched = self.unmatched, ""
            yield self._keyed(text if isinstance(last, str) else AIMessageChunk(content=text, id=last.id))

    def _mask_rest(self, text: str, reply: Reply) -> None:
        """Puts the masked value, or the masked text that has yet to leave, into the chunks that are held."""
        if not self.editable and text == "".join(_text(self._answer(output)) for _, output in self.held):
            return
        outputs, self.held = [output for _, output in self.held], deque()
        for output in outputs:
            answer = self._answer(output)
            if self.editable and answer is self.answers[0] and reply.values[0] is not answer:
                output = self._with_answer(output, reply.values[0])
            elif not self.editable and isinstance(answer, str | BaseMessage):
                output, text = (
                    self._with_answer(output, text if isinstance(answer, str) else with_text(answer, text)),
                    "",
                )
            self.held.append((inf, output))
        if text:  # a placeholder can be longer than all the chunks that it stands for
            last = self.answers[-1]
            self.held.append(
                (inf, self._keyed(text if isinstance(last, str) else AIMessageChunk(content=text, id=last.id)))
            )

    def _with_answer(self, output: Any, answer: Any) -> Any:
        return answer if self.output_key is None else AddableDict({**output, self.output_key: answer})

    def _rest(self, reply: Reply) -> Iterator[Any]:
        for _, output in self.held:
            answer = self._answer(output)
            if isinstance(answer, BaseMessage) and (_is_whole(answer) or not self.streaming or _has_verdict(answer)):
                output = self._with_answer(output, wrapping.with_verdict(answer, reply))
            yield output
        last = self.answers[-1] if self.answers else None
        # Chunks with two verdicts could not be added up.
        if self.streaming and isinstance(last, AIMessageChunk) and not any(map(_has_verdict, self.answers)):
            yield self._keyed(wrapping.with_verdict(AIMessageChunk(content="", id=last.id), reply))

    def _answer(self, output: Any) -> Any:
        return output if self.output_key is None else output.get(self.output_key)

    def _refusal(self, reply: Reply, separator: str) -> Any:
        kind = type(self.answers[-1]) if self.answers else str if self.output_key else _output_type(self.chain)
        if self.error or self.cumulative or not issubclass(kind, str | BaseMessage):
            raise Blocked(reply)
        if issubclass(kind, str):
            return separator + reply.text
        held = [self._answer(output) for _, output in self.held]
        message = wrapping.refusal(reply, next(iter(_joined(held, BaseMessageChunk) or self.answers[-1:]), None))
        fields = message.model_dump(exclude={"type"}) | {"content": separator + reply.text}
        return AIMessageChunk(**fields) if self.streaming else message

    def _keyed(self, answer: Any) -> Any:
        return answer if self.output_key is None else AddableDict({self.output_key: answer})


def _text(answer: Any) -> str:
    return str(answer.text) if isinstance(answer, BaseMessage) else answer if isinstance(answer, str) else ""


def _is_whole(message: BaseMessage) -> bool:
    return not isinstance(message, BaseMessageChunk)


def _has_verdict(answer: Any) -> bool:
    return isinstance(answer, BaseMessage) and VERDICT in answer.response_metadata


def _last_step(chain: Any) -> Any:
    while inner := getattr(chain, "last", None) or getattr(chain, "bound", None):
        chain = inner
    return chain


def _joined(answers: list[Any], kind: type) -> list[Any]:
    parts = [answer for answer in answers if isinstance(answer, kind)]
    if len(parts) > 1 and isinstance(parts[0], AIMessageChunk):
        # Adding them one by one would parse the arguments of a tool call again for each chunk.
        return [parts[0] + parts[1:]]
    return [reduce(add, parts)] if parts else []


def _by_key(answers: list[Any]) -> list[Any]:
    """All that streamed dicts hold under each key. Adding them would fail on, or lose, values that don't add up."""
    dicts = [answer for answer in answers if isinstance(answer, AddableDict)]
    found = []
    for key in dict.fromkeys(key for each in dicts for key in each):
        parts = [each[key] for each in dicts if key in each]
        alone = [part for part in parts if not isinstance(part, _ADDABLE)]
        fullest = [part for part, later in pairwise(alone) if not _begins(part, later)] + alone[-1:]
        found.append({key: _joined(parts, str) + _joined(parts, BaseMessageChunk) + _by_key(parts) + fullest})
    return found


def _begins(part: Any, later: Any) -> bool:
    """Whether `later` is a fuller copy of `part`, as a JSON parser streams them."""
    if type(part) is not type(later):
        return False
    if isinstance(part, dict):
        return all(key in later and _begins(value, later[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) <= len(later) and all(map(_begins, part, later))
    return bool(
        later.startswith(part) if isinstance(part, str) else isinstance(part, int | float | None) and part == later
    )


def _output_type(chain: Any) -> type:
    """What a chain that never ran would have given. A function without annotations is taken to give text."""
    kind = chain.OutputType
    if kind is Any:
        return str if isinstance(_last_step(chain), RunnableLambda | RunnableGenerator) else object
    return BaseMessage if kind == AnyMessage else kind if isinstance(kind, type) else object
