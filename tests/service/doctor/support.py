"""A mock vLLM that can run a connector, and the doctor's output as a test reads it."""

import json
from dataclasses import dataclass

from aiohttp import web

from dedup import Vocabulary
from dedup.tokens import MIN_RUN
from service.protocol.warmup import WarmupReceipt
from service.tenancy.modes import Modes
from service.tenancy.salts import Salts
from tests.service.gateway.mock import Mock
from tests.support import ids, text

OPENING = ids(1, 150)
WHOLE = 144  # Its tokens in whole blocks.


def publish(db, tokens=OPENING, **details):
    with Vocabulary(db) as vocabulary:
        return vocabulary.publish(text(tokens), **{"opening": True} | details)


class MockConnector(Mock):
    """Lends the blocks of warm-ups to every salt in the mode `on`, unless it is told not to: `lends`."""

    def __init__(self, db, *, lends=True, outcome="held", system_marker=2, **options):
        super().__init__(**options)
        self.db, self.lends, self.outcome, self.system_marker = db, lends, outcome, system_marker
        self.pinned = []

    def app(self):
        app = super().app()
        app.router.add_post("/tokenize", self._tokenize)
        return app

    def reply(self, path, body):
        with Vocabulary(self.db) as vocabulary:
            salts, salt = Salts(vocabulary), body.get("cache_salt")
            is_warm_up, mode = salts.is_warm_up(salt), Modes(vocabulary).of(salts.tenant_of(salt))
        if self.lends and mode == "on" and salt:
            self.cache += [(salt, words) for words in self.pinned]
        if "messages" in body:  # The base class writes a role's name where the template has its token.
            roles = {"system": self.system_marker, "user": 3}
            body = body | {"messages": [one | {"role": roles.get(one["role"])} for one in body["messages"]]}
        whole, events = super().reply(path, body)
        if is_warm_up and isinstance(body.get("prompt"), list):
            is_chunk = len(body["prompt"]) >= MIN_RUN
            outcome = self.outcome if is_chunk else "held"
            if is_chunk and outcome == "held":
                self.pinned.append(list(map(str, body["prompt"])))
            receipt = WarmupReceipt("epoch", outcome, len(body["prompt"]) // 16 * 16, budget_blocks=100)
            whole["kv_transfer_params"] = receipt.to_params()
        return whole, events

    async def _tokenize(self, request):
        body, roles = await request.json(), {"system": self.system_marker, "user": 3}
        turns = (f"1 {roles[message['role']]} {message['content']} 4 " for message in body.get("messages", ()))
        return web.json_response({"tokens": list(map(int, (body.get("prompt") or "".join(turns) + "1 5").split()))})


@dataclass
class Visit:
    code: int
    out: str
    errors: str

    @property
    def steps(self):
        return {step["step"]: step for step in json.loads(self.out)["steps"]}

    @property
    def statuses(self):
        """From `server` to `trial`."""
        return " ".join(step["status"] for step in self.steps.values())

    def remedies(self, step):
        return [problem["remedy"] for problem in self.steps[step]["problems"]]
