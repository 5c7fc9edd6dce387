"""Sends an answer whole, or as server-sent events."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from guardrail.server.answers import Envelope, Json, Piece
from guardrail.server.bodies import Generation
from guardrail.server.errors import explain
from guardrail.server.metrics import Metrics

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """Starlette's streaming response would neither close its source on a disconnect nor let it set the status."""

    def __init__(self, pieces: AsyncGenerator[Piece], envelope: Envelope, body: Generation, metrics: Metrics) -> None:
        super().__init__()
        self._pieces, self._envelope, self._asked, self._metrics = pieces, envelope, body, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):
            # Until the first piece, a failure can still have a status of its own.
            piece = await self._next()
            if piece.ending and not self._asked.stream:
                await JSONResponse(self._envelope.whole(piece.text, piece.ending))(scope, receive, send)
            else:
                await self._stream(piece, send)

    async def _next(self) -> Piece:
        piece = await anext(self._pieces)
        if piece.ending:
            self._metrics.count(piece.ending.reply)
        return piece

    async def _stream(self, piece: Piece, send: Send) -> None:
        async def emit(event: Json) -> None:
            await send({"type": "http.response.body", "body": frame(json.dumps(event)), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await emit(self._envelope.chunk(piece, first=True))
            while not piece.ending:
                piece = await self._next()
                await emit(self._envelope.chunk(piece, first=False))
            if self._asked.stream_options.include_usage:
                await emit(self._envelope.usage_chunk(piece.ending))
            last = "[DONE]"
        except Exception as error:
            last = json.dumps(explain(error).body())
        await send({"type": "http.response.body", "body": frame(last)})


def frame(data: str) -> bytes:
    return f"data: {data}\n\n".encode()
