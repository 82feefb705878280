"""Tells the gateway which team a request is from. It runs inside LiteLLM."""

from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import UserAPIKeyAuth

HEADER = "X-Dedup-Tenant"
# With each of these a caller could set headers of the call that LiteLLM makes under its own key.
_CALLERS_OWN = (
    *("default_headers", "provider_specific_header", "litellm_params"),
    *("fallbacks", "context_window_fallbacks", "content_policy_fallbacks"),
)


class TeamHeader(CustomLogger):
    async def async_pre_call_hook(
        self, user_api_key_dict: UserAPIKeyAuth, cache: object, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        if not (team := user_api_key_dict.team_id):
            raise HTTPException(403, "this key belongs to no team")
        for field in _CALLERS_OWN:
            data.pop(field, None)
        # Which of the two is sent depends on the route.
        data["headers"], data["extra_headers"] = {HEADER: team}, {HEADER: team}
        return data


hook = TeamHeader()
