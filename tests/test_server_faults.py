"""Refusals, limits, clients that leave, failures, and shutting down."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import torch
from serving import QUESTION, Served, serving

from reflctrl import Control
from reflctrl.engine.local.batch import Batch

CHAT, BODY = "/v1/chat/completions", {"messages": QUESTION, "max_tokens": 5}
RUNNING, QUEUED = "reflctrl_running", "reflctrl_queue_depth"


@pytest.fixture(scope="module")
def served():
    with serving(tiny.reasoner(tiny.talker())) as served:
        yield served


def error_of(served, path, body, **headers):
    status, text = served.send(path, body, **headers)
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error["message"]


def asking(content):
    return {"messages": [{"role": "user", "content": content}]}


def calling(arguments):
    call = {"id": "1", "function": {"name": "add", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        (asking([{"type": "image_url", "image_url": {"url": "x"}}]), "content.0.type"),
        (asking("\ud800"), "Invalid JSON"),
        (asking("x" * 2000), "holds 1,024"),
        ({"n": 17}, "n: "),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": float("nan")}, "top_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"stop": [""]}, "stop"),
        ({"reflection_strength": 1e9}, "strength"),
        ({"reasoning_effort": "low"}, "reflctrl tune"),
        ({"reasoning_effort": "high", "reflection_strength": 1}, "one or the other"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"direction": "other.safetensors"}, "direction: not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template cannot be set"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        (
            {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
            "contradicts",
        ),
        (calling('{"a": "\\ud83d"}'), "not JSON"),
        (calling("[" * 600 + "]" * 600), "not JSON"),
        ({"chat_template_kwargs": {"conversations": 1}}, "template failed"),
    ],
)
def test_bad_requests(served, fields, reason):
    status, message = error_of(served, CHAT, BODY | fields)
    assert status == 400 and reason in message


def test_other_refusals(served):
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 100_000):
        assert error_of(served, CHAT, body)[0] == 400
    assert error_of(served, CHAT, BODY | {"model": "../other"})[0] == 404
    assert error_of(served, "/v1/embeddings", BODY)[0] == 404
    assert error_of(served, CHAT, None)[0] == 405
    for fields in (
        {"previous_response_id": "r"},
        {"input": [{"type": "item_reference", "id": "r"}]},
    ):
        assert error_of(served, "/v1/responses", {"input": "Why?"} | fields)[0] == 400
    with served.begin(BODY, length=10**10) as connection:  # before the body has come
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert error_of(served, CHAT, iter([b" " * 2**21, b" "]))[0] == 413  # of unstated length


def test_fields_that_ask_for_nothing_are_accepted(served):
    idle = {"logprobs": False, "logit_bias": {}, "response_format": {"type": "text"}, "top_k": -1}
    huge = b'{"input": "a", "tool_choice": "none", "tools": [{"type": "function", "name": "f", '
    assert served.send("/v1/responses", huge + b'"parameters": {"maximum": 1e999}}]}')[0] == 200
    assert served.send(CHAT, BODY | idle | {"user": "u", "stop": None, "audio": None})[0] == 200


def test_other_sites_are_kept_out(served):
    assert error_of(served, CHAT, BODY, Origin="http://elsewhere.example")[0] == 403
    assert error_of(served, CHAT, BODY, Origin="null")[0] == 403
    assert error_of(served, CHAT, BODY, Host="elsewhere.example")[0] == 403
    assert served.send(CHAT, BODY, Origin=served.url)[0] == 200
    assert served.send(CHAT, BODY, Host="[::1]:8000")[0] == 200


def test_an_api_key():
    with serving(tiny.reasoner(tiny.talker()), api_key="sesame", local_only=False) as served:
        for path, body in (
            (CHAT, BODY),
            ("/v1/responses", {}),
            ("/v1/models", None),
            ("/metrics", None),
        ):
            for headers in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "sesame"}):
                assert error_of(served, path, body, **headers)[0] == 401
        assert served.chat(max_tokens=3).usage.completion_tokens == 3
        assert served.send("/health")[0] == served.send("/")[0] == 200
        assert served.metric('reflctrl_tokens_total{kind="thinking"}') == 3
        assert served.metric("reflctrl_request_seconds_count") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(stream):
    reasoner, go = tiny.reasoner(tiny.talker(), max_batch=1), threading.Event()
    with serving(reasoner, max_queue=1) as served:
        step, steps = reasoner.engine.step, []
        reasoner.engine.step = lambda: (go.wait(), steps.append(step()))
        long = BODY | {"max_tokens": 900, "stream": stream}
        with served.begin(long), served.begin(long):
            served.wait_for(QUEUED, 1)
            assert error_of(served, CHAT, BODY)[0] == 429
            assert error_of(served, CHAT, BODY | {"n": 3})[0] == 400  # no retry could help
        served.wait_for(RUNNING, 0)
        go.set()
        assert served.send(CHAT, BODY)[0] == 200
        assert len(steps) < 10 and served.metric('reflctrl_requests_total{status="499"}') == 2


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_a_failing_request_harms_no_other(fault, monkeypatch):
    reasoner, make = tiny.reasoner(tiny.talker()), Batch.of

    def faulty(chunks, *rest):
        batch = make(chunks, *rest)
        if batch.gains is not None:
            if fault == "exception":
                raise RuntimeError("out of order")
            batch.gains[batch.gains != 0] = torch.nan
        return batch

    (alone,) = reasoner.generate([QUESTION], control=Control(), seed=1, max_tokens=600)
    monkeypatch.setattr(Batch, "of", faulty)
    with serving(reasoner) as served, ThreadPoolExecutor() as pool:
        other = pool.submit(served.chat, seed=1, max_tokens=600)
        served.wait_for(RUNNING, 1)
        with pytest.raises(openai.InternalServerError):
            served.chat(reflection_strength=1)
        with pytest.raises(openai.APIError, match=r"not a number|engine failed"):
            list(served.chat(reflection_strength=1, stream=True))
        body = {"input": "Why?", "reflection_strength": 1, "stream": True}
        assert "event: response.failed" in served.send("/v1/responses", body)[1]
        assert other.result().choices[0].message.reasoning == alone.thinking


def test_an_older_request_that_fails_harms_no_newer(monkeypatch):
    reasoner, make = tiny.reasoner(tiny.talker()), Batch.of

    def faulty(chunks, *rest):
        joined.extend(chunks[1:])
        if joined and any(chunk.sequence.request.control.strength for chunk in chunks):
            raise RuntimeError("out of order")
        return make(chunks, *rest)

    joined = []
    monkeypatch.setattr(Batch, "of", faulty)
    with serving(reasoner) as served, ThreadPoolExecutor() as pool:
        older = pool.submit(served.chat, reflection_strength=1, max_tokens=900)
        served.wait_for(RUNNING, 1)
        assert served.chat(max_tokens=9).usage.completion_tokens == 9
        assert isinstance(older.exception(), openai.InternalServerError)


def test_a_stalled_client_does_not_hold_up_a_shutdown(monkeypatch):
    monkeypatch.setattr("reflctrl.server.run._PATIENCE", 0.3)
    with serving(tiny.reasoner(tiny.talker())) as served:
        stalled = served.begin(BODY, length=999)
        assert served.send("/health")[0] == 200
    stalled.close()


def test_the_command_refuses_what_is_unsafe_or_taken(run):
    assert "set --api-key" in run("serve --host 192.0.2.1 --model missing")[2]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run(f"serve --port {taken.getsockname()[1]} --model missing")[2]


def test_the_command_drains_on_sigterm_and_logs_no_prompt(tmp_path):
    tiny.tuned().save(tmp_path / "d")
    command = [sys.executable, "-m", "reflctrl", "serve", "--port", "0", "--name", "tiny"]
    command += ["--model", tiny.save(tmp_path, tiny.talker()), "--direction", tmp_path / "d"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            served = Served(int(process.stdout.readline().rpartition(":")[2]))
            default = served.chat(**asking("secret"), max_tokens=30).usage.completion_tokens_details
            assert default.reasoning_tokens in (19, 20)  # medium's budget
            stream = served.chat(stream=True, max_tokens=900, reasoning_effort="high")
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(30) == 0
            assert "secret" not in process.stdout.read() + process.stderr.read()
        finally:
            process.kill()
