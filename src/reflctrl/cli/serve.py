"""`reflctrl serve`"""

import signal
import socket
import sys
from typing import Annotated

from typer import Option

from ..errors import ReflctrlError
from ..options import (
    DEFAULT_EFFORT,
    DEFAULT_MAX_BATCH,
    DEFAULT_MAX_QUEUE,
    DEFAULT_MAX_TOKENS,
    DEFAULT_MODEL,
    Effort,
)
from . import shared


def serve(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, Option(help="Beyond this machine, it needs --api-key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, Option(envvar="REFLCTRL_API_KEY", help="Clients must send this key.")
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Serve anyone who can reach --host.")
    ] = False,
    effort: Annotated[
        Effort | None,
        Option(
            help=f"For requests that name none. [default: {DEFAULT_EFFORT} if tuned, else high]"
        ),
    ] = None,
    strength: Annotated[float | None, Option(help="For those requests, in place of that.")] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model. [default: --model]")
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, help="The most responses that wait for a place in the batch.")
    ] = DEFAULT_MAX_QUEUE,
    model: shared.Model = DEFAULT_MODEL,
    direction: shared.DirectionFile = None,
    allow_other_model: shared.AllowOtherModel = False,
    engine: shared.Engine = "local",
    device: shared.Device = None,
    precision: shared.Precision = "auto",
    max_batch: shared.MaxBatch = DEFAULT_MAX_BATCH,
    temperature: shared.Temperature = None,
    max_tokens: Annotated[
        int, Option(min=1, help="For requests that set no limit.")
    ] = DEFAULT_MAX_TOKENS,
    keywords: shared.Keywords = None,
    tags: shared.OwnTags = None,
) -> None:
    """Serve OpenAI's chat and responses APIs, and a playground."""
    from ..server.guard import is_loopback
    from ..server.settings import Settings

    if not (is_loopback(host) or api_key or no_api_key):
        raise ReflctrlError(
            f"--host {host} reaches beyond this machine; set --api-key (or REFLCTRL_API_KEY), or "
            "pass --no-api-key to serve anyone"
        )
    with _bind(host, port) as bound:  # before the model loads, in case the port is taken
        reasoner = shared.load(
            model,
            tags,
            direction=direction,
            allow_other_model=allow_other_model,
            engine=engine,
            device=device,
            precision=precision,
            keywords=keywords,
            max_batch=max_batch,
        )
        from ..server.run import Server
        from ..steering.efforts import default_effort

        if effort is None and strength is None:
            effort = default_effort(reasoner.direction) or "high"
        local_only = not (api_key or no_api_key)
        settings = Settings(
            name or model, effort, strength, max_tokens, temperature, max_queue, api_key, local_only
        )
        server = Server(reasoner, settings, bound)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        place = f"[{host}]" if ":" in host else host
        default = f"effort {effort}" if effort else f"strength {strength:g}"
        print(f"Serving {settings.name}, by default at {default}", file=sys.stderr)
        print(f"http://{place}:{bound.getsockname()[1]}", flush=True)
        server.run()


def _bind(host: str, port: int) -> socket.socket:
    # Naming the protocol makes asyncio turn off the delay that would hold back each token.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise ReflctrlError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return bound
