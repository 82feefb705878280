"""What a full prefill predicts for each case. It takes most of a run's time, so it can be kept between runs."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.blend_quality.workloads.case import Case, Workload
from dedup.identity import digest


@dataclass(frozen=True)
class Reference:
    reply: list[int]
    logprobs: torch.Tensor
    text: str


class ReferenceCache:
    """A folder of one model's references, each named after all else that it depends on. None keeps nothing."""

    def __init__(self, folder: Path | None, workload: Workload, reply_tokens: int) -> None:
        self._folder, self._settings = folder, json.dumps([list(workload.stop), reply_tokens])

    def get(self, case: Case) -> Reference | None:
        if self._folder is None or not (path := self._folder / self._name(case)).exists():
            return None
        with safe_open(path, "pt") as file:
            return Reference(file.get_tensor("reply").tolist(), file.get_tensor("logprobs"), file.metadata()["text"])

    def put(self, case: Case, reference: Reference) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            tensors = {"reply": torch.tensor(reference.reply), "logprobs": reference.logprobs}
            save_file(tensors, unfinished := self._folder / "unfinished", {"text": reference.text})
            unfinished.replace(self._folder / self._name(case))

    def _name(self, case: Case) -> str:
        return digest(tokens=json.dumps([case.prompt, list(case.recorded)]), settings=self._settings) + ".safetensors"
