"""Middleware for vLLM's `--middleware`, with which a replica that is about to stop sends its traffic elsewhere.

After SIGTERM, `--shutdown-timeout` lets vLLM finish its running requests. But meanwhile /health still answers 200, so a
gateway keeps choosing the replica. A new request then gets a 500, or is aborted under status 200, which is not retried.
"""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_REFUSAL = b'{"error": {"message": "the replica is shutting down", "type": "server_error", "code": 503}}'


class RefuseWhileDraining:
    """Answers every new request with 503 once the file that `DRAIN_FILE` names exists. Running ones go on."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._file = Path(os.environ["DRAIN_FILE"])

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._file.exists():
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 503, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})
        else:
            await self._app(scope, receive, send)
