"""Request IDs, the access log, and spans as a real OTLP collector would get them."""

import asyncio
import json
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from dedup import DedupError
from tests.service.gateway.conftest import gateway, start_mock
from tests.service.gateway.mock import CHAT, PATHS, Mock, event, writing
from tests.service.gateway.support import Tenant, body_for
from tests.service.http.support import User, until
from tests.service.processes.conftest import family
from tests.support import ids, text

__all__ = ["family", "gateway", "start_mock"]

PROMPT = text(ids(1, 40))
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CALLERS = {
    "traceparent": f"00-{TRACE}-{PARENT}-01",
    "tracestate": "own=MINE",
    "X-Request-Id": "MINE",
    "baggage": "a=MINE",
}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
async def collector(aiohttp_server):
    async def export(request):
        server.raw += (raw := await request.read())
        for resource in ExportTraceServiceRequest.FromString(raw).resource_spans:
            server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", export)
    server = await aiohttp_server(app)
    server.spans, server.raw, server.url = [], b"", str(server.make_url(""))
    return server


@pytest.mark.parametrize("stream", [False, True])
async def test_each_reply_has_an_id_of_the_servers_own_which_the_backend_gets(gateway, stream):
    scene, given = await gateway(), []
    caller = Tenant(scene.client, scene.keys["a"], **CALLERS)
    for path in PATHS:
        response = await caller.post(path, PROMPT, stream=stream)
        await response.read()
        given.append(response.headers["X-Request-Id"])
        assert response.headers["Request-Id"] == given[-1]
    assert [seen.headers["X-Request-Id"] for seen in scene.mock.seen] == given
    assert len(set(given)) == len(PATHS)
    assert [seen for seen in scene.mock.seen if "MINE" in str(seen.headers) or "traceparent" in seen.headers] == []
    for path in ("/nowhere", CHAT, "/health"):
        assert len((await scene.client.post(path)).headers["X-Request-Id"]) == 32


async def test_the_access_log_has_each_outcome_and_nothing_of_the_callers(gateway, tmp_path):
    scene = await gateway(access_log=(log := tmp_path / "access.log"))
    caller = Tenant(scene.client, scene.keys["a"], **CALLERS, **{"User-Agent": "MINE"})
    await caller.ask(CHAT, PROMPT, user="MINE")
    response = await caller.post(CHAT, PROMPT, user="MINE", stream=True)
    await response.read()
    await caller.ask(CHAT, PROMPT, 404, model="MINE")
    await caller.call("GET", "/MINE?key=MINE", 404)
    await Tenant(scene.client, "MINE").ask(CHAT, PROMPT, 401)
    await scene.client.get("/health")
    scene.mock.script = writing([event({})], then_break=True)
    await caller.stream(CHAT, PROMPT)
    scene.mock.script = writing([event({})] * 2, pause=60)
    (await caller.post(CHAT, PROMPT, stream=True)).close()
    await until(lambda: log.read_text().count("\n") == 7)

    lines = lines_of(log)
    assert [(line["status"], line.get("error"), line.get("tenant")) for line in lines] == [
        *[(200, None, "a")] * 2,
        *[(404, "model_not_found", "a"), (404, "404", "a"), (401, "invalid_api_key", None)],
        *[(200, "backend_error", "a"), (200, "disconnect", "a")],
    ]
    assert 0 < lines[1].pop("first_token_seconds") <= lines[1].pop("seconds")
    assert lines[1].pop("time").endswith("Z")
    assert lines[1] == {
        **{"version": 1, "request_id": response.headers["X-Request-Id"], "method": "POST", "route": CHAT},
        **{"status": 200, "tenant": "a", "model": "tiny", "backend": scene.mock.url},
        **{"prompt_tokens": 45, "cached_tokens": 32, "generated_tokens": 2},
    }
    assert [secret for secret in ("MINE", PROMPT[:20], scene.keys["a"][-12:]) if secret in log.read_text()] == []


