"""Runs the chart's containers as processes on loopback, with what a kubelet and the cluster's DNS would give them."""

import re
import subprocess
from contextlib import contextmanager

from tests.deploy.support import RELEASE, container_of, pod_of, run
from tests.released.servers import running

SECRETS = {f"{RELEASE}-secrets": {"vllm-key": "key-of-vllm", "valkey-password": "password-of-valkey"}}


def service_address(objects, component):
    service = objects["Service", component]
    [port] = service["spec"]["ports"]
    return f"{service['metadata']['name']}.{service['metadata']['namespace']}.svc:{port['port']}"


def replica_addresses(objects):
    """A StatefulSet's pods have names only under the headless Service that it names."""
    replicas, service = objects["StatefulSet", "vllm"], objects["Service", "vllm"]
    assert (replicas["spec"]["serviceName"], service["spec"]["clusterIP"]) == (service["metadata"]["name"], "None")
    domain = service_address(objects, "vllm")
    return [f"{replicas['metadata']['name']}-{number}.{domain}" for number in range(replicas["spec"]["replicas"])]


class Pod:
    """Its volumes are folders under `folder`, and `addresses` maps those of the cluster to those on loopback."""

    def __init__(self, objects, component, folder, addresses):
        self.container, self._folder, self._addresses = container_of(objects, component), folder, addresses
        self._mounts = {mount["name"]: mount["mountPath"] for mount in self.container.get("volumeMounts", ())}
        folder.mkdir()
        for name in self._mounts:
            (folder / name).mkdir()
        for volume in pod_of(objects, component)["spec"].get("volumes", ()):
            if "configMap" in volume:
                files = objects["ConfigMap", volume["configMap"]["name"].removeprefix(f"{RELEASE}-")]["data"]
                for name, text in files.items():
                    (folder / volume["name"] / name).write_text(self._localise(text))
        self.variables = {}
        for variable in self.container["env"]:
            if (value := self._value_of(variable)) is not None:
                self.variables[variable["name"]] = value
        self.command = [self._localise(part) for part in self.container["command"] + self.container.get("args", [])]

    @contextmanager
    def start(self, image):
        with running(*self.command, env=image | self.variables, cwd=self._folder, stdout=subprocess.PIPE) as process:
            yield process

    def exec(self, image, *command, **options):
        return run(*command, env=image | self.variables, cwd=self._folder, **options).strip()

    def _value_of(self, variable):
        if "value" in variable:  # Only earlier variables are expanded.
            return self._localise(re.sub(r"\$\((\w+)\)", lambda name: self.variables[name[1]], variable["value"]))
        source = variable["valueFrom"]["secretKeyRef"]
        secret = SECRETS[source["name"]]
        return secret.get(source["key"]) if source["optional"] else secret[source["key"]]

    def _localise(self, text):
        for name, path in self._mounts.items():
            if path != "/tmp":  # Nothing names it, and the tests' own files are there.
                text = re.sub(rf'(?<![^"]){path}/', f"{self._folder / name}/", text)
        return re.sub(r"[\w.-]+\.svc:\d+", lambda address: self._addresses[address[0]], text)
