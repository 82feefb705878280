"""Opt-in: SmolLM2 and tiny random models on a real vLLM, behind a gateway. It takes minutes, and prints figures."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import requests
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.loopback import free_port
from benchmarks.vllm_sharing.model import VLLM_ENVIRONMENT
from dedup import Planner, Vocabulary
from tests.dedup.arranging import support as agent
from tests.service.http.support import running
from tests.service.sharing.support import Server
from tests.support import SMOL

COMMAND = os.environ.get("CONNECTOR_TEST_VLLM", "")
ROOT = Path(__file__).parents[3]
BLOCK = 32
PATIENCE = 900
FLAGS = f"--host 127.0.0.1 --dtype float32 --max-model-len 2048 --block-size {BLOCK} --enable-prompt-tokens-details"
RULES = " ".join(
    f"Rule {n}: tell a traveller who asks about platform {n} to take staircase {n + 20}." for n in range(24)
)
SYSTEM = {"role": "system", "content": f"You are the help desk of a railway station. {RULES}"}
PRIVATE = "I am Ada Quill, and my booking code is 7731. " + "I have a suitcase, a bicycle and a small dog with me. " * 6
QUESTIONS = [f"{PRIVATE}How do I get to platform {n}?" for n in (3, 11, 17, 8, 20)]
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "initializer_range": 0.1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
RANDOM_MODELS = {
    "sliding": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 64,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
    },
    "hybrid": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
        "position_embedding_type": "rope",
        "attention_multiplier": 0.125,
    },
}

pytestmark = [
    pytest.mark.skipif(not COMMAND, reason="needs the command `vllm serve`, and any flags, in CONNECTOR_TEST_VLLM"),
    pytest.mark.timeout(6 * PATIENCE),
]


class Answer(NamedTuple):
    text: str
    logprobs: list[float]
    prompt_tokens: int
    cached: int


def call(method, url, key="none", **body):
    reply = requests.request(
        method, url, headers={"Authorization": f"Bearer {key}"}, json=body or None, timeout=PATIENCE
    )
    assert reply.ok, reply.text
    return reply.json()


def ask(url, question, key="none", **fields):
    return chat(url, [SYSTEM, {"role": "user", "content": question}], key, **fields)


def chat(url, messages, key="none", **fields):
    fields = {"model": SMOL, "max_tokens": 12, "temperature": 0, "logprobs": True} | fields
    reply = call("POST", f"{url}/v1/chat/completions", key, messages=messages, **fields)
    (choice,), usage = reply["choices"], reply["usage"]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Answer(choice["message"]["content"], logprobs, usage["prompt_tokens"], cached)


def ask_after_the_opening(url, question):
    """With the hit that vLLM's own cache gives to a salt that has sent the opening alone."""
    with Vocabulary() as vocabulary:
        opening = vocabulary.get(Planner(vocabulary, SMOL).publish_opening([SYSTEM])).text
    call("POST", f"{url}/v1/completions", model=SMOL, prompt=opening, max_tokens=1, cache_salt="own")
    return ask(url, question, cache_salt="own")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def vllm(tmp_path):
    """Starts a replica, always on one port, and ends it as a crash would. Without options it has no connector."""
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", tmp_path / "vllm.log"
    transfer = {"kv_connector": "DedupConnector", "kv_connector_module_path": "service.connector", "kv_role": "kv_both"}
    environment = {name: VLLM_ENVIRONMENT[name] for name in ("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP")}
    environment |= {**os.environ, "PYTHONPATH": str(ROOT)}

    def is_up(process):
        assert process.poll() is None, log.read_text()[-5000:]
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=PATIENCE).ok

    @contextmanager
    def start(model=SMOL, **options):
        command = [*shlex.split(COMMAND), "--model", model, "--port", str(port), *FLAGS.split()]
        if options:
            configured = transfer | {"kv_connector_extra_config": options}
            command += ["--kv-transfer-config", json.dumps(configured, default=str)]
        with (
            log.open("a") as output,
            subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True) as process,
        ):
            try:
                wait_for(lambda: is_up(process))
                yield url
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With its engine's process.

    start.url = url
    return start