async def test_the_embedded_server_logs_its_usage_and_follows_a_rotation(serve, make_engine, tmp_path):
    user = User(await serve(make_engine(), access_log=(log := tmp_path / "access.log")))
    for count in (0, 39):
        assert await user.cached(PROMPT) == count
        await until(lambda: log.exists() and log.read_text())
        assert [(line["cached_tokens"], line["model"]) for line in lines_of(log)] == [(count, "tiny")]
        log.rename(tmp_path / "access.log.1")


async def test_workers_write_whole_lines_to_one_file(family, tmp_path):
    scene = await family(settings=f'access_log = "{tmp_path / "access.log"}"')
    responses = await asyncio.gather(*(scene.a.post(CHAT, PROMPT) for _ in range(20)))
    await until(lambda: (tmp_path / "access.log").read_text().count("\n") == 20)
    logged = {line["request_id"] for line in lines_of(tmp_path / "access.log")}
    assert logged == {response.headers["X-Request-Id"] for response in responses}


async def test_workers_print_their_lines_for_a_dash(family):
    scene = await family(settings='access_log = "-"')
    response = await scene.a.post(CHAT, PROMPT)
    line = await asyncio.to_thread(next, (line for line in scene.process.stdout if line.startswith("{")))
    assert json.loads(line)["request_id"] == response.headers["X-Request-Id"]


async def test_spans_continue_the_callers_trace_through_a_retry_into_the_backend(gateway, collector, tmp_path):
    scene = await gateway(Mock(), Mock(), otlp_endpoint=collector.url, access_log=tmp_path / "access.log")

    async def fails_once(request, body):
        for mock in scene.mocks:
            mock.script = None
        return web.Response(status=500, text=PROMPT)

    for mock in scene.mocks:
        mock.script = fails_once
    response = await scene.client.post(CHAT, json=body_for(CHAT, PROMPT), headers=scene.a.headers | CALLERS)
    await scene.client.get("/health")
    await scene.client.close()

    plan, failed, served, root = collector.spans
    assert [span.name for span in collector.spans] == ["plan", *[f"POST {CHAT}"] * 3]
    assert (
        {span.trace_id.hex() for span in collector.spans}
        == {TRACE, lines_of(tmp_path / "access.log")[0]["trace_id"]}
        == {TRACE}
    )
    assert (root.parent_span_id.hex(), {span.parent_span_id for span in (plan, failed, served)}) == (
        PARENT,
        {root.span_id},
    )
    assert [span.status.code == span.status.STATUS_CODE_ERROR for span in (failed, served, root)] == [
        True,
        False,
        False,
    ]
    passed_on = {seen.headers["traceparent"] for mock in scene.mocks for seen in mock.seen}
    assert passed_on == {f"00-{TRACE}-{span.span_id.hex()}-01" for span in (failed, served)}
    attributes = {each.key: each.value.string_value or each.value.int_value for each in root.attributes}
    assert attributes["dedup.request_id"] == response.headers["X-Request-Id"]
    assert (attributes["gen_ai.usage.input_tokens"], attributes["dedup.tenant"]) == (45, "a")
    assert [secret for secret in ("MINE", PROMPT[:20], scene.keys["a"][-12:]) if secret.encode() in collector.raw] == []


@pytest.mark.parametrize(("traceparent", "count"), [("nonsense", 1), (None, 1), (f"00-{TRACE}-{PARENT}-00", 0)])
async def test_a_bad_parent_starts_a_new_trace_and_an_unsampled_one_is_left_out(serve, collector, traceparent, count):
    client = await serve(otlp_endpoint=collector.url + "/v1/traces")
    await User(client, **{"traceparent": traceparent} if traceparent else {}).plan(PROMPT)
    await client.close()
    assert [(span.name, span.parent_span_id) for span in collector.spans] == [("POST /v1/plan", b"")] * count


async def test_what_cannot_be_written_or_exported_stops_the_start_with_its_cause(serve, tmp_path, monkeypatch):
    with pytest.raises(DedupError, match=r"can't write the access log .*: No such file"):
        await serve(access_log=tmp_path / "missing" / "access.log")
    monkeypatch.delitem(sys.modules, "service.http.tracing.otel", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(DedupError, match=r"token-dedup\[otel\]"):
        await serve(otlp_endpoint="http://127.0.0.1:4318")
