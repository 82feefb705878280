"""The server credits itself only with what an isolated prefix cache would have computed."""

import pytest

from dedup.per_tenant import TenantRegistry
from dedup.planning.opening_use import OpeningUse
from service.savings.caches import ACTIVE_SECONDS
from service.savings.ledger import AsSent, Ledger, ReplyReuse
from service.savings.timeline import Timeline
from tests.service.doctor.support import MockConnector, publish
from tests.service.gateway.conftest import gateway, start_mock
from tests.service.gateway.mock import COMPLETIONS, Mock
from tests.service.gateway.support import Tenant
from tests.service.http.support import User
from tests.service.processes.conftest import family
from tests.service.processes.support import eventually
from tests.support import ids, numerals, text

__all__ = ["family", "gateway", "start_mock"]

OPENING = ids(1, 640)
SOURCES = ("own_prefix", "shared_opening", "arranging_gain", "blend_gain")


@pytest.fixture(autouse=True)
def chat_in_numerals(monkeypatch):
    monkeypatch.setattr("service.gateway.warmup.state._CHAT", [{"role": "system", "content": "10"}])


async def stats(admin):
    return await admin.call("GET", "/admin/stats")


async def sources(admin):
    totals = (await stats(admin))["totals"]
    assert sum(totals[f"{source}_tokens"] for source in SOURCES) == totals["cached_tokens"]
    return {source: totals[f"{source}_tokens"] for source in SOURCES if totals[f"{source}_tokens"]}


async def problems(admin):
    return [problem["kind"] for problem in (await stats(admin))["problems"]]


async def warmed(scene, count=1):
    async def held():
        return [each["chunks"].get("held") for each in (await scene.admin.call("GET", "/admin/fleet"))["warming"]]

    await eventually(held, [count])
    return scene


async def test_before_a_backend_without_a_connector_nothing_is_its_own(gateway, db):
    scene = await gateway(price=2)
    assert await problems(scene.admin) == ["nothing_published"]
    publish(db, OPENING)
    await eventually(lambda: problems(scene.admin), ["no_connector"])
    for number, tenant in enumerate((scene.a, scene.a, scene.b, scene.b)):
        await tenant.ask(COMPLETIONS, text([*OPENING, *ids(2 + number, 10)]))

    figures = await stats(scene.admin)
    assert await sources(scene.admin) == {"own_prefix": 2 * 640}
    assert [figures["savings"][name] for name in ("saved_tokens", "money", "kv_tokens")] == [0, 0, 0]
    assert [(chunk["saved_tokens"], chunk["matched_tokens"]) for chunk in figures["top_chunks"]] == [(0, 4 * 640)]
    assert "--kv-transfer-config" in figures["problems"][0]["remedy"]
    assert await scene.admin.metric("problems", kind="no_connector") == await scene.admin.metric("problems") == 1


async def test_a_shared_opening_is_credited_once_for_each_private_cache(gateway, db):
    publish(db, OPENING, name="pilot")
    publish(db, licence := ids(9, 100), opening=False)
    scene = await warmed(await gateway(MockConnector(db), price=1000), 2)
    first_turn = [*OPENING, *ids(2, 60), *licence]
    await scene.a.ask(COMPLETIONS, text(first_turn))
    assert await sources(scene.admin) == {"shared_opening": 640}
    await scene.a.ask(COMPLETIONS, text([*first_turn, 11]))
    await scene.a.ask(COMPLETIONS, text([*OPENING, *ids(3, 10)]))
    assert await sources(scene.admin) == {"shared_opening": 640, "own_prefix": 800 + 640}
    await scene.a.ask(COMPLETIONS, text(first_turn), user="another cache")
    await scene.b.stream(COMPLETIONS, text(first_turn))
    assert await scene.admin.hits(COMPLETIONS, text(first_turn), reuse="off") == 640  # As `dedup doctor` does.

    figures = await stats(scene.admin)
    assert (await sources(scene.admin))["shared_opening"] == 3 * 640
    assert [figures["savings"][name] for name in ("saved_tokens", "money", "kv_tokens")] == [1920, 1.92, 2 * 640]
    assert [chunk["saved_tokens"] for chunk in figures["top_chunks"]] == [1920, 0]
    assert [(each["name"], each["requests"], each["cached"]) for each in figures["families"]] == [("pilot", 6, 1)]
    assert sum(bar["shared_opening"] for bar in figures["savings"]["history"]) == 1920
    assert await scene.admin.metric("shared_opening_tokens_total", tenant="b") == 640
    await scene.a.call("DELETE", "/v1/data")
    assert await scene.admin.metric("kv_saved_tokens") == 0


