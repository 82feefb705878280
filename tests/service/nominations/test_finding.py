"""What becomes a nominee, and what never gets into one."""

import gc
import io
import json
import random

import pytest
from aiohttp import web

from dedup.nominations import sightings
from dedup.nominations.sightings import Sighting, SightingStore
from dedup.nominations.sketch import Sketch
from service.http.state import STATE
from service.nominations import intake
from tests.dedup.arranging.support import TOOLS, chat, family_of, rules, system, tool
from tests.service.http.support import User
from tests.service.nominations.support import PATHS, THREE


@pytest.mark.parametrize("api", PATHS)
async def test_the_third_tenant_makes_a_nominee_of_the_analysers_family(start, api):
    site = await start()
    await site.send_all(THREE[:2], api=api)
    assert await site.nominees() == []
    await site.send("cy", api=api)

    [nominee] = await site.nominees()
    assert (nominee["tenants"], nominee["name"]) == (3, "You are Pilot, an agent in a terminal")
    assert family_of([chat(system(user)) for user in THREE]).messages[0]["content"] in nominee["text"]
    assert "Rule 7 of run" in nominee["text"]
    assert [word for word in ("/home/", "/tmp/", "Go.") if word in nominee["text"]] == []
    assert nominee["unarranged_tokens"] < 64 < 1000 < nominee["saved_tokens"] <= nominee["tokens"]
    await site.send("dee", api=api)
    assert [(each["id"], each["tenants"]) for each in await site.nominees()] == [(nominee["id"], 4)]
    assert await site.admin.metric("nominees") == 1


async def test_salts_users_and_conversations_are_not_tenants(start):
    site = await start()
    for name in THREE[:2]:
        for number in map(str, range(5)):
            await site.send(name, system(name + number), user=number, cache_salt=number, prompt_cache_key=number)
    await site.admin.call("POST", PATHS["chat"], model="tiny", **chat(system("admin")))
    assert await site.nominees() == []


@pytest.mark.parametrize(
    ("policy", "fields"), [({"nominate": False}, {}), ({"retention_seconds": 0}, {}), ({}, {"reuse": "off"})]
)
async def test_a_tenant_that_does_not_take_part_is_not_counted(start, policy, fields):
    site = await start(tenants={"cy": policy})
    await site.send_all(THREE[:2])
    await site.send("cy", **fields)
    assert await site.nominees() == []
    assert {each.tenant for each in site.state.nominating.nominator._sightings} == {"ann", "bob"}


async def test_before_that_no_text_is_in_memory_or_in_the_file(start, db):
    site = await start(defaults={"arrange": False})
    await site.send_all(THREE[:2])
    assert await site.nominees() == []
    held, seen, texts = [site.state.nominating.nominator._sightings, site.state._intake._passed], set(), []
    while held:
        if id(each := held.pop()) not in seen and not isinstance(each, type):
            seen.add(id(each))
            texts += [each if isinstance(each, bytes) else each.encode()] if isinstance(each, str | bytes) else []
            held += gc.get_referents(each)
    assert sum(map(len, texts)) > 2 * 8 * 50  # The digests are there.
    assert [text for text in (*texts, db.read_bytes()) if b"Pilot" in text or b"Rule" in text] == []


SECRET = "SECRET of two"


def with_line(body):
    body["messages"][0]["content"] = body["messages"][0]["content"].replace("# Safety", f"{rules(SECRET)}\n# Safety")


def with_tool(body):
    body["tools"].insert(1, tool(SECRET))


def with_namesake(body):
    body["tools"].append({"type": "function", "function": {"name": "read", "description": SECRET}})


def with_field_in_a_tool(body):
    body["tools"][2] = body["tools"][2] | {"function": body["tools"][2]["function"] | {"strict": SECRET}, "x": SECRET}


def with_name(body):
    body["messages"][0]["name"] = SECRET


def with_variable(body):
    body["chat_template_kwargs"] = {"motto": SECRET}


def with_late_system_message(body):
    body["messages"].append({"role": "system", "content": rules(SECRET)})


@pytest.mark.parametrize(
    "add",
    [with_line, with_tool, with_namesake, with_field_in_a_tool, with_name, with_variable, with_late_system_message],
)
async def test_what_only_two_have_sent_is_in_no_nominee(start, add):
    site = await start()
    for name in ("ann", "bob", "cy", "dee", "eve"):
        body = chat(system(name))
        if name in ("bob", "cy"):
            add(body)
        await site.tenant(name).call("POST", PATHS["chat"], model="tiny", **body)
    nominees = await site.nominees()
    assert nominees
    assert "SECRET" not in json.dumps(nominees)


async def test_a_conversation_is_never_nominated_however_popular(start):
    site = await start()
    for name in (*THREE, "dee"):
        await site.tenant(name).ask(PATHS["chat"], rules("a shared question", 40))
        await site.tenant(name).ask("/v1/completions", rules("a shared prompt", 40))
    assert await site.nominees() == []


