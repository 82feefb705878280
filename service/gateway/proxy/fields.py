"""The request fields that reach past a tenant's own request in vLLM, SGLang or llama.cpp, and what is done about each.

A field that only steers the engine is dropped. One without which the reply would be another is refused.
"""

import re
from typing import Any

from dedup.identity import digest
from service.protocol.lenient import as_object
from service.protocol.request import Json
from service.protocol.validation import refusal

# Fields that are never passed on, since each addresses something that an engine shares between its callers.
WITHHELD = frozenset(
    {"cache_salt", "prompt_cache_key", "extra_key", "cache_prompt", "n_cache_reuse", "id_slot", "slot_id"}  # Its cache.
    | {"kv_transfer_params", "ec_transfer_params", "disaggregated_params"}  # Other requests' KV.
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank", "supernode_peer"}
    | {"request_id", "rid", "session_id", "session_params"}  # Its tables of requests.
    | {"priority", "data_parallel_rank", "routed_dp_rank"}  # Its queues.
    | {"custom_labels"}  # Its metrics.
    | {"reuse", "tolerance", "arrange"}  # Ours.
)
REFUSED = {
    "input_ids": "it would replace the prompt: send token IDs as the prompt of /v1/completions",
    "input_embeds": "it would replace the prompt",
    "lora_path": "an adapter is chosen by model, among those that /v1/models lists",
    "lora": "an adapter is chosen by model, among those that /v1/models lists",
    "custom_logit_processor": "it is code, which would run in an engine that other tenants use",
}
# Objects whose fields an engine merges with the request's own: vLLM's, SGLang's and llama.cpp's.
_OPTION_OBJECTS = ("vllm_xargs", "custom_params", "extra_params")
_DECIDED_ALREADY = ("model", "messages", "tools")  # llama.cpp lets `extra_params` overwrite even these.

_PROMPT_FIELDS = ("messages", "input", "system", "previous_input_messages")
_PART_FIELDS = (
    "content",
    "output",
    "source",
)  # Where parts nest. A tool's arguments and schema are under none of them.
_MEDIA = re.compile("image|audio|video|embeds|file|screenshot")


def require_relayable(body: Json) -> None:
    """Raise `ApiError` if the body gives a value to a field that is refused."""
    extra = as_object(body.get("extra_params"))
    for prefix, fields in (("", body), ("extra_params.", extra)):
        for name, value in fields.items():
            if value and (reason := REFUSED.get(name.casefold())):
                raise refusal(prefix + name, f"it is not relayed, since {reason}")
    for name in _DECIDED_ALREADY:
        if name in extra:
            raise refusal(f"extra_params.{name}", "it is not relayed, since it would replace the request's own")


def scrubbed(body: Json, salt: str) -> Json:
    """A copy of the body, in the same order, with the tenant's salt and no name for anything that is shared."""
    sent = _without_withheld(body)
    for field in _OPTION_OBJECTS:
        if isinstance(options := sent.get(field), dict):
            sent[field] = _without_withheld(options)
    for field in _PROMPT_FIELDS:
        if field in sent:
            sent[field] = _with_own_media(sent[field], salt)
    return sent | {"cache_salt": salt}


def _without_withheld(fields: Json) -> Json:
    """Names are compared as Go does, without case. A refused field is left out too, where it is empty."""
    return {
        name: value
        for name, value in fields.items()
        if (folded := name.casefold()) not in WITHHELD and folded not in REFUSED
    }


def _with_own_media(value: Any, salt: str, in_content: bool = False) -> Any:
    """Messages or parts, in which no name for media can be another tenant's.

    vLLM caches processed media under a part's `uuid` alone, so that is salted. SGLang does under `content_hash`, which
    it computes if none is given.
    """
    if isinstance(value, list):
        return [_with_own_media(item, salt, in_content) for item in value]
    if not isinstance(value, dict):
        return value
    own = {
        name: _with_own_media(inner, salt, name == "content") if name in _PART_FIELDS else inner
        for name, inner in value.items()
    }
    # A tool's output may be its own data, which has neither a part's type nor media.
    if own.get("uuid") is not None and (in_content or _MEDIA.search(" ".join([str(own.get("type")), *own]))):
        own["uuid"] = digest(salt=salt, uuid=str(own["uuid"]))
    if "content_hash" in (image := as_object(own.get("image_url"))):
        own["image_url"] = {name: inner for name, inner in image.items() if name != "content_hash"}
    return own