async def test_arranging_is_credited_with_what_the_request_as_sent_would_have_missed(gateway, db):
    tokenizer, start, rest = numerals(), ids(1, 158), ids(2, 400)
    tokenizer.add_tokens(["<system_notes>", "</system_notes>"])
    scene = await gateway(MockConnector(db), planner_tokenizer=tokenizer, defaults={"arrange": True})
    fixed = [{"role": "system", "content": f"{text(start)}\n{text(rest)}"}]
    await scene.admin.call("POST", "/v1/chunks", scope="public", messages=fixed)
    await warmed(scene)
    sent = [{"role": "system", "content": f"{text(start)}\n7 7 7\n{text(rest)}"}, {"role": "user", "content": "8"}]
    await scene.a.call("POST", "/v1/chat/completions", model="tiny", messages=sent)
    await eventually(lambda: scene.admin.metric("arranging_gain_tokens_total"), 398)  # Less the two tags it added.
    assert await sources(scene.admin) == {"shared_opening": 160, "arranging_gain": 398, "own_prefix": 2}


async def test_a_family_that_has_stopped_matching_is_a_problem_until_something_is_published(gateway, db):
    publish(db, OPENING)
    scene, changed = await warmed(await gateway(MockConnector(db))), [*OPENING[:20], 5, *OPENING[21:]]
    for _ in range(6):
        await scene.a.ask(COMPLETIONS, text([*OPENING[:70], *ids(5, 600)]))  # Another agent, which only starts alike.
    assert await problems(scene.admin) == []
    for _ in range(5):
        await scene.b.ask(COMPLETIONS, text(changed))
    assert await problems(scene.admin) == ["family_stopped_matching"]
    assert [each["matched"] for each in (await stats(scene.admin))["families"]] == [0]
    publish(db, changed)
    assert await problems(scene.admin) == []


async def test_each_fault_of_a_replica_is_named(gateway, db):
    publish(db, OPENING)
    down = Mock()
    down.health = 500
    mocks = down, Mock(engine="pooling"), MockConnector(db, system_marker=9), MockConnector(db, outcome="full")
    scene = await gateway(*mocks)

    async def named():
        return {problem["subject"].split()[-1]: problem["kind"] for problem in (await stats(scene.admin))["problems"]}

    kinds = "backend_down", "not_isolated", "template_differs", "chunks_no_room"
    await eventually(named, {mock.url: kind for mock, kind in zip(mocks, kinds, strict=True)})
    assert len(await problems(scene.admin)) == len(kinds)


async def test_replicas_keep_their_places_in_the_list_when_one_comes_back(gateway, db):
    scene = await gateway(MockConnector(db), MockConnector(db))
    first = min(scene.gateway.replicas, key=lambda replica: replica.url)
    for mock in scene.mocks:
        mock.restart()
    for replica in sorted(scene.gateway.replicas, key=lambda replica: replica is first):
        await scene.gateway.pool.check(replica)
    warming = (await scene.admin.call("GET", "/admin/fleet"))["warming"]
    assert [each["url"] for each in warming] == sorted(mock.url for mock in scene.mocks)


async def test_the_embedded_server_splits_exact_and_moved_tokens_and_knows_their_bytes(serve, make_engine, add_tenant):
    engine = make_engine(kv_tokens=4000, repair=0)
    client = await serve(engine)
    a, b, admin = (User(client, add_tenant(name)) for name in ("a", "b", "admin"))
    opening, passage = OPENING[:200], ids(7, 150)
    await admin.publish(text(opening), scope="public", opening=True)
    await admin.publish(text(passage), scope="public")
    await a.publish(text(own := ids(8, 100)), opening=True)
    assert [await user.cached([*opening, token, 5]) for user, token in ((a, 11), (b, 11), (a, 12))] == [200] * 3
    assert await a.cached([*own, 5]) == 100
    await b.call("POST", "/v1/completions", model="m", prompt=[9, *passage, *ids(3, 40)], max_tokens=1, reuse="blend")

    savings = (await stats(admin))["savings"]
    assert await sources(admin) == {"own_prefix": 300, "shared_opening": 400, "blend_gain": 150}
    assert (savings["kv_tokens"], savings["kv_bytes"]) == (200, 200 * engine.stats().bytes_per_token)
    assert (savings["saved_tokens"], savings["money"]) == (550 - engine.stats().built_tokens, None)