@pytest.mark.parametrize("seed", range(3))
async def test_each_nominee_is_in_the_prompts_of_three_tenants_in_its_order(start, seed):
    site, chance, sent = await start(), random.Random(seed), {}
    sections = [rules(f"part {number}", 5) for number in range(8)]
    for name in map("t{}".format, range(9)):
        own = [section for section in sections if chance.random() < 0.85]
        if chance.random() < 0.3:
            chance.shuffle(own)
        own.insert(chance.randint(0, len(own)), f"Folder: /home/{name}")
        sent[name] = "\n\n".join(own)
        await site.send(name, sent[name], [])

    def has_in_order(text, lines):
        remaining = iter(text.split("\n"))
        return all(line in remaining for line in lines)

    nominees = await site.nominees()
    assert nominees
    for nominee in nominees:
        body = nominee["text"].removeprefix("<|system|>").partition("<|end|>")[0]
        lines = [line for line in body.split("\n") if line and not line.startswith("(See note")]
        assert sum(has_in_order(text, lines) for text in sent.values()) >= nominee["tenants"] >= 3


async def test_a_new_version_waits_for_three_of_its_own_users_and_shows_its_difference(start):
    site = await start()
    await site.send_all()
    [first] = await site.nominees()
    await site.decide(first, "approve")
    await site.send_all(("dee", "eve", "fay"))
    await site.send_all(THREE[:2], lambda name: system(name, version=2))
    assert await site.nominees() == []
    await site.send("gus", system("gus", version=2))

    [second] = await site.nominees()
    assert (second["follows"], second["tenants"]) == (first["id"], 3)
    changes = [line for line in second["difference"].split("\n")[2:] if line[0] in "+-"]
    assert [line[0] + line.split(":")[0][-5:] for line in changes] == ["-git 1"] * 12 + ["+git 2"] * 12
    assert 64 < second["saved_tokens"] < second["tokens"] - 500


async def test_an_agent_that_is_published_in_another_way_is_not_nominated(start):
    site, family = await start(), family_of([chat(system(user)) for user in THREE])
    await site.admin.call("POST", "/v1/chunks", scope="public", messages=family.messages, tools=family.tools)
    for name in (*THREE, "dee"):
        await site.send(name, system(name, memory=True), [tool(name), *TOOLS])
    assert await site.nominees("all") == []


async def test_a_tenant_whose_prompt_always_changes_is_passed_on_at_a_bounded_rate(start, monkeypatch):
    monkeypatch.setattr(intake, "MAX_PER_MINUTE", 4)
    site = await start()
    for number in range(8):
        await site.send("ann", system(f"ann{number}"))
        await site.send("bob", f"x-anthropic-billing-header: cch={number};\n{system('bob')}", api="messages")
    await site.nominees()
    assert sorted(each.tenant for each in site.state.nominating.nominator._sightings) == [*["ann"] * 4, "bob"]


def test_sightings_stay_within_their_bounds_and_spare_the_reference(monkeypatch):
    monkeypatch.setattr(sightings, "MAX_SIGHTINGS", 40)
    store = SightingStore({"reference"})
    for number, tenant in enumerate(["reference", "quiet", *["noisy"] * 100]):
        store.add(Sighting(tenant, Sketch.of(1, [number], []), 0))
    assert [each.tenant for each in store] == ["reference", "quiet", *["noisy"] * sightings.MAX_PER_TENANT]
    for number in range(100):
        store.add(Sighting(str(number), Sketch.of(1, [number], []), 0))
    assert [each.tenant for each in store] == ["reference", *map(str, range(61, 100))]
    monkeypatch.setattr(sightings, "MAX_BYTES", 100)
    store.add(Sighting("last", Sketch.of(1, range(11), []), 0))
    assert [each.tenant for each in store] == ["reference", "last"]


async def test_a_server_that_only_plans_nominates_too(serve, words):
    client = await serve(planner_tokenizer=words, tenant_header="X-Tenant", defaults={"nominate": True})
    for name in THREE:
        await User(client, **{"X-Tenant": name}).call("POST", "/v1/plan", **chat(system(name)))
    state = client.app[STATE]
    await state.finish_observing()
    assert [nominee.tenants(0) for nominee in state.nominees().values()] == [3]


@pytest.mark.parametrize(
    "odd",
    [
        {"tools": [1, None, {"function": 2}, {"type": "function", "function": {"name": ["x"], "parameters": 3}}]},
        {"tools": "none", "chat_template_kwargs": 7, "reasoning": []},
        {"tools": [{"type": "function", "function": {"name": "deep", "parameters": json.loads("[" * 40 + "]" * 40)}}]},
        {"messages": [{"role": "system", "content": [{"type": "image_url", "image_url": {"url": "x" * 3_000_000}}]}]},
        {"messages": [{"role": "system", "content": "line\n" * 9000}, 5]},
        {"messages": [{"role": "system", "content": system("\0 \u2028")}, {"role": "system"}]},
    ],
    ids=range(6),
)
async def test_an_odd_body_is_answered_as_it_would_be_without_nominating(start, caplog, odd):
    site, statuses = await start(tenants={"dee": {"nominate": False}}), set()
    site.scene.mock.script = answering
    for name in (*THREE, "dee"):
        body, user = chat(system(name)) | {"model": "tiny"} | odd, site.tenant(name)
        statuses.add(
            (
                await user.client.post(PATHS["chat"], data=io.BytesIO(json.dumps(body).encode()), headers=user.headers)
            ).status
        )
    assert len(statuses) == 1
    assert all("/home/" not in nominee["text"] for nominee in await site.nominees())
    assert "nominating failed" not in caplog.text


async def answering(request, body):
    return web.json_response({"choices": []})
