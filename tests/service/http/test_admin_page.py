"""The admin page in a real browser."""

import os
import shutil

import pytest
from aiohttp import web

from service.protocol.warmup import WarmupReceipt
from tests.dedup.arranging.support import system
from tests.service.doctor.support import MockConnector, publish
from tests.service.gateway.mock import COMPLETIONS, Mock
from tests.service.http.support import PATIENCE, User, until
from tests.service.nominations.conftest import gateway, start, start_mock, words
from tests.service.test_report_page import HOSTILE
from tests.support import ids, text

__all__ = ["gateway", "start", "start_mock", "words"]

playwright = pytest.importorskip("playwright.async_api")
SHARED = ids(1, 100)


@pytest.fixture
async def page():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield await browser.new_page()
        await browser.close()


def with_connector(receipt):
    async def script(request, body):
        return web.json_response(mock.reply(request.path, body)[0] | {"kv_transfer_params": receipt.to_params()})

    mock = Mock()
    mock.script = script
    return mock


async def log_in(page, scene):
    await page.goto(str(scene.client.make_url("/admin")))
    await page.fill("#key", scene.keys["admin"])
    await page.click("#login button")


async def shows(page, selector, words):
    await playwright.expect(page.locator(selector)).to_contain_text(words, timeout=PATIENCE * 1000)


