"""How a line is linked to its writer's line before, and how that link is read back."""

import hashlib
import hmac
import json
import os
import re
from typing import Any

from guardrail.audit.events import Link
from guardrail.errors import AuditError

KEY_VARIABLE = "LATENTGUARD_AUDIT_KEY"

_OPENING = b'"chain":{"writer":'
_LINK = re.compile(
    rb'"chain":\{"writer":"([0-9a-f]{32})","sequence":([0-9]{1,19}),"previous":"([0-9a-f]{64}|)",'
    rb'"keyed":(true|false),"hash":"([0-9a-f]{64})"\}\}'
)
_CLOSING = b'"}}'


def find_key(key: str | bytes | None) -> bytes | None:
    """The key given, or else the environment's."""
    if key is None:
        key = os.environ.get(KEY_VARIABLE)
    if key is None:
        return None
    # A secret that failed to load must not turn into a log that anyone can rewrite.
    if not key:
        raise AuditError(f"the audit key is empty; give a secret, or give none and unset {KEY_VARIABLE}")
    return key.encode(errors="surrogateescape") if isinstance(key, str) else key


def seal(event: dict[str, Any], writer: str, sequence: int, previous: str, key: bytes | None) -> tuple[bytes, str]:
    """The event's line and its hash, which covers each byte before it and so the previous hash too."""
    fields = {name: value for name, value in event.items() if name != "chain"}
    fields["chain"] = {"writer": writer, "sequence": sequence, "previous": previous, "keyed": bool(key), "hash": ""}
    covered = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode().removesuffix(_CLOSING)
    digest = _digest(covered, key)
    return covered + digest.encode() + _CLOSING, digest


def read_link(line: bytes) -> Link | None:
    """The link that ends a line, if it is spelled exactly as `seal` spells it."""
    match = _LINK.fullmatch(line, max(line.rfind(_OPENING), 0))
    if not match:
        return None
    writer, sequence, previous, keyed, digest = (group.decode() for group in match.groups())
    return Link(writer=writer, sequence=int(sequence), previous=previous, keyed=keyed == "true", hash=digest)


def matches(line: bytes, link: Link, key: bytes | None) -> bool:
    return hmac.compare_digest(_digest(line[: -len(link.hash) - len(_CLOSING)], key), link.hash)


def is_torn(line: bytes) -> bool:
    """Whether it opens like an event and never closes."""
    if not line or not b'{"'.startswith(line[:2]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode("latin-1"))
    except (ValueError, RecursionError):
        return not re.search(rb'[0-9a-f]{64}"\}[^}]|"hash":"[^"]*"\}\}$', line[-200:])
    return False


def _digest(covered: bytes, key: bytes | None) -> str:
    return (hmac.new(key, covered, "sha256") if key else hashlib.sha256(covered)).hexdigest()
