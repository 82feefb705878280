"""A CUDA graph, as far as a CPU can play one: it repeats the recorded operations on the recorded memory.

None of the recorded Python runs again, so a pass that depends on a value outside the batch's tables goes wrong here
as it would on a GPU. So does one that reads a tensor's value on the host.
"""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

WAITING = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "unique", "lift_fresh")


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.launches = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        name = operator.overloadpacket.__name__
        assert name not in WAITING, f"{name} can't be recorded"

        def again():
            for recorded, new in zip(
                *map(tree_leaves, (result, operator(*arguments, **(keywords or {})))), strict=True
            ):
                if "empty" not in name and recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)

        self.steps.append(again)
        return result

    def replay(self):
        for step in self.steps:
            step()


def recorder(monkeypatch, tapes):
    """Stands in for `CudaRecorder`. Like it, it launches no kernel while it records."""
    launch = GridExecutor.__call__

    def record(work):
        tapes.append(tape := Tape())

        def note(*arguments, **keywords):
            tape.launches += 1
            tape.steps.append(lambda: launch(*arguments, **keywords))

        with monkeypatch.context() as patches, tape:
            patches.setattr(GridExecutor, "__call__", note)
            work()
        return tape.replay

    return lambda: record
