"""Bodies that agent frameworks really sent. DEDUP_TEST_ALL_REQUESTS=1 sends all of them in place of a sample."""

import os
import random
import re
from collections import Counter

from tests.support import data_rows

SAMPLE = 120
# Whatever is refused must be one of these, and be in the body. All else is text, and must be served.
NOT_TEXT = re.compile(
    r"(?:messages|tools)\[\d+\]\S*: '(?P<kind>image|file|base64|url|container_upload|server_tool_use|mcp_tool_use"
    r"|compaction|tool_addition|tool_reference|\w+_url|\w+_20\d{6}|openrouter:\w+)' is not supported"
    r"|(?P<option>web_search_options|search_settings|moderation|transforms|preset|container|mcp_servers"
    r"|context_management): this option is not supported"
    r"|(?P<demand>thinking|reasoning)\.\w+: \S+ is not supported"
    r"|messages\[\d+\]: prefilling the (?P<role>assistant)"
    r"|messages\[\d+\]\.content\[\d+\]: '(?P<missing>type)' is required"
)


def real_requests():
    rows = [row for name in ("crewai", "pydantic-ai") for row in data_rows(f"requests/{name}.jsonl.xz")]
    routes = {"chat/completions": "chat", "/v1/messages": "messages"}
    found = [(route, row["body"]) for row in rows for end, route in routes.items() if row["url"].endswith(end)]
    return found if os.environ.get("DEDUP_TEST_ALL_REQUESTS") else random.Random(0).sample(found, SAMPLE)


async def test_real_bodies_are_served_or_refused_by_name(start):
    requests, outcomes, unexplained = real_requests(), Counter(), []
    red = (await start(context=32_768)).red
    for route, body in requests:
        cap = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        response = await red.post(route, {**body, cap: 2})
        text = await response.text()
        if response.status == 200:
            assert re.search(r'"(finish|stop)_reason":"\w+"', text)
            outcomes[route, "served"] += 1
            continue
        assert response.status == 400, text
        message = (await response.json())["error"]["message"]
        if named := NOT_TEXT.match(message):
            assert named.lastgroup == "missing" or named[named.lastgroup] in str(body)
            outcomes[route, named[named.lastgroup]] += 1
        elif "past the limit of 32,768 tokens" in message and len(str(body)) > 32_768:
            outcomes[route, "too long"] += 1
        else:
            unexplained.append(message)
    print(*sorted(outcomes.items()), sep="\n")
    assert not unexplained
    assert outcomes["chat", "served"]
    assert outcomes["messages", "served"]
