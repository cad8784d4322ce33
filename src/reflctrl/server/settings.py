"""What the operator decides. No request can change any of it."""

from dataclasses import dataclass

from ..options import DEFAULT_MAX_QUEUE, DEFAULT_MAX_TOKENS, Effort

MAX_BODY_BYTES = 2 * 1024 * 1024
MAX_CHOICES = 16


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, for clients
    effort: Effort | None = None  # for requests that ask for neither an effort nor a strength
    strength: float | None = None
    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    max_queue: int = DEFAULT_MAX_QUEUE
    api_key: str | None = None
    local_only: bool = True  # clients must call it by a loopback name
