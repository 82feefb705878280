"""The dashboard and the alerts, in a real Prometheus that scrapes a real gateway and a real embedded server."""

import asyncio
import re
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.loopback import free_port
from dedup import Vocabulary
from gpu import Engine
from service.app import create_app
from service.config.settings import Settings
from tests.deploy.prometheus import DASHBOARD, PANELS, prometheus
from tests.deploy.support import RULES, program
from tests.released import servers
from tests.released.scenario import FERRY, FOG, LAMP, OPENING, PROMPT, TIDES

GATEWAY, EMBEDDED, KEYLESS = "token-dedup-gateway", "token-dedup-embedded", "token-dedup-keyless"
DOCUMENT = f"{TIDES} {FERRY} {FOG}".upper()
INSTRUCTIONS = f"{FOG} {FERRY} {TIDES} {OPENING}"


def test_the_panels_fill_the_grid_and_follow_the_variables():
    cells = Counter(
        (x, y)
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    )
    assert cells == Counter((x, y) for x in range(24) for y in range(max(y for _, y in cells) + 1))
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    assert [variable["name"] for variable in DASHBOARD["templating"]["list"]] == ["datasource", "job"]
    for panel in PANELS:
        assert panel["datasource"]["uid"] == "${datasource}"
        assert [t["expr"] for t in panel["targets"] if re.search(r'dedup_\w++(?!\{job="\$job")', t["expr"])] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*too short to match")  # A byte is a token here.
async def test_every_panel_shows_what_happened_and_the_alerts_see_real_faults(model, tmp_path, aiohttp_server):
    program("prometheus")
    with ExitStack() as stack:
        db, admin_key = servers.new_file(tmp_path)
        engine = Engine(
            model, stack.enter_context(Vocabulary(db)), kv_tokens=8192, device="cpu", attention="torch", tolerance=1
        )
        settings = Settings(db=db, tenants={"globex": {"arrange": True}})
        served = await aiohttp_server(create_app(settings, stack.enter_context(engine), str(model)))
        embedded = servers.Server(f"http://127.0.0.1:{served.port}", db, admin_key)

        def watch():
            gateway, backends = start_gateway(stack, model, tmp_path / "gateway")
            jobs = {GATEWAY: (gateway.url, gateway.admin_key), EMBEDDED: (embedded.url, admin_key)}
            monitor = stack.enter_context(prometheus(tmp_path / "prometheus", jobs | {KEYLESS: (embedded.url, None)}))
            checked = check_embedded(monitor, embedded) | check_gateway(monitor, gateway, *backends)
            assert checked == {panel["title"] for panel in PANELS}
            check_alerts(monitor, dead=backends[1])
            assert set(monitor.api("label/job/values", **{"match[]": "dedup_up"})) == {GATEWAY, EMBEDDED, KEYLESS}

        try:
            await asyncio.to_thread(watch)
        finally:
            await served.close()


def start_gateway(stack, model, folder):
    """It has two workers, shared state, a backend without a connector, and one that is down."""
    folder.mkdir()
    backends = stack.enter_context(servers.mock_engine()).url, f"http://127.0.0.1:{free_port()}"
    flags = "--tokenizer", model, "--workers", 2, "--backend", *backends
    shared_state = stack.enter_context(servers.redis_server(folder))
    serving = servers.serve(*servers.new_file(folder), *flags, DEDUP_SHARED_STATE=shared_state)
    return stack.enter_context(serving), backends


def observe(monitor, job, traffic):
    """Send the traffic twice, since a counter has no series before its first count. The second time is in view."""
    traffic("first")
    start = monitor.next_scrape(job)
    outcome = traffic("second")
    return outcome, start, monitor.next_scrape(job)


def compare(shown, expected):
    for title, values in expected.items():
        assert shown[title] == pytest.approx(values, rel=0.01), title
    return set(expected)


