"""llama.cpp's server on loopback, with the same weights in float32 and a slot for each tenant."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch

from benchmarks.traffic.slices import Request

_START_SECONDS = 120


def write_gguf(model: Any, path: Path) -> None:
    """A Llama without a vocabulary, since it is given token IDs."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *map("#{}".format, range(256, config.vocab_size))]
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        rows = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, where we rotate halves.
            rows = rows.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), rows.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Client:
    def __init__(self, port: int, tenants: list[str]) -> None:
        self._address, self._tenants = f"http://127.0.0.1:{port}", tenants
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready(self) -> bool:
        try:
            self._opener.open(f"{self._address}/health", timeout=5).close()
        except urllib.error.URLError:
            return False
        return True

    def prefill(self, request: Request) -> tuple[float, int, int]:
        """Seconds by its own clock, so without HTTP; tokens computed; and the first token."""
        body = {"prompt": request.tokens.tolist(), "id_slot": self._tenants.index(request.tenant), "cache_prompt": True}
        body |= {"n_predict": 1, "temperature": 0, "return_tokens": True}
        with self._opener.open(f"{self._address}/completion", json.dumps(body).encode(), timeout=600) as response:
            reply = json.load(response)
        return reply["timings"]["prompt_ms"] / 1000, reply["timings"]["prompt_n"], reply["tokens"][0]


@contextmanager
def serving(program: str, weights: Path, requests: Sequence[Request]) -> Iterator[Client]:
    tenants = sorted({request.tenant for request in requests})
    context = (max(len(request.tokens) for request in requests) // 256 + 1) * 256 * len(tenants)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline --no-ui --threads {torch.get_num_threads()} --cache-ram 0"
    flags += f" --parallel {len(tenants)} --ctx-size {context}"
    log, client = weights.with_suffix(".log"), Client(port, tenants)
    with (
        log.open("w") as output,
        subprocess.Popen([program, "--model", weights, *flags.split()], stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not client.is_ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{program} did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()
