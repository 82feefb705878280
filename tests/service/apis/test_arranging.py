"""The embedded server arranges the requests of the tenants whose policy says so."""

import pytest

from service.nominations.decisions import Decisions
from tests.dedup.arranging.support import TOOLS, chat, family_of, in_api, system, tool
from tests.service.apis.support import PATHS, body_of

CONTEXT = 8192
APIS = ("chat", "messages", "responses")


@pytest.fixture
async def served(start):
    policy = {"arrange": True}
    return await publishing(await start(CONTEXT, tenants={"red": policy}))


async def publishing(served):
    family = family_of([chat(system(user)) for user in ("ann", "bob", "cy")])
    chunk = await (await served.red.post("/v1/chunks", {"messages": family.messages, "tools": family.tools})).json()
    # The engine, which tests share, has a vocabulary of its own.
    served.vocabulary.publish(served.state.vocabulary.get(chunk["id"]).text, opening=True)
    return served


async def send(client, api, user, tools=TOOLS, **fields):
    body = body_of(api, "Go.", **in_api(api, system(user), tools)) | fields | {"user": user}
    return await (await client.post(PATHS[api], body)).json()


@pytest.mark.parametrize("api", APIS)
async def test_a_new_user_computes_only_their_own_lines_and_is_told_what_moved(served, api):
    await send(served.red, api, "dee")
    arranged, declined = await send(served.red, api, "eve"), await send(served.red, api, "fay", arrange=False)
    assert arranged["dedup"]["arranged"] == {"moved_lines": 5, "moved_characters": 98, "reordered_tools": False}
    assert arranged["dedup"]["computed_tokens"] < 100 < 1000 < declined["dedup"]["computed_tokens"]
    assert "arranged" not in declined["dedup"]
    assert served.state.metrics.registry.get_sample_value("dedup_arranged_requests_total", {"tenant": "red"}) == 2


async def test_only_a_policy_turns_arranging_on(served):
    assert "arranged" not in (await send(served.blue, "chat", "dee"))["dedup"]
    error = (await send(served.blue, "chat", "dee", arrange=True))["error"]
    assert (error["param"], "policy" in error["message"]) == ("arrange", True)


async def test_a_count_and_a_plan_are_of_the_arranged_prompt(served):
    body = body_of("messages", "Go.", **in_api("messages", system("dee")))
    usage = (await send(served.red, "messages", "dee"))["usage"]
    counted = await (await served.red.post("/v1/messages/count_tokens", body)).json()
    plan = await (await served.red.post("/v1/plan", body)).json()
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == counted["input_tokens"] == len(plan["tokens"])
    assert plan["arranged"]["moved_lines"] == 5
    assert plan["arranged"]["body"]["messages"][0]["content"].startswith("<system_notes>")


async def test_normalise_leaves_own_tools_behind_the_shared_ones(start):
    served = await publishing(await start(CONTEXT, tenants={"red": {"arrange": True, "normalise": True}}))
    await send(served.red, "chat", "dee")
    reply = await send(served.red, "chat", "eve", [tool("a_tool_of_mine"), *TOOLS])
    assert reply["dedup"]["computed_tokens"] < 350


async def test_the_embedded_server_nominates_and_credits_arranging_with_what_it_gained(start):
    served = await start(CONTEXT, defaults={"nominate": True, "arrange": True}, nominee_tenants=2)
    for client, user in ((served.red, "ann"), (served.blue, "bob")):
        await send(client, "messages", user)
    await served.state.finish_observing()
    [nominee] = served.state.nominees()
    Decisions(served.state.vocabulary, "test").approve(nominee)
    served.vocabulary.publish(served.state.vocabulary.get(nominee).text, opening=True)

    before = dict(served.state.metrics.totals)
    first, second = [await send(served.red, "chat", "dee") for _ in range(2)]
    totals = {name: count - before[name] for name, count in served.state.metrics.totals.items()}
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second))
    as_sent = await send(served.blue, "chat", "dee", arrange=False, reuse="off")
    saved = as_sent["dedup"]["computed_tokens"] - first["dedup"]["computed_tokens"]
    assert saved > 1000
    split = [totals[f"{source}_tokens"] for source in ("arranging_gain", "own_prefix", "shared_opening")]
    assert split == [saved, cached - saved, 0]
