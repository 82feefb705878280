"""Passes of a few sizes, recorded once as CUDA graphs. Launched from Python, a short pass would be mostly waiting."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from gpu.model.batch import Batch

_SMALLEST, _PRODUCT_ROWS = 16, 64

Replay = Callable[[], object]


def graph_sizes(most: int) -> list[int]:
    """Padding adds less than one of a product's tiles, or than an eighth of a long pass."""
    sizes = [min(_SMALLEST, most)]
    while (last := sizes[-1]) < most:
        sizes.append(min(last + max(min(last, _PRODUCT_ROWS), 1 << last.bit_length() >> 4), most))
    return sizes


class CudaRecorder:
    """Its graphs share their scratch memory, so they must never run at once."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Callable[[], object]) -> Replay:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # Compiling and tuning can't be recorded.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Graphs:
    """All are recorded at the start: a size that was slow once would tell a tenant that nobody had used it yet."""

    def __init__(self, batch: Batch, forward: Callable[[], torch.Tensor], logits: torch.Tensor) -> None:
        """`logits` has a row for each sequence that a pass can hold."""
        self._batch, self._logits = batch, logits
        self._sizes = graph_sizes(batch.max_tokens)
        self._replays: dict[int, Replay] = {}
        record = CudaRecorder()

        def work() -> None:
            logits[: batch.logit_rows.length] = forward()

        for size in reversed(self._sizes):  # The smaller then fit in the memory of the largest.
            batch.clear()
            self._load(size)
            self._replays[size] = record(work)
        batch.clear()

    def run(self) -> torch.Tensor:
        wanted, size = self._batch.logit_rows.length, self._sizes[bisect_left(self._sizes, self._batch.tokens.length)]
        self._load(size)
        self._replays[size]()
        return self._logits[:wanted].clone()

    def _load(self, size: int) -> None:
        self._batch.pad(size, min(size, len(self._logits)))
        self._batch.upload()
