"""The programs that these tests drive, and what Helm renders."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/token-dedup"
MONITORING = ROOT / "deploy/monitoring"
RELEASE, NAMESPACE = "dedup", "llm"
REQUIRED = {"model": "org/model", "gateway": {"image": "gateway:1"}, "vllm": {"image": "vllm:1"}}
_GROUPS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule for group in _GROUPS for rule in group["rules"]}


def program(*names):
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return next(filter(None, map(shutil.which, names)), None) or give_up(f"needs {names[0]}, which .ci/run installs")


def run(*command, **options):
    """What the command prints. It must succeed."""
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def helm(*arguments, **values):
    """Run Helm on the chart, with the required values and these."""
    for name, given in REQUIRED.items():
        values[name] = given | values.get(name, {}) if isinstance(given, dict) else values.get(name, given)
    command = [program("helm"), *arguments, CHART, "--namespace", NAMESPACE, "--kube-version", "1.30.0", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(**values):
    """The release's objects, by their kind and their name without the release's."""
    done = helm("template", RELEASE, **values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(one["kind"], one["metadata"]["name"].removeprefix(f"{RELEASE}-")): one for one in objects}


def pod_of(objects, component):
    """The template of a component's pods."""
    return (objects.get(("StatefulSet", component)) or objects["Deployment", component])["spec"]["template"]


def container_of(objects, component):
    [container] = pod_of(objects, component)["spec"]["containers"]
    return container