class Admin:
    def __init__(self, url, key):
        self._url, self._key = url, key

    def call(self, method, path, **body):
        return call(method, self._url + path, self._key, **body)

    def warming(self):
        return next(iter(self.call("GET", "/admin/fleet")["warming"]), {})

    def wait_until_warm(self):
        wait_for(lambda: (status := self.warming()) and (status["chunks"] == {"held": 1} or status["fault"]))
        warming = self.warming()
        assert (warming["fault"], warming["same_template"]) == (None, True)
        return warming["built_tokens"]


def audit(url, keys, folder, *flags):
    """Without the check of load, which asks for the same bits in any batch: by default vLLM doesn't promise that."""
    environment = os.environ | dict(zip(("AUDIT_KEY_A", "AUDIT_KEY_B"), keys, strict=True))
    flags = [*flags, "--prompt-tokens", "384", "--skip", "load", "--out", folder]
    subprocess.run([sys.executable, "-m", "service", "audit", url, *flags], env=environment, cwd=ROOT, check=False)
    (report,) = folder.glob("audit-*.json")
    return json.loads(report.read_text())["checks"]


def compare(answers, references):
    """Returns the largest difference in a log-probability."""
    assert [answer.text for answer in answers] == [reference.text for reference in references]
    ours, theirs = ([value for one in group for value in one.logprobs] for group in (answers, references))
    assert ours == pytest.approx(theirs, abs=1e-4)
    return max(abs(one - other) for one, other in zip(ours, theirs, strict=True))


def random_model(folder, settings):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(vocab_size=len(tokenizer), **special, **TINY, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["full", *RANDOM_MODELS])
def test_a_new_tenants_arranged_prompt_hits_and_the_audit_passes(vllm, db, add_tenant, tmp_path, capsys, kind):
    model = SMOL if kind == "full" else random_model(tmp_path / kind, RANDOM_MODELS[kind])
    family = agent.family_of([agent.chat(agent.system(user), []) for user in ("ann", "bob", "cy")])
    sent = {user: agent.chat(agent.system(user))["messages"] for user in ("dee", "eve")}
    sent["of the next version"] = agent.chat(agent.system("fay", version=2))["messages"]
    with Vocabulary(db) as vocabulary:
        planner = Planner(vocabulary, SMOL)
        planner.publish_opening(family.messages)
        arranged = [planner.arrange(messages, tenant=user).body["messages"] for user, messages in sent.items()]
    with vllm(model) as url:
        references = [chat(url, messages, model=model, cache_salt=secrets.token_hex(16)) for messages in arranged]
    assert not any(reference.cached for reference in references)
    admin_key, settings = add_tenant("admin"), tmp_path / "dedup.toml"
    settings.write_text("[defaults]\narrange = true")

    with (
        vllm(model, db=db, checkpoint_tokens=256),
        running("--backend", vllm.url, "--db", db, "--config", settings) as gateway,
        capsys.disabled(),
    ):
        admin = Admin(gateway.url, admin_key)
        admin.wait_until_warm()
        answers = [chat(gateway.url, messages, add_tenant(user), model=model) for user, messages in sent.items()]
        print(f"\n{kind}: {admin.warming()}")
        print("cached, of the prompt's tokens:", [(answer.cached, answer.prompt_tokens) for answer in answers])
        print(f"largest change in a log-probability: {compare(answers, references):.2g}")
        # A random model can't repeat a canary, and a tiny one's prefill is too short to time.
        skipped = [] if kind == "full" else ["timing", "canary"]
        keys, flags = [add_tenant("audit-a"), add_tenant("audit-b")], [f"--skip={name}" for name in skipped]
        checks = audit(gateway.url, keys, tmp_path / "audit", *flags)

    assert answers[0].cached == answers[1].cached > 0.8 * answers[0].prompt_tokens
    assert 512 <= answers[2].cached < answers[0].cached  # It leaves the opening in its last section.
    assert {name for name, check in checks.items() if check["status"] != "pass"} == {"load", *skipped}