def growth(monitor, selector, label, start, end):
    """From the raw samples, for figures that depend on the machine's speed."""
    before, after = ({one[label]: value for one, value in monitor.query(selector, time=at)} for at in (start, end))
    return {name: after[name] - before[name] for name in after}


def check_embedded(monitor, server):
    acme, globex = server.add_tenant("acme"), server.add_tenant("globex")
    server.json("POST /v1/chunks", {"text": OPENING, "scope": "public", "opening": True})
    server.json("POST /v1/chunks", {"text": DOCUMENT, "scope": "public"})
    system = {"role": "system", "content": f"{LAMP}\n\n{INSTRUCTIONS}"}
    server.json("POST /v1/chunks", {"messages": [system], "scope": "public"})
    [model] = [card["id"] for card in server.json("GET /v1/models")["data"]]

    def ask(key, route, **body):
        reply = server.json(f"POST /v1/{route}", {"model": model, "max_tokens": 1, **body}, key)
        usage = reply["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Counter(prompt=usage["prompt_tokens"], cached=cached) + Counter(
            moved=reply["dedup"]["moved_tokens"], computed=reply["dedup"]["computed_tokens"]
        )

    def traffic(turn):
        system = {"role": "system", "content": f"{LAMP}\n\n<env>\nFolder: /home/dee\n</env>\n\n{INSTRUCTIONS}"}
        messages = [system, {"role": "user", "content": "Go."}]
        return (
            ask(acme, "completions", prompt=PROMPT, user=turn),
            ask(acme, "completions", prompt=PROMPT, user=turn),
            ask(acme, "completions", prompt=f"{PROMPT} {DOCUMENT} {LAMP}", user=f"{turn} blend", reuse="blend"),
            ask(globex, "chat/completions", messages=messages, user=f"{turn} as sent", arrange=False),
            ask(globex, "chat/completions", messages=messages, user=f"{turn} arranged"),
        )

    replies, start, end = observe(monitor, EMBEDDED, traffic)
    new, repeated, blended, as_sent, arranged = replies
    total, seconds = sum(replies, Counter()), end - start
    added = arranged["prompt"] - as_sent["prompt"]
    sources = {
        "own prefix": repeated["cached"] + added,
        "shared opening": new["cached"] + blended["cached"] - blended["moved"] + 2 * as_sent["cached"],
        "arranging": arranged["cached"] - as_sent["cached"] - added,
        "blend": blended["moved"],
        "computed": total["computed"],
    }
    assert len({0, *sources.values()}) == 6  # So that no two queries could be swapped unseen.
    by_tenant = {"acme": (new + blended)["cached"], "globex": (as_sent + arranged)["cached"] - added}
    saved = sum(by_tenant.values())

    buckets = growth(monitor, f'dedup_first_token_seconds_bucket{{job="{EMBEDDED}"}}', "le", start, end)
    exposition = server.call("GET /metrics")[1]
    pool = {state: float(size) for state, size in re.findall(r'dedup_kv_tokens\{state="(\w+)"\} (\S+)', exposition)}
    kv_saved = float(re.search(r"^dedup_kv_saved_tokens (\S+)", exposition, re.MULTILINE)[1])
    assert (sum(pool.values()), kv_saved > 0) == (8192, True)
    expected = {
        "Tokens saved": {"saved": saved},
        "Share saved": {"share": saved / total["prompt"]},
        "KV saved": {"tokens": kv_saved},
        "Nominees": {"waiting": 0},
        "Prompt tokens a second, by source": {name: tokens / seconds for name, tokens in sources.items()},
        "Tokens saved a second, by tenant": {name: tokens / seconds for name, tokens in by_tenant.items()},
        "Time to first token": {"p50": quantile(buckets, 0.5), "p95": quantile(buckets, 0.95)},
        "Requests waiting or running": {server.url.removeprefix("http://"): 0},
        "KV pool": pool,
        "Preemptions a second": {"preempted": 0},
    }
    return compare(monitor.dashboard(EMBEDDED, start, end), expected)


