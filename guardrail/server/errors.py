"""What each kind of failure looks like to an OpenAI client."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from guardrail.errors import AuditError, GuardError, InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(GuardError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"'{param}' {reason}", param)


def explain(error: Exception) -> ApiError:
    """The error as a client may see it. One that isn't the client's is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, "invalid_input", str(error))
    # Only our own errors are known to quote no withheld text.
    logging.getLogger(__name__).error("a request failed: %s", error if isinstance(error, GuardError) else type(error))
    if isinstance(error, AuditError):
        return ApiError(503, "audit_failed", "the audit log can't be written, so requests fail")
    return ApiError(500, "guard_failed", "the request could not be guarded; see the server's log")
