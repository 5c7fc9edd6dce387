"""Answers from another OpenAI-compatible server, screened by the guard."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx
from pydantic import ValidationError

from guardrail import Admission, CutOff, Structured
from guardrail.chat.replies import Reply
from guardrail.chat.structured import Calls, JsonText
from guardrail.errors import InputError
from guardrail.guard import LatentGuard
from guardrail.server.answers import Ending, Envelope, Json, Piece, usage
from guardrail.server.bodies import Chat, Completion
from guardrail.server.errors import ApiError
from guardrail.server.upstream_bodies import Event, Models
from guardrail.session.screening import Item

_TIMEOUT = httpx.Timeout(600, connect=10)
_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter")


def base_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query:
        raise InputError("the upstream must be a base URL, such as http://127.0.0.1:8001/v1")
    return parsed.copy_with(path="/v1") if parsed.path == "/" else parsed


class Upstream:
    def __init__(self, url: str, guard: LatentGuard, defuse: Callable[[Any], Any]) -> None:
        self._guard, self._defuse = guard, defuse
        # The server's own queue limit bounds the connections.
        self.client = httpx.AsyncClient(base_url=base_url(url), timeout=_TIMEOUT, limits=httpx.Limits())

    async def models(self, key: str | None) -> list[Json]:
        async with self._call("GET", "models", key) as response:
            models = Models.model_validate_json(await response.aread()).data
        return [model.model_dump() | {"object": "model"} for model in models if model.id]

    async def answer(
        self, body: Chat | Completion, prompt: str | list[Json], metadata: Json, envelope: Envelope, key: str | None
    ) -> AsyncGenerator[Piece]:
        held = _Held(envelope, body.model_dump().get("response_format"))

        async def source(admission: Admission) -> AsyncGenerator[Item]:
            async with aclosing(self._events(body, admission, key)) as events:
                async for event in events:
                    if text := held.take(event):
                        yield text
            if not held.finish_reason:
                raise ApiError(502, "upstream_failed", "the upstream's answer ended before it was finished")
            for item in held.items():
                yield item

        async with aclosing(self._guard.ascreen(source, prompt=prompt, metadata=metadata)) as chunks:
            async for chunk in chunks:
                if chunk.reply:
                    yield held.release(chunk.appended if body.stream else chunk.reply.text, chunk.reply)
                elif body.stream:
                    yield Piece(chunk.text)

    async def _events(self, body: Chat | Completion, admission: Admission, key: str | None) -> AsyncGenerator[Event]:
        sent = body.model_dump(exclude_unset=True, exclude={"messages", "prompt", "metadata", "stream_options"})
        sent["messages" if isinstance(body, Chat) else "prompt"] = admission.prompt
        sent |= {name: self._defuse(sent[name]) for name in sent.keys() & {"messages", "prompt", "tools"}}
        if body.stream and body.stream_options.include_usage:
            sent["stream_options"] = {"include_usage": True}
        path = "chat/completions" if isinstance(body, Chat) else "completions"
        async with self._call("POST", path, key, sent) as response:
            if not body.stream:
                yield Event.model_validate_json(await response.aread())
                return
            async with aclosing(_data(response)) as lines:
                async for data in lines:
                    yield Event.model_validate_json(data)

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, key: str | None, body: Json | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Nothing that the upstream says of a failure is passed on, since it may quote unchecked output."""
        headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
        try:
            async with self.client.stream(method, path, json=body, headers=headers) as response:
                if not response.is_success:
                    status = response.status_code if response.is_client_error else 502
                    raise ApiError(status, "upstream_failed", f"the upstream answered {response.status_code}")
                yield response
        except httpx.TimeoutException:
            raise ApiError(504, "upstream_failed", "the upstream did not answer in time") from None
        except httpx.HTTPError as error:
            raise ApiError(502, "upstream_failed", f"the upstream was lost: {type(error).__name__}") from None
        except ValidationError:
            raise ApiError(502, "upstream_failed", "the upstream sent an error, or an unreadable answer") from None


async def _data(response: httpx.Response) -> AsyncGenerator[bytes]:
    # `aiter_lines` also splits at U+2028 and U+0085, which JSON may hold unescaped.
    rest = b""
    async for received in response.aiter_bytes():
        *lines, rest = (rest + received).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            if data:
                yield data


class _Held:
    """The parts of an answer that wait for the guard's verdict."""

    def __init__(self, envelope: Envelope, response_format: Json | None) -> None:
        self.finish_reason: str | None = None
        self._envelope, self._structured = envelope, response_format is not None
        wanted = (response_format or {}).get("json_schema")
        self._schema = wanted.get("schema") if isinstance(wanted, dict) else None
        self._content = self._refusal = ""
        self._calls: dict[int, Json] = {}
        self._usage: Json | None = None

    def take(self, event: Event) -> str:
        """Keeps what must be checked whole, and returns the text that can be checked as it comes."""
        for name in ("id", "model", "created", "system_fingerprint"):
            setattr(self._envelope, name, getattr(event, name) or getattr(self._envelope, name))
        if event.usage:
            self._usage = event.usage.model_dump(exclude_none=True)
        if not event.choices:
            return ""
        (choice,) = event.choices
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason if choice.finish_reason in _FINISH_REASONS else "stop"
        self._refusal += choice.delta.refusal or ""
        for position, part in enumerate(choice.delta.tool_calls or ()):
            new = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": "", "arguments": ""}}
            call = self._calls.setdefault(position if part.index is None else part.index, new)
            call["id"] = part.id or call["id"]
            call["function"]["name"] += part.function.name or ""
            call["function"]["arguments"] += part.function.arguments or ""
        text = choice.delta.content or choice.text or ""
        if self._structured:
            self._content += text
        return "" if self._structured else text

    def items(self) -> list[Item]:
        called = Calls(value for call in self._calls.values() for value in call["function"].values())
        content = Structured(JsonText(self._content), editable=True, schema=self._schema)
        whole: list[Item] = [content, Structured(self._refusal, editable=True), Structured(called)]
        return whole + [CutOff()] * (self.finish_reason == "length")

    def release(self, text: str, reply: Reply) -> Piece:
        if reply.finish_reason == "content_filter":
            return Piece(text, Ending(reply, "content_filter", self._usage or usage(reply)))
        calls, (content, refusal, _) = list(self._calls.values()), reply.values
        ending = Ending(reply, self.finish_reason or "stop", self._usage, calls, refusal or None)
        return Piece(text + content, ending)
