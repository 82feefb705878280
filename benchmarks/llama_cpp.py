"""llama.cpp's server on loopback, with the same weights in 16 bits, as the engine reads them."""

import json
import shutil
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch

from benchmarks.loopback import free_port

_START_SECONDS = 120
_TYPES = {torch.float16: gguf.GGMLQuantizationType.F16, torch.bfloat16: gguf.GGMLQuantizationType.BF16}


def _write_gguf(model: Any, dtype: torch.dtype, path: Path) -> None:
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
        title = names.get_name(name, try_suffixes=[".weight"])
        if rows.ndim == 1:
            writer.add_tensor(title, rows.numpy())
        else:
            writer.add_tensor(title, rows.to(dtype).view(torch.uint8).numpy(), raw_dtype=_TYPES[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Client:
    def __init__(self, port: int) -> None:
        self._address = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready(self) -> bool:
        try:
            self._opener.open(f"{self._address}/health", timeout=5).close()
        except urllib.error.URLError:
            return False
        return True

    def complete(self, prompt: Sequence[int], slot: int, tokens: int) -> dict[str, Any]:
        """Greedily. The reply has `tokens`, and `timings` by the server's own clock, so without HTTP."""
        body = {"prompt": prompt, "id_slot": slot, "cache_prompt": True, "n_predict": tokens, "return_tokens": True}
        body |= {"samplers": ["top_k"], "top_k": 1}
        with self._opener.open(f"{self._address}/completion", json.dumps(body).encode(), timeout=600) as response:
            return json.load(response)


@contextmanager
def serving(model: Any, dtype: torch.dtype, slots: int, context: int) -> Iterator[Client | None]:
    """None if `llama-server` is not on the PATH."""
    if not (program := shutil.which("llama-server")):
        print("llama.cpp: not measured, since llama-server is not on the PATH")
        yield None
        return
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --offline --no-ui --threads {torch.get_num_threads()} --cache-ram 0"
    flags += f" --parallel {slots} --ctx-size {(context // 256 + 1) * 256 * slots}"
    with tempfile.TemporaryDirectory() as folder:
        weights, log, client = Path(folder, "model.gguf"), Path(folder, "log"), Client(port)
        _write_gguf(model, dtype, weights)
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
