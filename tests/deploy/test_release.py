"""The chart's pods, run as processes: Valkey, and gateways without torch before mock replicas."""

import asyncio
import json
import os
import re
import runpy
import signal
from contextlib import ExitStack, closing, contextmanager

import pytest

from benchmarks.loopback import free_port
from dedup import Vocabulary
from service.connector.options import read_options
from service.connector.scheduler.senders import SenderLookup
from service.sharing.mirror import Mirror
from tests.deploy.pods import Pod, replica_addresses, service_address
from tests.deploy.support import ROOT, container_of, program, render, run
from tests.released.scenario import OPENING
from tests.released.servers import PATIENCE, Server, wait_until
from tests.service.gateway.mock import REPLY, Mock

ON_LOOPBACK = {"DEDUP_HOST": "127.0.0.1", "DEDUP_PORT": "0"}


@contextmanager
def valkey(objects, folder):
    """Yields its address."""
    pod, port = Pod(objects, "valkey", folder, {}), free_port()
    wrapper = folder / "valkey-server"
    wrapper.write_text(
        f'#!/bin/sh\nexec {program("valkey-server", "redis-server")} "$@" --bind 127.0.0.1 --port {port}'
    )
    wrapper.chmod(0o755)
    with pod.start({"PATH": f"{folder}{os.pathsep}{os.defpath}"}) as process:
        assert any("ready to accept connections" in line.lower() for line in process.stdout)
        yield f"127.0.0.1:{port}"


@pytest.mark.slow
async def test_a_release_serves_after_the_guides_steps(image, model, tmp_path, aiohttp_server, monkeypatch):
    objects = render(model=str(model), gateway={"settings": {"workers": 2}})
    mocks = {address: Mock([str(model)]) for address in replica_addresses(objects)}
    addresses = {name: f"127.0.0.1:{(await aiohttp_server(mock.app())).port}" for name, mock in mocks.items()}

    def use(stack):
        addresses[service_address(objects, "valkey")] = stack.enter_context(valkey(objects, tmp_path / "valkey"))
        replica = Pod(objects, "vllm", tmp_path / "vllm", addresses)
        for mock in mocks.values():
            mock.key = replica.variables["VLLM_API_KEY"]
        gateway = Pod(objects, "gateway", tmp_path / "gateway", addresses)
        process = stack.enter_context(gateway.start(image | ON_LOOPBACK))
        address = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())
        assert address, "the gateway did not start"

        server = Server(address[0], None, "no-key-yet")
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert server.call(f"GET {gateway.container[probe]['httpGet']['path']}")[0] == 200
        assert server.call("GET /v1/models")[0] == 401

        server = Server(address[0], None, gateway.exec(image, "dedup", "tenant", "add", "--admin"))
        key = gateway.exec(image, "dedup", "tenant", "add", "acme")
        gateway.exec(image, "dedup", "vocab", "add", "/dev/stdin", "--name", "keeper", "--opening", input=OPENING)
        body = {"model": str(model), "messages": [{"role": "user", "content": "Is it dark yet?"}]}
        assert server.json("POST /v1/chat/completions", body, key)["choices"][0]["message"]["content"] == REPLY
        assert server.json("POST /v1/plan", {"prompt": f"{OPENING} Hello."}, key)["segments"][0]["chunk"]
        metrics = server.call("GET /metrics")[1]
        assert len(re.findall(r"^dedup_(backend|worker)_up\S+ 1.0", metrics, re.MULTILINE)) == 4

        # What the connector does as it starts, with an empty volume.
        server.wait_until_in_step()
        monkeypatch.setenv("DEDUP_SHARED_STATE", replica.variables["DEDUP_SHARED_STATE"])
        [config] = [flag.partition("=")[2] for flag in replica.command if flag.startswith("--kv-transfer-config")]
        options = read_options(json.loads(config)["kv_connector_extra_config"])
        assert options.db.is_relative_to(tmp_path)
        stack.enter_context(Mirror(options.shared_state, options.db))
        vocabulary = stack.enter_context(Vocabulary(options.db))
        wait_until(lambda: [chunk.text for chunk in vocabulary.chunks()] == [OPENING])
        [sent] = [
            one.body for mock in mocks.values() for one in mock.seen if one.body.get("messages") == body["messages"]
        ]
        senders = stack.enter_context(closing(SenderLookup(options.db)))
        wait_until(lambda: senders.identify(sent["cache_salt"]) == ("acme", True, False))

        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0

    with ExitStack() as stack:
        await asyncio.to_thread(use, stack)


async def test_after_its_hook_a_replica_refuses_new_requests_and_finishes_the_others(tmp_path, monkeypatch):
    container = container_of(render(), "vllm")
    [middleware] = [flag.partition("=")[2] for flag in container["args"] if flag.startswith("--middleware")]
    module, name = middleware.split(".")
    assert "DRAIN_FILE" in {variable["name"] for variable in container["env"]}
    monkeypatch.setenv("DRAIN_FILE", str(tmp_path / "draining"))
    started, finish = asyncio.Event(), asyncio.Event()

    async def engine(scope, receive, send):
        started.set()
        await finish.wait()
        await send({"type": "http.response.start", "status": 200})

    app = runpy.run_path(str(ROOT / f"deploy/docker/{module}.py"))[name](engine)

    async def status():
        sent = asyncio.Queue()
        await app({"type": "http"}, None, sent.put)
        return sent.get_nowait()["status"]

    running = asyncio.create_task(status())
    await started.wait()
    *shell, script = container["lifecycle"]["preStop"]["exec"]["command"]
    run(*shell, f"sleep() {{ :; }}; {script}")
    finish.set()
    assert (await status(), await running) == (503, 200)
