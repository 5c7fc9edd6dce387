"""What every request passes: the key, the limits, and a watch for the client leaving."""

import asyncio
import json
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardrail.server.errors import ApiError, explain
from guardrail.server.metrics import Metrics
from guardrail.server.responses import frame
from guardrail.server.settings import Settings, is_loopback

_PATIENCE_SECONDS = 30
_CLIENT_LEFT = 499
_SHUTTING_DOWN = ApiError(503, "shutting_down", "the server is shutting down; try again")


def bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class RequestLimits:
    """Routes find the body in `request.state.body`, since `receive` is taken to watch for a disconnect."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._inside = 0
        metrics.in_flight.set_function(lambda: self._inside)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) == ("GET", "/health"):
            await self._app(scope, receive, send)
            return
        status, streaming, began = _CLIENT_LEFT, False, time.perf_counter()

        async def noting(message: Message) -> None:
            nonlocal status, streaming
            status, streaming = message.get("status", status), message.get("more_body", False)
            await send(message)

        try:
            self._authorise(Headers(scope=scope))
            await (self._queued if scope["method"] == "POST" else self._app)(scope, receive, noting)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except asyncio.CancelledError:  # uvicorn has waited long enough at shutdown, and would log a traceback
            if status == _CLIENT_LEFT:
                await _SHUTTING_DOWN.response()(scope, receive, noting)
            elif streaming:
                await send({"type": "http.response.body", "body": frame(json.dumps(_SHUTTING_DOWN.body()))})
        except Exception as error:
            await explain(error).response()(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - began)

    def _authorise(self, headers: Headers) -> None:
        if key := self._settings.api_key:
            if not secrets.compare_digest(bearer(headers).encode("latin-1"), key.encode()):
                raise ApiError(401, "invalid_api_key", "send this server's key as 'Authorization: Bearer KEY'")
        # A web page can reach loopback, by a form or by pointing its own name there.
        elif "origin" in headers or not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            raise ApiError(403, "not_local", "without an API key, this server answers only programs on loopback")

    async def _queued(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._inside >= self._settings.max_requests:
            raise ApiError(429, "queue_full", f"the server takes {self._settings.max_requests} requests at a time")
        self._inside += 1
        try:
            request = Request(scope, receive)
            request.state.body = await self._body(request)
            await self._until_disconnect(scope, receive, send)
        finally:
            self._inside -= 1

    async def _body(self, request: Request) -> bytes:
        body, limit = bytearray(), self._settings.max_body_bytes
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > limit:
                        raise ApiError(413, "body_too_large", f"the body is past the limit of {limit:,} bytes")
        except TimeoutError:
            raise ApiError(408, "body_too_slow", f"the body did not arrive in {_PATIENCE_SECONDS} seconds") from None
        return bytes(body)

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = False

        async def noting(message: Message) -> None:
            nonlocal sent
            sent = message["type"] == "http.response.body" and not message.get("more_body")
            # A client that has stopped reading would keep its place in the queue for ever.
            stalled = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, work.cancel)
            try:
                await send(message)
            finally:
                stalled.cancel()

        work, left = asyncio.ensure_future(self._app(scope, receive, noting)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            # A finished response also reads as a disconnect.
            if not sent:
                work.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            raise ClientDisconnect
        work.result()