@pytest.mark.slow
async def test_the_admin_logs_in_and_sees_live_figures(serve, make_engine, add_tenant, accounts, page, tmp_path):
    client, keys = await serve(make_engine(kv_tokens=400)), [add_tenant(name) for name in (HOSTILE, "admin")]
    tenant, admin = (User(client, key) for key in keys)
    await admin.publish(text(SHARED), scope="public", opening=True, name=HOSTILE)
    await admin.publish(text(ids(2, 100)), scope="public", name="unused")
    await page.goto(str(client.make_url("/admin")))
    for key, selector, expected in ((keys[0], "#problem", "only the admin"), (keys[1], "#savings", "none yet")):
        assert not await page.is_visible("main")
        await page.fill("#key", key)
        await page.click("button")
        await shows(page, selector, expected)

    await tenant.plan(SHARED)
    assert await tenant.cached([*SHARED, *ids(3, 100)]) == 100
    await shows(page, "#savings", "50.0%of prompt tokens saved by this server")
    await shows(page, "#cached", "200 tokens cached")
    whole, cached = [(await page.locator(bar).bounding_box())["width"] for bar in ("#pool", "#pool .cached")]
    assert cached / whole == pytest.approx(0.5, abs=0.01)
    assert await page.locator("#chunks td:first-child").all_inner_texts() == [HOSTILE, "unused"]
    assert HOSTILE in await page.inner_text("#tenants")
    assert (await page.locator("main script, img").count(), await page.title()) == (0, "token-dedup")
    await page.screenshot(path=tmp_path / "admin.png", full_page=True)
    await page.set_viewport_size({"width": 380, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380

    accounts.revoke("admin", "test")
    await shows(page, "#problem", "revoked")
    assert not await page.is_visible("main")


async def test_without_keys_it_opens_at_once_and_another_sites_page_can_do_nothing(serve, page):
    client, other_site = await serve(), await serve()
    user = User(client)
    await page.goto(str(other_site.make_url("/health")))
    forged = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => null)"
    await page.evaluate(forged, [str(client.make_url("/v1/chunks")), f'{{"text": "{text(SHARED)}"}}'])
    assert (await user.call("GET", "/v1/chunks"))["data"] == []
    assert 'route="/v1/chunks",status="403"' in await (await client.get("/metrics")).text()

    for _ in range(2):
        await user.plan(SHARED)
    await page.goto(str(client.make_url("/admin")))
    await shows(page, "#savings", "50.0%")
    assert not await page.is_visible("#memory")


async def test_a_gateway_shows_what_each_replica_holds_and_why_one_shares_nothing(
    serve, aiohttp_server, page, tmp_path
):
    receipts = [
        WarmupReceipt("epoch", "held", pinned_blocks=1234, budget_blocks=6000),
        WarmupReceipt("", "bypassed", reason=f"its KV cache is of an unknown kind: {HOSTILE}"),
    ]
    servers = [await aiohttp_server(with_connector(receipt).app()) for receipt in receipts]
    client = await serve(backends=[f"http://127.0.0.1:{server.port}" for server in servers])
    await User(client).publish(text(SHARED), scope="public", opening=True)

    await page.goto(str(client.make_url("/admin")))

    await shows(
        page, "#faults", f"{servers[1].port} can't be warmed: its connector shares nothing: {receipts[1].reason}"
    )
    await shows(page, "#replicas", "1,2346,000")
    assert await page.locator("main script, img").count() == 0
    await page.screenshot(path=tmp_path / "gateway.png", full_page=True)


async def test_before_a_backend_without_a_connector_it_claims_nothing_and_says_what_to_do(gateway, db, page):
    publish(db, SHARED)
    scene = await gateway()
    for _ in range(2):
        await scene.a.ask(COMPLETIONS, text([*SHARED, *ids(2, 28)]))
    await log_in(page, scene)

    await shows(page, "#faults", "runs no connector")
    await shows(page, "#faults", "--kv-transfer-config")
    await shows(page, "#savings", "0.0%of prompt tokens saved by this server")
    await shows(page, "#legend", "own prefixes: 112 (43.8%)")
    faults, savings = [(await page.locator(part).bounding_box())["y"] for part in ("#faults", "#savings")]
    assert faults < savings


async def test_the_split_the_history_and_the_hit_rates_are_drawn_to_scale(gateway, db, page):
    publish(db, opening := ids(1, 320), name=HOSTILE)
    scene = await gateway(MockConnector(db), price=10_000)
    await log_in(page, scene)
    await shows(page, "#replicas", "tiny1")
    for number, tenant in enumerate((scene.a, scene.a, scene.b)):
        await tenant.ask(COMPLETIONS, text([*opening, *ids(2 + number, 80)]))

    await shows(page, "#savings", "6.40saved, in the currency of the set price320 tokensof KV spared now")
    await shows(page, "#families", f"{HOSTILE}")
    await shows(page, "#families", "3100.0%100.0%")
    widths = [(await part.bounding_box())["width"] for part in await page.locator("#sources i").all()]
    assert [width / sum(widths) for width in widths] == pytest.approx([640 / 1200, 0, 0, 320 / 1200, 0.2], abs=0.01)
    heights = (
        "source => [...document.querySelectorAll(`#history .${source}`)].reduce((sum, i) => sum + i.offsetHeight, 0)"
    )
    shared, own = [await page.evaluate(heights, source) for source in ("shared_opening", "own_prefix")]
    assert shared == pytest.approx(2 * own, abs=3)
    assert own > 10


async def test_the_admin_reads_approves_rejects_and_undoes_nominees(start, page):
    site = await start()
    await log_in(page, site.scene)
    await site.send_all(text=lambda name: f"{HOSTILE} boss@firm.org\n\n{system(name)}")
    await shows(page, "#pending", "3 tenants have sent")
    await shows(page, "#pending mark", "boss@firm.org")
    assert HOSTILE in await page.inner_text("#pending pre")
    await page.click("summary")
    await site.send("dee", f"{HOSTILE} boss@firm.org\n\n{system('dee')}")
    await shows(page, "#pending", "4 tenants have sent")
    assert not await page.is_visible("#pending pre")  # It stays as the admin left it.
    await page.click("button.approve")
    await shows(page, "#decided", "approved")
    assert len(site.state.vocabulary) == 1

    await site.send_all(text=lambda name: system(name, version=2))
    await shows(page, "#pending pre >> nth=0", "+- Rule 0 of git 2")
    assert (await page.locator("main script, img").count(), await page.title()) == (0, "token-dedup")
    await page.set_viewport_size({"width": 380, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380
    await page.click("button.reject")
    await shows(page, "#decided", "rejected")
    await page.click("tr:has-text('approved') button.undo")
    await until(lambda: not len(site.state.vocabulary))
