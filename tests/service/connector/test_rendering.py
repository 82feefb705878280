"""The gateway plans the token IDs that vLLM's own code renders. DEDUP_TEST_ALL_REQUESTS=1 tries every body."""

import os
import random
from collections import Counter
from importlib import metadata

import pytest
from transformers import AutoTokenizer, LlamaConfig

from dedup import PromptError
from dedup.requests.reader import is_translated_for_vllm
from dedup.text.template import ChatTemplate
from service.config.settings import Policy
from service.gateway.endpoints import CHAT, MESSAGES, RESPONSES
from service.gateway.prompts import Reading
from service.gateway.proxy.final import final_body
from service.gateway.proxy.translation import chat_body
from service.protocol.apis import APIS
from service.protocol.errors import ApiError
from tests.support import SMOL, data_path, data_rows

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")

SAMPLE = 40
# It writes whatever it is given, so that every difference shows.
TEMPLATE = (
    "{{ tools | tojson }}{{ enable_thinking }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.reasoning_content }}|{{ m.content }}|{{ m.tool_call_id }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}"
)
SCHEMA = {"required": ["b"], "properties": {"b": {"type": "string"}, "a": {"type": "number"}}}
FUNCTION = {"strict": True, "parameters": SCHEMA, "name": "find"}
USER = {"role": "user", "content": "Where is it?"}


def texts(*words, kind="text"):
    return [{"type": kind, "text": word} for word in words]


