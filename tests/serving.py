"""A real server on a free port, for the length of a `with` block."""

import json
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import openai

from reflctrl.server.run import Server
from reflctrl.server.settings import Settings

QUESTION = [{"role": "user", "content": "Why?"}]


@dataclass
class Served:
    port: int
    reasoner: object = None
    key: str = "none"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def chat(self, messages=QUESTION, stream=False, **fields):
        return self.client.chat.completions.create(
            model="tiny", messages=messages, stream=stream, extra_body=fields
        )

    def send(self, path, body=None, **headers):
        """The status and the text."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            request = urllib.request.Request(self.url + path, data, headers)
            with urllib.request.urlopen(request, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def begin(self, body, length=None):
        """A connection on which a request has been sent, and nothing read."""
        data, connection = json.dumps(body), socket.create_connection(("127.0.0.1", self.port))
        head = f"Host: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}{data}".encode())
        return connection

    def metric(self, name):
        lines = self.send("/metrics", Authorization=f"Bearer {self.key}")[1].splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), 0)

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.01)


@contextmanager
def serving(reasoner, **settings):
    with socket.create_server(("127.0.0.1", 0)) as bound:
        server = Server(reasoner, Settings("tiny", **{"max_tokens": 200} | settings), bound)
        served = Served(bound.getsockname()[1], reasoner, settings.get("api_key", "none"))
        (thread := threading.Thread(target=server.run)).start()
        try:
            yield served
        finally:
            server.stop()
            thread.join()
