"""The connector's settings, which vLLM passes on from `kv_connector_extra_config`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dedup import DedupError
from dedup.tokens import MIN_RUN

SHARED_STATE_VARIABLE = "DEDUP_SHARED_STATE"  # vLLM logs its arguments, so an address with a password goes here.


class ConnectorOptions(BaseModel):
    """The validated contents of `kv_connector_extra_config`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    db: Path
    pinned_share: float = Field(default=0.25, ge=0, le=1, strict=True)  # Of vLLM's KV cache.
    checkpoint_tokens: int = Field(default=2048, ge=MIN_RUN, strict=True)
    memory_bytes: int = Field(default=4 * 2**30, ge=1, strict=True)  # Of host memory, for each worker.
    tokenizer: str | None = None
    shared_state: str | None = Field(default=None, repr=False)
    mirror: bool = True


def read_options(given: Mapping[str, Any]) -> ConnectorOptions:
    try:
        return ConnectorOptions.model_validate({"shared_state": os.getenv(SHARED_STATE_VARIABLE) or None, **given})
    except ValidationError as error:
        causes = "; ".join(f"{problem['loc'][0]}: {problem['msg'].lower()}" for problem in error.errors())
        raise DedupError(f"bad kv_connector_extra_config: {causes}") from None
