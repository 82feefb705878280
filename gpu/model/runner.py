"""Calls the model on a batch, with its keys and values in the pool."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, DynamicCache

from dedup import DedupError
from gpu.model.attention import CordAttention, Layer, choose_attention, default_attention
from gpu.model.batch import Batch
from gpu.model.reproducible import make_reproducible
from gpu.model.rotary import layer_rotaries, turn
from gpu.store.pool import Cells, Positions

ATTENTION_NAME = "token_dedup_cord"


class ModelRunner:
    """Owns `model`, whose attention and arithmetic it replaces, and the pool's tensors."""

    def __init__(self, model: Any, cells: int, context_limit: int, attention: str | None, reproducible: bool) -> None:
        config = model.config
        self.device: torch.device = model.device
        self.group = config.num_attention_heads // config.num_key_value_heads
        self._model = model
        attention = default_attention(self.device) if attention is None else attention
        self._attention = choose_attention(attention, self.device)
        if reproducible:
            make_reproducible(model, with_kernels=attention == "triton")
        self.rotaries = layer_rotaries(model, context_limit)
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, cells + 1, config.num_key_value_heads, dim)
        self.bytes_per_token: int = 2 * shape[0] * shape[2] * shape[3] * model.dtype.itemsize
        try:
            self.keys, self.values = (torch.empty(shape, dtype=model.dtype, device=self.device) for _ in range(2))
        except RuntimeError as error:
            size = cells * self.bytes_per_token / 2**30
            raise DedupError(f"kv_tokens={cells:,} needs {size:,.1f} GiB, which {self.device} can't give") from error
        self.keys[:, -1] = self.values[:, -1] = 0
        AttentionInterface.register(ATTENTION_NAME, _cord_attention)
        config._attn_implementation = ATTENTION_NAME

    def run(self, batch: Batch) -> torch.Tensor:
        """Write the batch's KV, and return the logits of its `logit_rows`."""
        batch.upload()
        # Triton launches on the current device, whichever holds the tensors.
        with torch.inference_mode(), torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            logits: torch.Tensor = self._model(
                input_ids=batch.tokens.filled[None],
                position_ids=batch.positions.filled[None],
                use_cache=False,
                logits_to_keep=batch.logit_rows.filled,
                return_dict=True,
                cord_pass=_Pass(self, batch, self._attention(batch)),
            ).logits[0]
        batch.mark_written()
        return logits

    def same_bytes(self, one: Cells, other: Cells) -> bool:
        """Bytes, since as numbers 0 equals -0."""
        left, right = (torch.from_numpy(cells).to(self.device) for cells in (one, other))
        pools = self.keys, self.values
        return all(torch.equal(pool[:, left].view(torch.uint8), pool[:, right].view(torch.uint8)) for pool in pools)

    def copy_out(self, table: Cells, frames: Positions) -> DynamicCache:
        """A table's KV as a stock cache, each key turned from its frame to its position."""
        cache = DynamicCache(config=self._model.config)
        cells = torch.from_numpy(table).to(self.device)
        shifts = torch.from_numpy(np.arange(len(table), dtype=np.int32) - frames).to(self.device)
        for index, rotary in enumerate(self.rotaries if len(table) else ()):
            keys = turn(self.keys[index][cells], rotary.angles(shifts)).to(self.keys.dtype)
            cache.update(keys.transpose(0, 1)[None], self.values[index][cells].transpose(0, 1)[None], index)
        return cache


@dataclass(frozen=True)
class _Pass:
    """Reaches each layer as a keyword argument of the model, so no state is global."""

    runner: ModelRunner
    batch: Batch
    attention: CordAttention


def _cord_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    cord_pass: _Pass,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function of `transformers`: from [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    runner, batch, index = cord_pass.runner, cord_pass.batch, module.layer_idx
    layer = Layer(runner.keys[index], runner.values[index], runner.rotaries[index], scaling, sliding_window, softcap)
    keys = key[0].transpose(0, 1)
    if batch.writes_shifted:  # A repaired key is stored in its span's frame, so that the span stays whole.
        keys = turn(keys, layer.rotary.angles(-batch.write_shifts.filled))
    layer.keys.index_copy_(0, batch.write_cells.filled, keys.to(layer.keys.dtype))
    layer.values.index_copy_(0, batch.write_cells.filled, value[0].transpose(0, 1))
    return cord_pass.attention(query[0].transpose(0, 1), layer)[None], None
