"""Listening, and running the engine beside the connections."""

import socket
import threading
import time

import uvicorn

from ..reasoner import Reasoner
from .app import create_app
from .settings import Settings
from .worker import Worker

_PATIENCE = 10  # seconds after the last token, at shutdown, for clients to finish


class Server:
    def __init__(self, reasoner: Reasoner, settings: Settings, bound: socket.socket) -> None:
        # A default that cannot be served should fail now. This also compiles the kernels.
        reasoner.generate("Hello", settings.strength, effort=settings.effort, max_tokens=2)
        reasoner.requests("Hello", max_tokens=settings.max_tokens, temperature=settings.temperature)
        self._worker, self._socket = Worker(reasoner.engine, settings.max_queue), bound
        app = create_app(reasoner, settings, self._worker)
        self._http = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
        bound.listen()

    def run(self) -> None:
        """Until `stop`. The engine keeps this thread, since its kernels' threads belong to it."""
        threading.Thread(target=self._serve, daemon=True).start()
        self._worker.run()

    def stop(self) -> None:
        """Accept no more, and finish what was accepted. A second call does not wait for that."""
        if self._http.should_exit:
            self._worker.stop()
        else:
            self._http.should_exit = True
            threading.Thread(target=self._give_up_on_stalled_clients, daemon=True).start()

    def _give_up_on_stalled_clients(self) -> None:
        busy = time.monotonic()
        while time.monotonic() - busy < _PATIENCE:
            time.sleep(0.1)
            busy = time.monotonic() if self._worker.running else busy
        self._worker.stop()

    def _serve(self) -> None:
        try:
            self._http.run([self._socket])
        finally:
            self._worker.stop()
