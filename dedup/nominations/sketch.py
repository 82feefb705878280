"""A sketch: the keyed digests of a system prompt's lines and of its tools, which is all that is kept of a request."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b, sha256

import numpy as np

_DIGEST = np.dtype("<u8")


class Digester:
    """Makes 64-bit digests that nobody without the secret can test a guess against, or make collide."""

    def __init__(self, secret: str) -> None:
        self._keyed = blake2b(key=sha256(secret.encode()).digest(), digest_size=_DIGEST.itemsize)

    def __call__(self, kind: str, text: str) -> int:
        state = self._keyed.copy()
        state.update(f"{kind}\n{text}".encode(errors="surrogatepass"))
        return int.from_bytes(state.digest(), "little")


@dataclass(frozen=True)
class Sketch:
    """`lines` are in order. `form` covers the rest of what a template renders, and is 0 where any form will do."""

    form: int
    lines: bytes
    tools: bytes

    @classmethod
    def of(cls, form: int, lines: Iterable[int], tools: Iterable[int]) -> "Sketch":
        return cls(form, np.fromiter(lines, _DIGEST).tobytes(), np.fromiter(sorted(set(tools)), _DIGEST).tobytes())

    @classmethod
    def decode(cls, text: str) -> "Sketch":
        """Raises `ValueError` if `encode` did not write it."""
        form, lines, tools = text.split(":")
        sketch = cls(int(form, 16), bytes.fromhex(lines), bytes.fromhex(tools))
        if len(sketch.lines) % _DIGEST.itemsize or len(sketch.tools) % _DIGEST.itemsize:
            raise ValueError("a digest is cut short")
        return sketch

    def encode(self) -> str:
        return f"{self.form:x}:{self.lines.hex()}:{self.tools.hex()}"

    @property
    def id(self) -> str:
        return sha256(self.encode().encode()).hexdigest()[:32]

    @property
    def size(self) -> int:
        return len(self.lines) + len(self.tools)

    @property
    def line_digests(self) -> np.ndarray:
        return np.frombuffer(self.lines, _DIGEST)

    @property
    def tool_digests(self) -> np.ndarray:
        return np.frombuffer(self.tools, _DIGEST)

    @cached_property
    def distinct(self) -> np.ndarray:
        return np.unique(np.frombuffer(self.lines + self.tools, _DIGEST))

    def holds(self, part: "Sketch") -> bool:
        """Whether it has all of another sketch's tools, and all of its lines in their order."""
        if part.form not in (0, self.form) or not set(part.tool_digests.tolist()).issubset(self.tool_digests.tolist()):
            return False
        remaining = iter(self.line_digests.tolist())
        return all(line in remaining for line in part.line_digests.tolist())
