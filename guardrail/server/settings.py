"""How a server is set up."""

import ipaddress
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    upstream: str | None = None
    upstream_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 1_000_000
    max_requests: int = 64
    """Running and waiting ones together."""
    system_messages: bool = True
    drain_seconds: int = 30


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