async def test_blend_is_credited_once_for_a_passage_and_charged_for_its_probe(serve, make_engine, add_tenant):
    client = await serve(engine := make_engine(tolerance=1))
    a, admin = (User(client, add_tenant(name)) for name in ("a", "admin"))
    await admin.publish(text(passage := ids(7, 168)), scope="public")
    for user in (a, admin):
        for turn in range(3):
            prompt = [9, *passage, *ids(3, 40), *ids(4, 20)[: 10 * turn]]
            await user.call("POST", "/v1/completions", model="m", prompt=prompt, max_tokens=1, reuse="blend")

    assert await sources(admin) == {"blend_gain": 168, "own_prefix": 168 + 2 * (209 + 219)}
    assert (await stats(admin))["totals"]["moved_tokens"] > 6 * 168  # All that is approximate, in every turn.
    assert (await stats(admin))["savings"]["saved_tokens"] == 168 - 2 * 10 - engine.stats().built_tokens


@pytest.mark.slow
async def test_a_gateways_workers_credit_an_opening_once(family, db, tmp_path):
    numerals().save_pretrained(tmp_path / "tokenizer")
    publish(db, OPENING)
    scene = await warmed(await family(MockConnector(db), settings=f'tokenizer = "{tmp_path / "tokenizer"}"'))
    for number, tenant in enumerate(await scene.at_each_worker("a")):
        assert await Tenant.hits(tenant, COMPLETIONS, text([*OPENING, 20 + number, 5])) == 640
    assert await sources(scene.admin) == {"shared_opening": 640, "own_prefix": 640}


@pytest.mark.parametrize(
    ("marks", "own"), [("aaaaaaaabbbbbbbbcccccccc", 700), ("aaaaaaaabbbbbbbbdddddddd", 512), ("e" * 8, 0)]
)
def test_what_a_tenant_had_of_an_earlier_version_is_its_own(marks, own):
    ledger = Ledger(TenantRegistry(), lambda _: 0)
    for use in (OpeningUse("old", 700, marks), OpeningUse("new", 700, "aaaaaaaabbbbbbbbcccccccc")):
        split = ledger.add(ReplyReuse("a", 800, 700, opening=use, cache="salt"))
    assert split == (own, 700 - own, 0, 0, 100)


@pytest.mark.parametrize(
    ("added", "split"), [(-5, (0, 600, 100)), (30, (30, 600, 70)), (150, (150, 550, 0)), (750, (700, 0, 0))]
)
def test_tokens_that_arranging_added_are_taken_off_its_gain_and_then_off_the_opening(added, split):
    reuse = ReplyReuse("a", 800, 700, opening=OpeningUse("chunk", 700, "m"), as_sent=AsSent(600, added), cache="salt")
    assert Ledger(TenantRegistry(), lambda _: 0).add(reuse) == (*split, 0, 100)


def test_only_tenants_that_are_active_count_for_the_memory_spared():
    now = 0
    ledger = Ledger(TenantRegistry(), lambda _: 10, lambda: now)
    for now, tenant in enumerate("abc"):  # noqa: B007
        ledger.add(ReplyReuse(tenant, 200, 100, opening=OpeningUse("chunk", 100, "m"), cache="salt"))
    assert ledger.kv_saved() == (200, 2000)
    now = ACTIVE_SECONDS + 0.5
    assert ledger.kv_saved() == (100, 1000)


@pytest.mark.parametrize(
    ("minutes", "bars", "step", "kept"), [(10, 12, 1, 10), (200, 40, 5, 200), (3000, 48, 30, 1440)]
)
def test_the_history_has_equal_bars_back_to_the_start_or_for_a_day(minutes, bars, step, kept):
    timeline = Timeline(2, 0)
    for second in range(0, 60 * minutes, 30):
        timeline.add((1, 2), second)
    times, sums = zip(*timeline.bars(60 * minutes - 1), strict=True)
    assert (len(times), times[1] - times[0]) == (bars, 60 * step)
    assert tuple(map(sum, zip(*sums, strict=True))) == (2 * kept, 4 * kept)
