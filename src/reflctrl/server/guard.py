"""Who may ask, and how much."""

import ipaddress
import secrets

from starlette.requests import Request

from .errors import ApiError
from .settings import MAX_BODY_BYTES, Settings


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_origin(request: Request, settings: Settings) -> None:
    """Keep out other sites' pages, which can post to a local port or point their name at it."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    name = host.partition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
    if settings.local_only and not is_loopback(name):
        raise ApiError(403, "without an API key, this server answers only as localhost")
    if origin is not None and origin.partition("://")[2] != host:
        raise ApiError(403, "this server does not answer pages from other origins")


def check_key(request: Request, settings: Settings) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if settings.api_key and not (
        scheme.lower() == "bearer"
        and secrets.compare_digest(given.encode("latin-1"), settings.api_key.encode())
    ):
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
