"""The server under load, on an idle machine: its rate beside the library's, and a long soak.

Results are appended to the file, and a measure that is there already is not taken again.
"""

import argparse
import asyncio
import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial, update_wrapper
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import openai
import psutil
from commands import measure_missing
from records import spread

STREAMS, TOKENS, ROUNDS = 32, 64, 3
EFFORTS = list(islice(cycle(["minimal", "low", "medium", "high", "xhigh"]), STREAMS))


def stream_all(port: int, conversations: list) -> tuple[int, float]:
    """With OpenAI's client, in a process of its own on the same cores: tokens and seconds."""

    async def one(client: openai.AsyncOpenAI, messages: list, effort: str) -> int:
        stream = await client.chat.completions.create(
            model="model",
            messages=messages,
            reasoning_effort=effort,
            max_completion_tokens=TOKENS,
            seed=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        return [chunk async for chunk in stream][-1].usage.completion_tokens

    async def together() -> tuple[int, float]:
        async with openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="-"
        ) as client:
            start = time.perf_counter()
            asked = zip(conversations, EFFORTS, strict=False)
            counts = await asyncio.gather(*(one(client, *each) for each in asked))
            return sum(counts), time.perf_counter() - start

    return asyncio.run(together())


def rate(options: argparse.Namespace) -> dict:
    """One engine takes the same job from both in turn, each time with only the template cached."""
    import reflctrl
    from reflctrl.evaluation.datasets import builtin_questions, sample
    from reflctrl.server.run import Server
    from reflctrl.server.settings import Settings

    reasoner = reflctrl.load(options.model, direction=options.direction, precision="int8")
    asked = [[{"role": "user", "content": q}] for q in sample(builtin_questions(), STREAMS, 0)]

    def library() -> tuple[int, float]:
        start = time.perf_counter()
        responses = reasoner.generate(asked, effort=EFFORTS, max_tokens=TOKENS, seed=0)
        count = sum(each.thinking_tokens + each.answer_tokens for each in responses)
        return count, time.perf_counter() - start

    def server() -> tuple[int, float]:
        with socket.create_server(("127.0.0.1", 0)) as bound:
            serving = Server(reasoner, Settings("model"), bound)
            result = clients.submit(stream_all, bound.getsockname()[1], asked)
            result.add_done_callback(lambda _: serving.stop())
            serving.run()
        return result.result()

    rates: dict[str, list[float]] = {"library": [], "server": []}
    with ProcessPoolExecutor(1, get_context("spawn")) as clients:
        clients.submit(stream_all, 0, []).result()  # so that it has started
        for turn in range(ROUNDS):
            for way in (library, server)[:: (-1) ** turn]:
                reasoner.use(reasoner.direction)  # which empties the cache
                reasoner.generate("Hello", max_tokens=1)
                tokens, seconds = way()
                rates[way.__name__].append(tokens / seconds)
    shares = (
        100 * own / theirs for own, theirs in zip(rates["server"], rates["library"], strict=True)
    )
    figures = {f"{way}, tokens a second": spread(values, 1) for way, values in rates.items()}
    return figures | {"server, % of the library's rate in the same round": spread(shares, 1)}


def visit(port: int, number: int) -> str:
    """One request of a random kind. Returns the kind, marked if it was mishandled."""
    draws = random.Random(number)
    kind = draws.choices(["valid", "malformed", "abandoned"], [7, 1.5, 1.5])[0]
    path, field = draws.choice([("chat/completions", "messages"), ("responses", "input")])
    body = {
        field: [{"role": "user", "content": f"{number} " * draws.randint(1, 40)}],
        "reasoning_effort": draws.choice(EFFORTS),
        "max_tokens": 700 if kind == "abandoned" else (tokens := draws.randint(1, 24)),
        "stream": draws.random() < 0.5,
    }
    text = json.dumps(body)
    if kind == "malformed":
        text = draws.choice([text[: draws.randrange(len(text))], text.replace("user", "nobody")])
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", f"/v1/{path}", text)
    if kind == "abandoned":
        time.sleep(draws.random() / 5)
        connection.close()
        return kind
    response = connection.getresponse()
    reply = response.read().decode().replace(" ", "")
    connection.close()
    if kind == "malformed":
        right = response.status == 400
    elif body["stream"] and field == "messages":
        right = reply.endswith("[DONE]\n\n")
    else:
        right = any(f'"{name}_tokens":{tokens},' in reply for name in ("completion", "output"))
    return kind if right else f"{kind}, MISHANDLED"


def soak(count: int = 2000) -> dict:
    """`reflctrl serve` on a tiny random model, where a leak would not hide behind the weights."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        tiny.tuned().save(f"{folder}/direction")
        command = [sys.executable, "-m", "reflctrl", "serve", "--port", "0"]
        command += [
            "--model",
            tiny.save(folder, tiny.talker()),
            "--direction",
            f"{folder}/direction",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            port = int(server.stdout.readline().rpartition(":")[2])
            outcomes, memory = Counter[str](), []
            with ThreadPoolExecutor(STREAMS) as pool:
                for outcome in pool.map(visit, [port] * count, range(count)):
                    outcomes[outcome] += 1
                    if outcomes.total() % (count // 5) == 0:
                        memory.append(psutil.Process(server.pid).memory_info().rss / 1e6)
            server.terminate()
    assert server.returncode == 0  # which it reaches only once no request is left
    return {
        "requests": ", ".join(f"{number:,} {kind}" for kind, number in outcomes.most_common()),
        "mishandled": sum(number for kind, number in outcomes.items() if "," in kind),
        f"resident MB after each {count // 5}": ", ".join(f"{size:.0f}" for size in memory),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--direction", help="a tuned one")
    options = parser.parse_args()
    measure_missing(options.results, soak, update_wrapper(partial(rate, options), rate))