def test_an_opening_is_shared_from_its_publication_to_its_removal_and_after_a_restart(vllm, db, add_tenant, capsys):
    def newcomer(question=QUESTIONS[0]):
        return ask(gateway.url, question, add_tenant(f"tenant-{secrets.token_hex(4)}"))

    with vllm() as url:
        references = [ask(url, question, cache_salt=secrets.token_hex(16)) for question in QUESTIONS]
    assert all(reference.text and not reference.cached for reference in references)
    admin_key, acme = add_tenant("admin"), add_tenant("acme")

    with running("--backend", vllm.url, "--db", db) as gateway, capsys.disabled():
        admin = Admin(gateway.url, admin_key)
        with vllm(db=db):
            wait_for(admin.warming)
            assert [newcomer(), newcomer()] == [references[0]] * 2
            chunk = admin.call("POST", "/v1/chunks", messages=[SYSTEM], scope="public")["id"]
            opening, length = admin.wait_until_warm(), references[0].prompt_tokens
            assert 10 * BLOCK < opening < length - 2 * BLOCK

            first, again = ask(gateway.url, QUESTIONS[0], acme), ask(gateway.url, QUESTIONS[0], acme)
            shared = [newcomer(question) for question in QUESTIONS]
            assert (first.cached, again.cached) == (opening, (length - 1) // BLOCK * BLOCK)
            assert [answer.cached for answer in shared] == [opening] * len(QUESTIONS)
            change = compare([first, again, *shared], [references[0], references[0], *references])
            print(f"\n{opening} of {length} tokens cached for a new tenant, and {again.cached} for a repeat")
            print(f"largest change in a log-probability: {change:.2g}")

        wait_for(lambda: not admin.warming())
        with vllm(db=db):
            assert admin.wait_until_warm() == 2 * opening
            restarted = newcomer()
            assert restarted.cached == opening
            compare([restarted], references[:1])

            assert ask(gateway.url, QUESTIONS[0], acme).cached == opening
            admin.call("DELETE", f"/v1/chunks/{chunk}")
            time.sleep(2)  # The time in which a change is promised to be live.
            assert (ask(gateway.url, QUESTIONS[0], acme).cached, newcomer().cached) == (0, 0)


def test_a_second_replica_fetches_the_very_bits_that_the_first_built(vllm, db, add_tenant, tmp_path):
    """Each follows the sidecar through a file of its own, as on another machine."""
    admin_key, settings = add_tenant("admin"), tmp_path / "dedup.toml"
    with Server(tmp_path) as server:
        settings.write_text(f'shared_state = "{server.url}"')
        with running("--backend", vllm.url, "--db", db, "--config", settings) as gateway:
            admin = Admin(gateway.url, admin_key)
            with vllm(db=tmp_path / "first.db", shared_state=server.url):
                wait_for(admin.warming)
                own_hit = ask_after_the_opening(vllm.url, QUESTIONS[0])
                admin.call("POST", "/v1/chunks", messages=[SYSTEM], scope="public")
                opening = admin.wait_until_warm()
                wait_for(lambda: len(server.client.keys("dedup:blocks:*")) == opening // BLOCK)

            wait_for(lambda: not admin.warming())
            with vllm(db=tmp_path / "second.db", shared_state=server.url):
                assert admin.wait_until_warm() == opening
                gateway.kill()  # Its requests of one token could join a batch, and so change the last bits.
                answers = [ask(vllm.url, QUESTIONS[0], cache_salt=salt) for salt in ("one", "another")]

    assert [answer.cached for answer in answers] == [opening] * 2
    assert answers[-1] == own_hit
