"""The socket, and uvicorn on it."""

import gc
import socket

import uvicorn
from starlette.types import ASGIApp

from guardrail.errors import InputError
from guardrail.server.settings import Settings, is_loopback


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Takes the port without listening yet, so that a mistake shows before a model is loaded."""
    if not (settings.api_key or is_loopback(host)):
        raise InputError(f"listening on {host!r} needs an API key; set LATENTGUARD_API_KEY or give --api-key")
    listener = None
    try:
        # With IPv4 first, "localhost" is also reached as 127.0.0.1.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise InputError(f"can't listen on {host}:{port}: {error.strerror}") from None
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def run(app: ASGIApp, listener: socket.socket, settings: Settings) -> None:
    _collect_promptly()
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=settings.drain_seconds)
    uvicorn.Server(config).run([listener])


def _collect_promptly() -> None:
    """Requests end in reference cycles that hold their bodies, and the CLI starts with a slow collector."""
    gc.collect()
    gc.freeze()
    # Full collections are paced by what survived the last one, which now leaves out the libraries and the model.
    gc.collect()
    gc.set_threshold(2000)
