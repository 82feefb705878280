"""/v1/plan at 64 connections, beside a bare aiohttp server that echoes the same bodies.

Each server is a process of its own, and the client shares the machine with it.
"""

import argparse
import asyncio
import itertools
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import orjson
from aiohttp import web

import corpora
from benchmarks.common import MODEL, hardware, longest_licence
from dedup import Planner, Vocabulary
from service.tenancy.accounts import Accounts

CONNECTIONS, TENANTS = 64, 8
NUMBER = b"#####"  # Replaced in each request, so that no two are the same.


def serve_echo() -> None:
    async def echo(request: web.Request) -> web.Response:
        return web.Response(body=await request.read(), content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/plan", echo)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, access_log=None, print=None)


@contextmanager
def server_process(*arguments: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Run a module that prints its URL, and yield that and the process."""
    with subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            found = re.search(r"http://[\d.:]+", process.stdout.readline())
            if not found:
                raise SystemExit(f"{arguments[0]} did not start")
            yield found[0], process
        finally:
            process.terminate()


def workloads(vocabulary: Vocabulary, planner: Planner) -> dict[str, dict[str, object]]:
    system, tools = {"role": "system", "content": corpora.system_prompt("code-review")}, corpora.tools("repository")
    licence, question = longest_licence(), f"Ticket {NUMBER.decode()}: may we ship this?"
    planner.publish_opening([system], tools=tools)
    vocabulary.publish(licence)
    document = [{"role": "user", "content": licence}, {"role": "assistant", "content": "I have read it."}]
    return {
        "a question": {"messages": [{"role": "user", "content": question}]},
        "system prompt, tools": {"messages": [system, {"role": "user", "content": question}], "tools": tools},
        "long, next turn": {"messages": [*document, {"role": "user", "content": question}]},
        "long, tokenised anew": {"messages": [{"role": "user", "content": f"{question}\n\n{licence}"}]},
    }


async def load(url: str, keys: list[str], body: Callable[[], bytes], seconds: float) -> tuple[int, float, list[float]]:
    """The requests answered, the time that they took together, and each one's."""
    latencies: list[float] = []
    async with aiohttp.ClientSession(url) as session:

        async def connection(key: str) -> None:
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            while (sent := time.perf_counter()) < started + seconds:
                async with session.post("/v1/plan", data=body(), headers=headers, raise_for_status=True) as response:
                    await response.read()
                latencies.append(time.perf_counter() - sent)

        started = time.perf_counter()
        await asyncio.gather(*(connection(keys[n % len(keys)]) for n in range(CONNECTIONS)))
        return len(latencies), time.perf_counter() - started, latencies


def compare(urls: dict[str, str], keys: list[str], template: bytes, seconds: float, rounds: int) -> str:
    numbers = itertools.count()

    def body() -> bytes:
        return template.replace(NUMBER, b"%d" % next(numbers))

    runs: dict[str, list[tuple[int, float, list[float]]]] = {name: [] for name in urls}
    for number in range(rounds + 1):  # The servers take turns, so that drift hits both alike.
        for name, url in urls.items():
            runs[name].append(asyncio.run(load(url, keys, body, seconds if number else seconds / 4)))
    line = ""
    for _, *measured in runs.values():  # The first round warms up.
        counts, times, latencies = zip(*measured, strict=True)
        line += f"{sum(counts) / sum(times):12,.0f}{np.percentile(np.concatenate(latencies), 99) * 1e3:9.1f} ms"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--echo", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.echo:
        serve_echo()
        return
    with tempfile.TemporaryDirectory() as folder, Vocabulary(db := Path(folder, "dedup.db")) as vocabulary:
        planner = Planner(vocabulary, options.tokenizer)
        bodies = workloads(vocabulary, planner)
        with closing(Accounts(db)) as accounts:
            keys = [accounts.add(f"tenant-{number}", "benchmark") for number in range(TENANTS)]
        flags = ("--tokenizer", options.tokenizer, "--db", str(db), "--port", "0")
        with (
            server_process("service", "serve", *flags) as (plan, _),
            server_process("benchmarks.plan_route", "--echo") as (echo, _),
        ):
            print(f"{hardware()}; {options.tokenizer}; {CONNECTIONS} connections of {TENANTS} tenants")
            print(f"{'':22}{'tokens':>8}{'bytes':>8}{'plans/s':>12}{'p99':>12}{'echoes/s':>12}{'p99':>12}")
            for name, body in bodies.items():
                tokens = len(planner.plan(body["messages"], tenant="a", tools=body.get("tools")).tokens)
                template = orjson.dumps(body)
                figures = compare({"plan": plan, "echo": echo}, keys, template, options.seconds, options.rounds)
                print(f"{name:22}{tokens:8,}{len(template):8,}{figures}", flush=True)


if __name__ == "__main__":
    main()
