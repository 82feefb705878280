"""Teams for a LiteLLM without a database. TEAM_KEYS names a JSON file from each key's SHA-256 to its team."""

import hashlib
import json
import os
from pathlib import Path

from fastapi import HTTPException, Request
from litellm.proxy._types import UserAPIKeyAuth

_TEAMS: dict[str, str] = json.loads(Path(os.environ["TEAM_KEYS"]).read_text(encoding="utf-8"))


async def authenticate(request: Request, api_key: str) -> UserAPIKeyAuth:
    """LiteLLM skips its own checks of routes for such keys, so only the model's routes are let through."""
    hashed = hashlib.sha256((api_key or "").encode(errors="replace")).hexdigest()
    if hashed not in _TEAMS:
        raise HTTPException(401, "the API key is unknown")
    if not request.scope["path"].startswith(
        ("/v1/chat/", "/v1/completions", "/v1/messages", "/v1/responses", "/v1/models")
    ):
        raise HTTPException(403, "a team's key is for the model's routes only")
    return UserAPIKeyAuth(api_key=hashed, team_id=_TEAMS[hashed])
