"""Errors in OpenAI's shape, with its status codes."""

import logging
from typing import Any

from ..errors import ContextFullError, DeviceError, OptionError, SeamlineError, UnsupportedError

log = logging.getLogger("seamline.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(SeamlineError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: BaseException) -> ApiError:
    """The server's own faults are logged too. What nobody foresaw is told only to the log."""
    match error:
        case ApiError():
            return error
        case ContextFullError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case OptionError() | UnsupportedError():
            return ApiError(400, str(error))
        case DeviceError():
            return ApiError(503, str(error), code="device_failed")
        case SeamlineError():
            log.error("A request failed: %s", error)
            return ApiError(500, str(error))
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
