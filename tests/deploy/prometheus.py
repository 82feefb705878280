"""A real Prometheus on loopback, with the example configuration, and the dashboard's queries as Grafana sends them."""

import json
import re
import shutil
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

import yaml

from benchmarks.loopback import free_port
from tests.deploy.support import MONITORING, program
from tests.released.servers import PATIENCE, running, wait_until

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]


class Prometheus:
    def __init__(self, address):
        self._address = address

    def api(self, route, **parameters):
        with closing(HTTPConnection(self._address, timeout=PATIENCE)) as connection:
            connection.request("GET", f"/api/v1/{route}?{urlencode(parameters)}")
            document = json.load(connection.getresponse())
        assert document["status"] == "success", document
        return document["data"]

    def query(self, expression, **at):
        """Each series' labels and value."""
        return [(one["metric"], float(one["value"][1])) for one in self.api("query", query=expression, **at)["result"]]

    def next_scrape(self, job):
        """Wait for a good scrape that begins after this call, and return its timestamp."""
        expression = f'timestamp(up{{job="{job}"}}) > {time.time()} and up == 1'
        found = []
        wait_until(lambda: found.extend(self.query(expression)) or found)
        return found[0][1]

    def dashboard(self, job, start, end):
        """Each panel's values by their legend. The window runs from scrape to scrape, so nothing is extrapolated."""
        window = f"{round((end - start) * 1000) + 1}ms"
        shown = {panel["title"]: {} for panel in PANELS}
        for panel in PANELS:
            for target in panel["targets"]:
                expression = re.sub(r"\$__(range|rate_interval)", window, target["expr"]).replace("$job", job)
                for labels, value in self.query(expression, time=end):
                    legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format(**labels)
                    assert legend not in shown[panel["title"]]
                    shown[panel["title"]][legend] = value
        return shown


@contextmanager
def prometheus(folder, jobs):
    """`jobs` maps each name to a server's URL and the key to scrape it with, if any."""
    shutil.copytree(MONITORING, folder)
    config = yaml.safe_load((folder / "prometheus.yaml").read_text())
    [example] = config["scrape_configs"]
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"] = []
    for name, (url, key) in jobs.items():
        job = example | {"job_name": name, "static_configs": [{"targets": [url.removeprefix("http://")]}]}
        file = f"{name}-{job.pop('authorization')['credentials_file']}"
        if key:
            (folder / file).write_text(f"{key}\n")
            job["authorization"] = {"credentials_file": file}
        config["scrape_configs"].append(job)
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))

    address, log = f"127.0.0.1:{free_port()}", folder / "log"
    flags = "--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with (
        log.open("w") as output,
        running(program("prometheus"), *flags, cwd=folder, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        wait_until(lambda: "ready to receive web requests" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield Prometheus(address)
