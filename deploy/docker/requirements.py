"""Prints the requirements of the gateway and the connector: those of pyproject.toml, less what runs a model."""

import re
import sys
import tomllib
from pathlib import Path

EXTRAS = ("valkey", "otel")
ONLY_FOR_A_MODEL = {"accelerate", "llguidance", "numba", "safetensors", "torch"}


def without_torch(pyproject: Path) -> list[str]:
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    extras = [requirement for extra in EXTRAS for requirement in project["optional-dependencies"][extra]]
    everything = project["dependencies"] + extras
    return [requirement for requirement in everything if re.split(r"[^\w.-]", requirement)[0] not in ONLY_FOR_A_MODEL]


if __name__ == "__main__":
    print(*without_torch(Path(sys.argv[1])), sep="\n")
