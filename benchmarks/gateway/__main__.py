"""The gateway's CPU time for a request and for an event, and the delay that it adds, beside a bare aiohttp proxy.

The backend answers at once. It, each proxy and the client are processes of their own on loopback.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from benchmarks.common import MODEL, hardware
from benchmarks.gateway import backend, bare, cases
from benchmarks.gateway.cases import Case
from benchmarks.gateway.client import Client, Door
from benchmarks.plan_route import TENANTS, server_process
from dedup import Planner, Vocabulary
from dedup.text.loading import load_tokenizer
from service.tenancy.accounts import ADMIN, Accounts
from service.tenancy.modes import Mode, Modes

MODES: tuple[Mode, ...] = ("bypass", "shadow", "on")
PARTS = ("requests", "events", "delay")
CONNECTIONS, STREAMS = 64, 128
_FOR_EVENTS = {case.name for case in cases.questions()} | {"codex, responses"}  # Codex's is translated for vLLM.
_FOR_DELAY = {"a question, chat", "long, next turn", "claude-code, messages"}
_NAME = 42  # The width of a table's first column.


@dataclass(frozen=True)
class Bench:
    """The servers under test, by name, and how much is sent to each."""

    client: Client
    doors: Mapping[str, Door]
    requests: int
    rounds: int

    async def request_cost(self, sent: list[Case]) -> None:
        print(f"\nms of CPU for a request, at {CONNECTIONS} connections")
        self._print_head()
        for case in sent:
            self._print_row(case, 1e3 * await self._cpu(case, int(self.requests * case.share), CONNECTIONS))

    async def event_cost(self, sent: list[Case]) -> None:
        """The difference between long and short streams. A step is so long that each event is relayed by itself."""
        steps = max(self.requests // 2, 1)
        print(f"\nµs of CPU for each further event, in {STREAMS} streams of {steps}")
        self._print_head()
        for case in sent:
            short, long = [await self._cpu(case, STREAMS, STREAMS, length) for length in (0, steps)]
            self._print_row(case, 1e6 * (long - short) / steps)

    async def delay(self, sent: list[Case]) -> None:
        doors, warm_up = {name: self.doors[name] for name in ("direct", "bare", *MODES)}, 2 * TENANTS
        print(f"\nms to the first event, one request at a time: p50 and p99 of {self.requests:,}, beyond direct's")
        print(" " * _NAME + "".join(f"{name:>16}" for name in doors))
        for case in sent:
            seconds = await self.client.first_events(doors, case, warm_up + self.requests)
            direct, *relayed = (np.percentile(times[warm_up:], (50, 99)) * 1e3 for times in seconds.values())
            added = "".join("{:+9.2f}{:+7.2f}".format(*(times - direct)) for times in relayed)
            print(f"{case.name:{_NAME}}" + "{:9.2f}{:7.2f}".format(*direct) + added, flush=True)

    @property
    def _columns(self) -> list[str]:
        return [name for name in self.doors if name not in ("direct", "shadow")]

    async def _cpu(self, case: Case, count: int, connections: int, steps: int = 0) -> np.ndarray:
        """Each column's median seconds for a request. The servers take turns, so that drift hits all alike."""
        client, direct, rounds = self.client, self.doors["direct"], []
        for _ in range(self.rounds):
            rounds.append(row := [])
            for name in self._columns:
                # Fills its caches, and opens again the connections to the backend that it closed while it waited.
                await client.set_steps(direct, 0)
                await client.cpu_under_load(self.doors[name], case, connections, connections)
                await client.set_steps(direct, steps)
                used = await client.cpu_under_load(self.doors[name], case, max(count, 1), connections)
                row += [sum(used), used[0]] if name == "workers" else [sum(used)]
        await client.set_steps(direct, 0)
        return np.median(rounds, axis=0)

    def _print_head(self) -> None:
        names = [*self._columns, *["supervisor"] * ("workers" in self.doors), "on / bare"]
        print(f"{'':{_NAME}}{'bytes':>8}" + "".join(f"{name:>13}" for name in names))

    def _print_row(self, case: Case, used: np.ndarray) -> None:
        on, baseline = (used[self._columns.index(name)] for name in ("on", "bare"))
        figures = "".join(f"{one:13.2f}" for one in used) + (f"{on / baseline:12.2f}×" if baseline else "")
        print(f"{case.name:{_NAME}}{len(case.template):8,}{figures}", flush=True)