THOUGHT = {"type": "thinking", "thinking": "Look.", "signature": ""}
TURNS = [
    {"role": "user", "content": texts("Where", "is it?")},
    {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": "c", "name": "find", "input": {"b": "犬"}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "No.", "is_error": True}]},
]
ITEMS = [
    {"role": "developer", "content": texts("Be", "kind.", kind="input_text")},
    USER,
    {"type": "function_call", "call_id": "c", "name": "find", "namespace": "maps", "arguments": '{"b": "x"}'},
    {"type": "function_call_output", "call_id": "c", "output": "Here."},
]
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A map."}}
NAMESPACE = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [{"type": "function"} | FUNCTION]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
SYSTEM = texts("x-anthropic-billing-header: cch=1;\nBe", "brief.")
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
SEARCHED = [
    USER,
    {"type": "tool_search_call", "call_id": "s", "arguments": {"b": "maps"}},
    {"type": "tool_search_output", "call_id": "s", "tools": [NAMESPACE]},
]
MORE = {
    "type": "additional_tools",
    "tools": [NAMESPACE | {"tools": [{"type": "function"} | FUNCTION | {"name": "zoom"}]}],
}
ONLY_PATCH = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
BODIES = [
    (RESPONSES, {"input": [MORE, USER], "tools": [NAMESPACE, {"type": "function"} | FUNCTION]}),
    (RESPONSES, {"input": [USER], "tools": [NAMESPACE, PATCH], "tool_choice": ONLY_PATCH}),
    (RESPONSES, {"input": SEARCHED, "tools": [SEARCH]}),
    (CHAT, {"messages": [USER], "tools": [{"function": FUNCTION, "type": "function"}], "reasoning_effort": "none"}),
    (CHAT, {"messages": [{"role": "system", "content": SYSTEM}, {"role": "developer", "content": "Be kind."}, USER]}),
    (MESSAGES, {"system": SYSTEM, "messages": TURNS, "tools": [{"input_schema": SCHEMA, "name": "find"}]}),
    (MESSAGES, {"system": SYSTEM, "messages": [{"role": "user", "content": [DOCUMENT]}]}),
    (RESPONSES, {"instructions": "Be brief.", "input": ITEMS, "tools": [NAMESPACE]}),
    (RESPONSES, {"input": ITEMS, "tools": [NAMESPACE, PATCH], "reasoning": {"effort": "low"}}),
    (CHAT, {"messages": [USER], "chat_template_kwargs": {"enable_thinking": "auto"}}),
    (RESPONSES, {"input": [USER], "chat_template_kwargs": {"enable_thinking": "auto"}}),
    (RESPONSES, {"input": [USER], "chat_template_kwargs": {"enable_thinking": None}, "reasoning": {"effort": "low"}}),
]
NOTE = {"type": "custom", "name": "note", "description": "Takes a note."}
DELEGATED = {
    "type": "agent_message",
    "content": [*texts("Task: ", kind="input_text"), {"type": "encrypted_content", "encrypted_content": "Find it."}],
}
NOTED = [
    {"type": "custom_tool_call", "call_id": "c", "name": "note", "namespace": "maps", "input": "Here."},
    {"type": "custom_tool_call_output", "call_id": "c", "output": "Noted."},
]
# Responses that 0.36 renders as they are planned, each with what becomes of it in 0.35.
CHANGED_IN_0_36 = [
    ({"input": [USER], "tools": [NOTE, NOTE | {"name": "later", "defer_loading": True}]}, "different"),
    ({"input": [USER, {"role": "assistant", "content": "Wait."}, DELEGATED]}, "refused"),
    ({"input": [DELEGATED], "tools": [PATCH, PATCH | {"name": "edit", "description": "Edits."}]}, "refused"),
    ({"input": [DELEGATED, *NOTED], "tools": [NAMESPACE | {"tools": [NOTE, PATCH]}]}, "refused"),
]


@pytest.fixture
def compare(vllm_config, tmp_path):
    """Counts how some requests' plans compare with vLLM's prompts for what the gateway sends it."""
    from tests.service.connector.renderer import CONTEXT, REFUSALS, Renderer

    async def compare(requests, template, normalise, translated=False):
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        tokenizer.chat_template, tokenizer.model_max_length = template, CONTEXT
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
        LlamaConfig(architectures=["StandIn"], max_position_embeddings=CONTEXT, **sizes).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        theirs, ours, outcomes = Renderer(tmp_path, tokenizer), ChatTemplate(tokenizer), Counter()
        for endpoint, given in requests:
            body = final_body(endpoint, given, "any", Policy(normalise=normalise), "on")
            reading = Reading(endpoint, "vllm", translated and endpoint is not CHAT)
            if reading.chat(body).unread:  # Media, for the most part.
                outcomes["not text"] += 1
                continue
            try:
                if reading.is_translated or is_translated_for_vllm(body, endpoint.api):
                    expected = await theirs.tokens(CHAT.path, chat_body(APIS[endpoint.path].parse(body), "any"))
                else:
                    expected = await theirs.tokens(endpoint.path, body)
            except (ApiError, PromptError, *REFUSALS):
                outcomes["refused"] += 1
                continue
            (planned,) = reading.prompts(body, ours)
            is_equal = tokenizer.encode(planned.prompt, add_special_tokens=False) == expected
            outcomes["equal" if is_equal else "different"] += 1
        return outcomes

    return compare


@pytest.mark.parametrize(("normalise", "translated"), [(False, False), (True, False), (False, True)])
async def test_each_api_is_planned_as_it_is_rendered(compare, normalise, translated):
    requests = [(endpoint, body | {"max_tokens": 9} if endpoint is MESSAGES else body) for endpoint, body in BODIES]
    assert await compare(requests, TEMPLATE, normalise, translated) == {"equal": len(BODIES)}


@pytest.mark.parametrize(("body", "before"), CHANGED_IN_0_36)
async def test_where_releases_differ_the_plan_follows_the_newer(compare, body, before):
    outcome = before if metadata.version("vllm").startswith("0.35.") else "equal"
    assert await compare([(RESPONSES, body)], TEMPLATE, normalise=False) == {outcome: 1}


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("name", ["requests/crewai", "requests/pydantic-ai", "agents/captures"])
async def test_recorded_requests_are_planned_as_they_are_rendered(compare, name, normalise):
    rows, endpoints = data_rows(f"{name}.jsonl.xz"), (CHAT, MESSAGES, RESPONSES)
    paths = [(row.get("url") or row["path"]).partition("?")[0] for row in rows]
    found = zip(paths, rows, strict=True)
    requests = [(e, row["body"]) for path, row in found for e in endpoints if path.endswith(e.path.removeprefix("/v1"))]
    if not os.environ.get("DEDUP_TEST_ALL_REQUESTS"):
        requests = random.Random(0).sample(requests, SAMPLE if name.startswith("requests") else 4)
    outcomes = await compare(requests, data_path("templates/qwen3.jinja").read_text(), normalise)
    print(name, f"{normalise=}", dict(outcomes))
    assert outcomes["equal"] > len(requests) / 2
    assert not outcomes["different"]
