import os
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.deploy.support import ROOT, run
from tests.released import scenario


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny model, for which each byte is a token."""
    return scenario.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """The variables under which `python` and `dedup` have only what the Dockerfile's target `gateway` installs.

    It is an empty virtual environment, with links to those of this one's packages.
    """
    folder = tmp_path_factory.mktemp("image")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    wanted = run(sys.executable, ROOT / "deploy/docker/requirements.py", ROOT / "pyproject.toml").splitlines()
    for name in _with_dependencies(wanted):
        package = metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():  # Packages may share a namespace.
                (site / top).symlink_to(package.locate_file(top))
    for top in ("corpora", "dedup", "gpu", "service"):
        (site / top).symlink_to(ROOT / top)
    (site / "token_dedup-0.dist-info").mkdir()
    (site / "token_dedup-0.dist-info/METADATA").write_text("Name: token-dedup\nVersion: 0\n")
    (folder / "bin/dedup").write_text('#!/bin/sh\nexec python -P -m service "$@"\n')
    (folder / "bin/dedup").chmod(0o755)
    return {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}",
        "HOME": str(folder),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }


def _with_dependencies(requirements):
    found, waiting = set(), [(line, "") for line in requirements]
    while waiting:
        line, needed_for = waiting.pop()
        requirement = Requirement(line)
        if requirement.marker is None or requirement.marker.evaluate({"extra": needed_for}):
            for extra in {"", *requirement.extras}:
                if (requirement.name, extra) not in found:
                    found.add((requirement.name, extra))
                    waiting += [(line, extra) for line in metadata.requires(requirement.name) or ()]
    return {name for name, _ in found}
