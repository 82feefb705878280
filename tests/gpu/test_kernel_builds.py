"""The interpreter accepts programs that the compiler does not, so they are compiled too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_kernels_compile_for_ampere_and_hopper_and_fit_their_shared_memory():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    output = subprocess.check_output(
        command, env={**os.environ, "TRITON_INTERPRET": "0"}, cwd=Path(__file__).parents[2]
    )
    needed = json.loads(output)
    assert 0 < needed["86"] <= 99 * 1024
    assert 0 < needed["90"] <= 227 * 1024
