"""What the Dockerfile installs. No image is built here: test_release.py serves from the same packages."""

import re
import runpy
import tomllib

from packaging.requirements import Requirement

from tests.deploy.support import ROOT, container_of, pod_of, render, run

DOCKERFILE = (ROOT / "Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)$(.*?)(?=^FROM|\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))


def test_the_gateways_image_has_its_extras_and_nothing_that_brings_torch(image):
    names = ["torch", "triton", "numba", "llvmlite", "redis", "opentelemetry.sdk", "transformers"]
    script = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert run("python", "-P", "-c", script, env=image).split() == names[4:]


def test_whatever_is_left_out_is_a_dependency():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    left_out = runpy.run_path(str(ROOT / "deploy/docker/requirements.py"))["ONLY_FOR_A_MODEL"]
    assert left_out < {Requirement(line).name for line in dependencies}


def test_the_build_context_has_every_file_that_is_named():
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    named = re.findall(r"(?:/source/|^COPY (?=\w))(\S+)", DOCKERFILE, re.MULTILINE)
    assert len(named) >= 4
    for path in map(ROOT.joinpath, named):
        assert path.is_file()
        assert any(path.is_relative_to(ROOT / one) for one in allowed)


def test_the_chart_runs_each_image_as_its_own_user():
    objects = render()
    for target in ("gateway", "vllm"):
        user = re.search(r"^USER (\d+)", STAGES[target], re.MULTILINE)[1]
        assert pod_of(objects, target)["spec"]["securityContext"]["runAsUser"] == int(user)
    home = re.search(r"^WORKDIR (\S+)", STAGES["base"], re.MULTILINE)[1]
    assert home in {mount["mountPath"] for mount in container_of(objects, "gateway")["volumeMounts"]}
