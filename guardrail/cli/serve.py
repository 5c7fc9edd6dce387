"""`latentguard serve`: the guard behind OpenAI's HTTP API."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from guardrail.cli.flags import GuardFlags, with_flags
from guardrail.cli.terminal import note
from guardrail.errors import GuardError, InputError
from guardrail.server.settings import Settings


@with_flags
def serve(
    flags: GuardFlags,
    host: Annotated[str, Option(help="Anything but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LATENTGUARD_API_KEY", help="The key that clients must send.")
    ] = None,
    upstream: Annotated[str | None, Option(metavar="URL", help="Guard this OpenAI-compatible server.")] = None,
    upstream_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LATENTGUARD_UPSTREAM_KEY", help="The key to send upstream.")
    ] = None,
    max_body_bytes: Annotated[int, Option(min=1, help="A larger body gets 413.")] = Settings.max_body_bytes,
    max_requests: Annotated[int, Option(min=1, help="One more at a time gets 429.")] = Settings.max_requests,
    system_messages: Annotated[bool, Option(help="Accept system messages, which no policy reads.")] = True,
    drain_seconds: Annotated[int, Option(min=1, help="How long shutdown waits for requests.")] = Settings.drain_seconds,
) -> None:
    """Serve the guard over OpenAI's HTTP API."""
    if not all(map(find_spec, ("fastapi", "httpx", "prometheus_client", "uvicorn"))):
        raise GuardError("the server's libraries are missing; run: pip install '.[server]'")
    if api_key is not None and not api_key.strip():
        raise InputError("the API key is empty")
    from guardrail.server.listening import bind, run, url

    settings = Settings(api_key, upstream, upstream_key, max_body_bytes, max_requests, system_messages, drain_seconds)
    with bind(host, port, settings) as listener:
        from guardrail.server.app import create_app
        from guardrail.server.upstream import base_url

        if upstream is not None:
            base_url(upstream)
        with flags.open() as guard:
            app = create_app(guard, settings)
            listener.listen()
            note(f"Serving on {url(listener)}")
            run(app, listener, settings)
