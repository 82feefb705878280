"""What a backend gets of a client's request. Unknown fields pass; unknown headers don't."""

from collections.abc import Mapping

from dedup.identity import digest
from service.apis.order import Json
from service.gateway.dialects import Dialect, as_object, objects_in

# Each of these names something that an engine shares between its callers.
WITHHELD = frozenset(
    {"cache_salt", "prompt_cache_key", "extra_key", "cache_prompt", "id_slot", "slot_id"}  # Its cache.
    | {"kv_transfer_params", "ec_transfer_params", "disaggregated_params"}  # Other requests' KV.
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room"}
    | {"request_id", "rid", "session_id", "session_params"}  # Its tables of requests.
    | {"priority", "data_parallel_rank", "routed_dp_rank"}  # Its queues.
    | {"reuse"}  # Ours.
)
_PASSED_HEADERS = ("Anthropic-Version", "Anthropic-Beta", "OpenAI-Beta")


def passed_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name in _PASSED_HEADERS if (value := headers.get(name)) and value.isascii()}


def scrubbed(body: Json, salt: str) -> Json:
    """A copy, in the client's order of keys, that shares with `body` whatever it does not change."""
    sent = _without_withheld(body)
    if isinstance(extra := sent.get("vllm_xargs"), dict):  # vLLM merges it with kv_transfer_params and session_id.
        sent["vllm_xargs"] = _without_withheld(extra)
    for field in ("messages", "input"):
        if any("uuid" in part for message in objects_in(sent.get(field)) for part in _parts(message)):
            sent[field] = [_with_own_media(message, salt) for message in sent[field]]
    return sent | {"cache_salt": salt}


def hides_usage(dialect: Dialect, body: Json) -> bool:
    """Whether the gateway must ask for a stream's usage to count it, and so must keep it from the client."""
    options = body.get("stream_options")
    unasked = options is None or (isinstance(options, dict) and not options.get("include_usage"))
    return dialect.asks_for_usage and body.get("stream") is True and unasked


def asking_for_usage(body: Json) -> Json:
    return body | {"stream_options": as_object(body.get("stream_options")) | {"include_usage": True}}


def within(dialect: Dialect, body: Json, room: int) -> Json:
    """With the reply bounded by `room` tokens. A bound that is no number is left for the backend to refuse."""
    given = {name: body[name] for name in dialect.bounds if body.get(name) is not None} or {dialect.bounds[0]: room}
    return body | {name: room for name, bound in given.items() if type(bound) in (int, float) and not 0 <= bound < room}


def _without_withheld(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name.casefold() not in WITHHELD}  # Go ignores case.


def _parts(message: object) -> list[Json]:
    return objects_in(as_object(message).get("content"))


def _with_own_media(message: object, salt: str) -> object:
    """vLLM keeps processed media under the `uuid` that a client gives, for whoever gives it next."""
    if not isinstance(message, dict) or not _parts(message):
        return message
    parts = [
        part | {"uuid": digest(salt=salt, uuid=str(part["uuid"]))} if as_object(part).get("uuid") is not None else part
        for part in message["content"]
    ]
    return message | {"content": parts}
