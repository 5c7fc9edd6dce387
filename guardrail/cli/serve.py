"""`latentguard serve`: the guard behind OpenAI's HTTP API."""

import json
from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from guardrail.cli.flags import GuardFlags, with_flags
from guardrail.cli.terminal import note
from guardrail.errors import GuardError, InputError
from guardrail.server.settings import Settings


class Engine(StrEnum):
    LOCAL = "local"
    VLLM = "vllm"


@with_flags
def serve(
    flags: GuardFlags,
    engine: Annotated[Engine | None, Option(help="What runs the model.", show_default="local")] = None,
    engine_option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For vLLM or transformers; JSON or text. Repeatable.")
    ] = None,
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
        raise GuardError("the server's libraries are missing; in LatentGuard's folder, run: pip install '.[server]'")
    # A key read from a file ends in a newline, which no header can carry.
    api_key, upstream_key = (key and key.strip() for key in (api_key, upstream_key))
    if api_key == "":
        raise InputError("the API key is empty")
    options = dict(map(_option, engine_option or ()))
    from guardrail.server.listening import bind, run, url

    settings = Settings(api_key, upstream, upstream_key, max_body_bytes, max_requests, system_messages, drain_seconds)
    with bind(host, port, settings) as listener:
        from guardrail.server.app import create_app
        from guardrail.server.upstream import base_url

        if upstream is not None:
            base_url(upstream)
        with flags.open(engine and engine.value, **options) as guard:
            app = create_app(guard, settings)
            listener.listen()
            note(f"Serving on {url(listener)}")
            run(app, listener, settings)


def _option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    name = name.strip().lstrip("-").replace("-", "_")
    if not equals or not name:
        raise InputError(f"--engine-option takes NAME=VALUE, such as tensor_parallel_size=2, not {text!r:.60}")
    if name in ("dtype", "device", "quantize", "fast", "name"):
        raise InputError(f"'{name}' is no engine option; see --help for its flag")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
