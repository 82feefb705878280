"""Counts the tokens of new users' first requests that lie in a published opening, as vLLM renders them."""

import json
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import MODEL
from benchmarks.nominations.traffic import Row
from dedup import Planner, Vocabulary
from dedup.corpus.tokenising import encode_chat
from dedup.hashing import BLOCK
from dedup.per_tenant import TenantRegistry
from dedup.requests.reader import Api, read_chat
from service.config.settings import Settings
from service.gateway.endpoints import ENDPOINTS
from service.nominations.decisions import Decisions
from service.nominations.intake import Intake, Preamble
from service.nominations.nominator import Nominator
from service.nominations.review import Review

REFERENCE = "reference"


class Deployment:
    """A vocabulary, with a server's own parts for nominating if it `nominates`. Nothing is sent over HTTP."""

    def __init__(self, db: Path, tokenizer: Any, nominates: bool = False) -> None:
        self.vocabulary, self.counts = Vocabulary(db), Counter[str]()
        self._planner = Planner(self.vocabulary, tokenizer)
        self._settings = Settings(db=db, defaults={"nominate": nominates}, reference_tenants=[REFERENCE] * nominates)
        self._intake = Intake(self._settings, TenantRegistry())
        self._nominator = Nominator(self._settings, self.vocabulary, self._change)

    def serve(self, row: Row) -> None:
        tenant, api = row["tenant"], ENDPOINTS[row["path"]].api
        read = partial(read_chat, api=api, engine="vllm")
        if tenant != REFERENCE:
            tokens = encode_chat(self._planner.encoder, read(self._planner.arrange(row["body"], tenant=tenant).body))
            cached = self._planner.catalog.for_tenant(tenant).longest_prefix(tokens[:-1])[1] // BLOCK * BLOCK
            self.counts.update({"tokens": len(tokens), "cached": cached, row["agent"]: cached})
        if self._settings.nominates and (preamble := admitted(self._intake, row["body"], tenant, api)):
            self._nominator.observe(preamble, self._planner, read)

    def waiting(self) -> list[Any]:
        return Review(self.vocabulary).listed("pending")

    def approve_all(self) -> None:
        for nominee in self.waiting():
            Decisions(self.vocabulary, "operator").approve(nominee.id)

    def _change(self, work: Any) -> None:
        with self.vocabulary.transaction():
            work()


def admitted(intake: Intake, body: Row, tenant: str, api: Api) -> Preamble | None:
    preamble = Preamble.of(tenant, body, api)
    return preamble if preamble and intake.admits(preamble) else None


def analyse(rows: list[Row], template: Path, folder: Path, *vocabularies: Path) -> None:
    """Publish all that `dedup analyze` proposes for these requests."""
    folder.mkdir()
    (log := folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    analyze = ["analyze", log, "--tokenizer", MODEL, "--chat-template", template, "--out", folder]
    imports = (["vocab", "import", folder / "candidates.jsonl", "--all", "--db", db] for db in vocabularies)
    for arguments in (analyze, *imports):
        subprocess.run([sys.executable, "-m", "service", *map(str, arguments)], check=True, capture_output=True)
