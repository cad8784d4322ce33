"""Failures, in the shape that OpenAI's clients read."""

from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def invalid(cls, error: ValidationError) -> "ApiError":
        """Of a union's complaints, the deepest is about the form that the client meant."""
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
        # A location also holds the names of the union's types, which mean nothing to a client.
        place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))[:200]
        reason = "not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
        return cls(400, f"{place or 'the body'}: {reason}", place or None)

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": fields | {"param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))