async def measure(doors: dict[str, Door], admins: list[Door], sent: list[Case], options: argparse.Namespace) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3600)
    async with aiohttp.ClientSession(connector=connector) as session:
        bench = Bench(Client(session), doors, options.requests, options.rounds)
        if "requests" in options.only:
            await bench.request_cost(sent)
        if "events" in options.only:
            await bench.event_cost([case for case in sent if case.name in _FOR_EVENTS])
        if "delay" in options.only:
            await bench.delay([case for case in sent if case.name in _FOR_DELAY])
        for admin in admins:
            if "dedup_unplanned_total{" in await bench.client.metrics(admin):
                raise SystemExit("some requests were relayed without a plan, so these figures are too low")
            sizes = ", ".join(f"{process.memory_info().rss / 2**20:,.0f}" for process in admin.processes())
            print(f"\nMiB resident in each of a gateway's processes: {sizes}", end="")


def enrol(db: Path, vocabulary: Vocabulary) -> dict[str, list[str]]:
    """The keys of each mode's tenants, and the admin's."""
    with closing(Accounts(db)) as accounts:
        keys = {ADMIN: [accounts.add(ADMIN, "benchmark")]}
        for mode in MODES:
            names = [f"{mode}-{number}" for number in range(TENANTS)]
            keys[mode] = [accounts.add(name, "benchmark") for name in names]
            for name in names:
                Modes(vocabulary).set(name, mode, "benchmark")
    return keys


@contextmanager
def door_to(*arguments: str) -> Iterator[Door]:
    with server_process(*arguments) as (url, process):
        yield Door(url, psutil.Process(process.pid))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with agents/ and templates/qwen3.jinja, for agents' bodies")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--requests", type=int, default=400, help="in each round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--workers", type=int, default=2, help="of a second gateway; 1 for none (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        vocabulary = stack.enter_context(Vocabulary(db := folder / "dedup.db"))
        keys, models = enrol(db, vocabulary), [f"{cases.MODEL}={options.tokenizer}"]
        sent = [*cases.questions(), *(case.not_streamed() for case in cases.questions())]
        sent += cases.longer_chats(vocabulary, Planner(vocabulary, options.tokenizer))
        if options.data:  # SmolLM2's own template leaves tools out, which are most of an agent's prompt.
            tokenizer = load_tokenizer(options.tokenizer)
            tokenizer.chat_template = (options.data / "templates/qwen3.jinja").read_text()
            tokenizer.save_pretrained(folder / "tokenizer")
            models.append(f"{cases.AGENTS_MODEL}={folder / 'tokenizer'}")
            sent += cases.agents(options.data / "agents/first-requests.jsonl.xz")

        direct = stack.enter_context(door_to(backend.__name__, *models))
        (config := folder / "dedup.toml").write_text("plan_seconds = 600")  # A plan that is skipped costs nothing.
        serve = ("service", "serve", "--backend", direct.url, "--config", str(config), "--db", str(db), "--port", "0")
        gateways = [stack.enter_context(door_to(*serve))]
        doors = {
            "direct": direct,
            "bare asyncio": stack.enter_context(door_to(bare.__name__, direct.url)),
            "bare": stack.enter_context(door_to(bare.__name__, direct.url, "--uvloop")),
            **{mode: replace(gateways[0], keys=keys[mode]) for mode in MODES},
        }
        if options.workers > 1:
            gateways.append(stack.enter_context(door_to(*serve, "--workers", str(options.workers))))
            doors["workers"] = replace(gateways[1], keys=keys["on"])
        print(f"{hardware()}; {options.tokenizer}; {TENANTS} tenants in each mode")
        print("bare: a proxy on uvloop, as the gateway is. workers: mode on, in all processes. supervisor: its part")
        asyncio.run(measure(doors, [replace(one, keys=keys[ADMIN]) for one in gateways], sent, options))
    print(f"\nload average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
