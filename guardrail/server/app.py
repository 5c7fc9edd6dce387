"""The routes."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from guardrail.guard import LatentGuard
from guardrail.server import local
from guardrail.server.answers import Envelope, Json, moderation
from guardrail.server.bodies import Chat, Completion, Moderation
from guardrail.server.errors import ApiError
from guardrail.server.limits import RequestLimits, bearer
from guardrail.server.metrics import Metrics
from guardrail.server.prompts import Prompts
from guardrail.server.responses import Answer
from guardrail.server.settings import Settings
from guardrail.server.upstream import Upstream


def create_app(guard: LatentGuard, settings: Settings) -> FastAPI:
    """The app closes `guard` when it shuts down."""
    metrics, prompts, name = Metrics(), Prompts(guard, settings.system_messages), guard.settings.model
    upstream = Upstream(settings.upstream, guard, prompts.defuse) if settings.upstream else None

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        # Here and no later: uvicorn raises the signal again once it has shut down.
        await asyncio.to_thread(guard.close)
        if upstream:
            await upstream.client.aclose()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(RequestLimits, settings=settings, metrics=metrics)

    def upstream_key(request: Request) -> str | None:
        # Our own key is not the upstream's to see.
        return settings.upstream_key or (None if settings.api_key else bearer(request.headers))

    def answer(body: Chat | Completion, request: Request) -> Response:
        chat, prompt = isinstance(body, Chat), prompts.read(body)
        own_id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        metadata = body.model_dump(include={"user", "metadata"}, exclude_none=True) | {"route": request.url.path}
        if upstream:
            envelope = Envelope(chat, own_id, body.model or name)
            pieces = upstream.answer(body, prompt, metadata, envelope, upstream_key(request))
        else:
            envelope = Envelope(chat, own_id, name)
            pieces = local.answer(guard, body, prompt, metadata | {"completion_id": own_id})
        return Answer(pieces, envelope, body, metrics)

    async def listed(request: Request) -> list[Json]:
        if upstream:
            return await upstream.models(upstream_key(request))
        created = int(guard.settings.time.timestamp())
        return [{"id": name, "object": "model", "created": created, "owned_by": "latentguard"}]

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return answer(Chat.parse(request.state.body), request)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return answer(Completion.parse(request.state.body), request)

    @app.post("/v1/moderations")
    async def moderations(request: Request) -> Response:
        body, own_id = Moderation.parse(request.state.body), f"modr-{uuid.uuid4().hex}"
        metadata = {"route": request.url.path, "moderation_id": own_id}
        results = []
        # One at a time, so that a client that has left costs one text at most.
        for text in body.input:
            check = await guard.acheck(text, body.role, metadata)
            metrics.count(check)
            results.append(moderation(check))
        return JSONResponse({"id": own_id, "model": name, "results": results})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await listed(request)})

    @app.get("/v1/models/{model:path}")
    async def model(request: Request, model: str) -> Response:
        for entry in await listed(request):
            if entry["id"] == model:
                return JSONResponse(entry)
        raise ApiError(404, "model_not_found", "there is no such model; see /v1/models", "model")

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"}) if guard.healthy else JSONResponse({"status": "failing"}, 503)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, "unknown_route", error.detail).response()

    return app
