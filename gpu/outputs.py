"""What the engine hands back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from dedup.requests.options import MissReason


@dataclass(frozen=True)
class Usage:
    """One request's prompt tokens. Building published chunks is in no tenant's usage."""

    prompt_tokens: int
    cached_tokens: int  # Not computed for this request.
    moved_tokens: int  # The part of `cached_tokens` that is approximate.
    computed_tokens: int  # Put through the model for this request; twice if blend measured with them too.


@dataclass(frozen=True)
class Delta:
    """One generated token. `text` is empty while a character is incomplete, or could be the start of a stop string."""

    text: str
    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


@dataclass(frozen=True)
class Reply:
    """A finished generation, with its usage."""

    text: str
    tokens: list[int]  # With the end-of-text token, if the model gave one.
    logprobs: list[float]  # Of each token under the model itself, before temperature or any cut.
    usage: Usage
    finish_reason: Literal["stop", "length"]
    stop_string: str | None  # The one that ended the reply. It is not in `text`.
    miss_reason: MissReason | None  # Why the cache hit ended where it did, from the tenant's own history alone.
    chunk_tokens: dict[str, int]  # For each published chunk, the tokens that were newly taken from it.
    first_token_seconds: float = field(compare=False)
    estimated_kl: float | None = 0.0  # From a full prefill, in nats a token. None under `repair`, which has no aim.


@dataclass(frozen=True, eq=False)
class Prefill:
    """A prompt's attention state, copied out for a loop of your own.

    `cache` covers every token but the last, as `model.generate(state.input_ids, past_key_values=state.cache)` expects.
    """

    cache: Any  # A `transformers.DynamicCache`.
    input_ids: torch.Tensor  # [1, prompt tokens]
    logits: torch.Tensor  # [vocabulary], for the token after the prompt.
    usage: Usage
    estimated_kl: float | None = 0.0  # As in `Reply`.


class SpotChecks(NamedTuple):
    """What one tenant's blended requests measured when they were computed again in full."""

    checks: int
    total_kl: float  # The sum over those requests, each in nats for each token of its reply.
    tolerance: float  # The one that now applies to the tenant. 0 if it is served `exact`.


@dataclass(frozen=True)
class Stats:
    """The operator's view. Always, free + cached + in use = capacity."""

    capacity_tokens: int
    free_tokens: int
    cached_tokens: int
    in_use_tokens: int
    peak_tokens: int  # The most that were ever cached or in use together.
    built_tokens: int  # Put through the model to build published chunks, since the start.
    bytes_per_token: int
    merged_tokens: int  # Cached for a tenant, but stored in another's copy.
    host_tokens: int = 0  # In host memory, behind the pool.
    disk_bytes: int = 0
    disk_dropped_tokens: int = 0  # Pushed out by the disk's budget or not written, since the start.
    loaded_tokens: int = 0  # Brought back from either, or from the fleet, since the start.
    useful_prefetched_tokens: int = 0  # Loaded or built on a prediction, and then asked for.
    wasted_prefetched_tokens: int = 0  # The same, but evicted first.
    preemptions: int = 0  # How often a running request has had to wait again, since the start.
    swapped_tokens: int = 0  # Preempted requests' KV in host memory.

    @property
    def kv_bytes(self) -> int:
        """The part of the pool that holds something."""
        return (self.cached_tokens + self.in_use_tokens) * self.bytes_per_token