def quantile(buckets, share):
    points, rank = [(0, 0), *sorted((float(edge), count) for edge, count in buckets.items())], share * buckets["+Inf"]
    low, high = next((low, high) for low, high in pairwise(points) if high[1] >= rank)
    return np.interp(rank, [low[1], high[1]], [low[0], high[0]])


def check_gateway(monitor, server, alive, dead):
    acme, trial = server.add_tenant("acme"), server.add_tenant("trial")
    servers.dedup("tenant", "mode", "shadow", "trial", "--db", server.db)
    server.json("POST /v1/chunks", {"text": OPENING, "scope": "public", "opening": True})
    servers.wait_until(lambda: 'dedup_problems{kind="no_connector"} 1' in server.call("GET /metrics")[1])

    def would_hit():
        found = re.search(r'would_hit_tokens_total\{tenant="trial"\} (\S+)', server.call("GET /metrics")[1])
        return float(found[1]) if found else 0

    def traffic(turn):
        def status(key, **body):
            return server.call("POST /v1/completions", {"model": "mock", "prompt": PROMPT, "user": turn} | body, key)[0]

        before = would_hit()
        assert [status(acme), status(acme), status(acme, prompt=[10**6]), status(trial)] == [200] * 4
        assert [status(acme, seed=500), status("unknown"), status("unknown")] == [500, 401, 401]
        servers.wait_until(lambda: would_hit() > before)  # It is counted in the background.
        return would_hit() - before

    shadowed, start, end = observe(monitor, GATEWAY, traffic)
    seconds, instance = end - start, server.url.removeprefix("http://")
    cpu = growth(monitor, "dedup_worker_cpu_seconds_total", "worker", start, end)
    routes = growth(monitor, "dedup_routed_total", "reason", start, end)
    [(_, in_step_at)] = monitor.query("dedup_shared_state_in_step_timestamp_seconds", time=end)
    assert (len(cpu), sum(routes.values())) == (2, 5)
    expected = {
        "Tokens saved": {"saved": 0},  # Without a connector, the repeat's hit is the engine's own.
        "Problems": {"backend_down": 1, "no_connector": 1},
        "Responses a second": {"200": 4 / seconds, "401": 2 / seconds, "500": 1 / seconds},
        "Replies that ended early": {"error": 1 / seconds},
        "Backends up": {alive: 1, dead: 0},
        "Requests in flight, by backend": {alive: 0, dead: 0},
        "Routes a second, by reason": {reason: count / seconds for reason, count in routes.items()},
        "Requests without a plan": {"prompt": 1 / seconds},
        "Chunks, by warm-up state": {"waiting": 1},
        "Tokens a second that shadow mode would save": {"as sent": shadowed / seconds},
        "Busiest worker": {instance: max(cpu.values()) / seconds},
        "Age of the shared state": {instance: end - in_step_at},
    }
    return compare(monitor.dashboard(GATEWAY, start, end), expected)


def check_alerts(monitor, dead):
    named = {name for rule in RULES.values() for name in re.findall(r"dedup_\w+", rule["expr"])}
    assert named - set(monitor.api("label/__name__/values")) == set()
    assert {rule["health"] for group in monitor.api("rules")["groups"] for rule in group["rules"]} == {"ok"}

    def pending():
        """A rule with a rate depends on when the first scrapes fell."""
        alerts = [(one["labels"], one["annotations"]["summary"]) for one in monitor.api("alerts")["alerts"]]
        return {
            (of["alertname"], of["job"]): said for of, said in alerts if "rate(" not in RULES[of["alertname"]]["expr"]
        }

    faults = {("DedupBackendDown", GATEWAY), ("DedupWarmUpsFailing", GATEWAY), ("DedupScrapedWithoutAdminKey", KEYLESS)}
    servers.wait_until(lambda: pending().keys() == faults)
    assert pending()["DedupBackendDown", GATEWAY] == f"{dead} takes no requests."
