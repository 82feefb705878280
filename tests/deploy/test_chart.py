"""What the Helm chart renders, and what it refuses."""

import json
import tomllib

import pytest
import yaml

from service.config.settings import Settings
from service.connector.options import ConnectorOptions, read_options
from tests.deploy.pods import replica_addresses
from tests.deploy.support import CHART, MONITORING, RELEASE, container_of, helm, pod_of, render

COMPONENTS = ("gateway", "vllm", "valkey")
MONITORED = {"serviceMonitor": True, "alerts": True, "labels": {"release": "prometheus"}}


@pytest.fixture(scope="module")
def objects():
    return render(monitoring=MONITORED)


def settings_of(objects):
    return Settings.model_validate(tomllib.loads(objects["ConfigMap", "gateway"]["data"]["dedup.toml"]))


def flags_of(objects):
    return dict(flag.partition("=")[::2] for flag in container_of(objects, "vllm")["args"][1:])


def secrets_of(objects, component):
    variables = container_of(objects, component)["env"]
    return {one["name"]: one["valueFrom"]["secretKeyRef"]["key"] for one in variables if "valueFrom" in one}


def selected(objects, selector):
    labels = {component: pod_of(objects, component)["metadata"]["labels"] for component in COMPONENTS}
    return {component for component, own in labels.items() if selector.items() <= own.items()}


def test_it_passes_lint():
    done = helm("lint", "--strict", monitoring=MONITORED)
    assert done.returncode == 0, done.stdout


def test_the_gateways_list_each_replica_and_restart_when_there_are_more(objects):
    larger = render(vllm={"replicas": 11})
    assert [backend.url for backend in settings_of(larger).backends] == [
        f"http://{address}" for address in replica_addresses(larger)
    ]
    assert pod_of(larger, "gateway")["metadata"]["annotations"] != pod_of(objects, "gateway")["metadata"]["annotations"]


def test_each_service_leads_to_the_port_on_which_its_program_listens(objects):
    settings, flags = settings_of(objects), flags_of(objects)
    assert settings.host == flags["--host"] == "0.0.0.0"
    for component, port in {"gateway": settings.port, "vllm": int(flags["--port"]), "valkey": 6379}.items():
        service = objects["Service", component]["spec"]
        assert selected(objects, service["selector"]) == {component}
        [exposed] = service["ports"]
        assert container_of(objects, component)["ports"] == [{"name": exposed["targetPort"], "containerPort": port}]
        assert exposed["port"] == port  # A headless Service maps no ports.


def test_settings_survive_helm_which_reads_every_number_as_a_float():
    given = {
        "workers": 4,
        "tenant_memory_bytes": 8 * 2**30 + 1,
        "model_aliases": ["claude-*=big", "*=small"],
        "defaults": {"requests_per_minute": 600, "retention_seconds": 0, "arrange": True},
        "tenants": {"acme.eu": {"quota_tokens": 2_000_000, "arrange": False}},
    }
    rendered, meant = settings_of(render(gateway={"settings": given})), Settings.model_validate(given)
    assert rendered.model_dump(include=set(given)) == meant.model_dump(include=set(given))
    assert list(rendered.model_aliases) == ["claude-*", "*"]


def test_the_connector_reads_its_options_and_has_the_gateways_tokenizer(monkeypatch):
    monkeypatch.delenv("DEDUP_SHARED_STATE", raising=False)
    given = {"pinned_share": 0, "checkpoint_tokens": 512, "memory_bytes": 16 * 2**30}
    objects = render(vllm={"connector": given}, gateway={"settings": {"tokenizer": "org/other"}})
    options = read_options(json.loads(flags_of(objects)["--kv-transfer-config"])["kv_connector_extra_config"])
    assert options == ConnectorOptions(db="/var/lib/dedup/dedup.db", tokenizer="org/other", **given)


def test_the_schema_has_every_option_of_the_connector_that_the_chart_does_not_set():
    schema = json.loads((CHART / "values.schema.json").read_text())
    offered = schema["properties"]["vllm"]["properties"]["connector"]["properties"]
    assert offered.keys() == ConnectorOptions.model_fields.keys() - {"db", "shared_state", "mirror"}


def test_the_grace_periods_outlast_the_drains():
    objects = render(gateway={"settings": {"drain_seconds": 600}}, vllm={"drainSeconds": 900})
    pause = container_of(objects, "gateway")["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod_of(objects, "gateway")["spec"]["terminationGracePeriodSeconds"] > pause + 600
    pause = int(container_of(objects, "vllm")["lifecycle"]["preStop"]["exec"]["command"][-1].split()[-1])
    assert pod_of(objects, "vllm")["spec"]["terminationGracePeriodSeconds"] > pause + 900
    assert (settings_of(objects).drain_seconds, flags_of(objects)["--shutdown-timeout"]) == (600, "900")


@pytest.mark.parametrize(("component", "clients"), [("vllm", {"gateway"}), ("valkey", {"gateway", "vllm"})])
def test_only_its_clients_reach(objects, component, clients):
    policy = objects["NetworkPolicy", component]["spec"]
    assert selected(objects, policy["podSelector"]["matchLabels"]) == {component}
    [rule] = policy["ingress"]
    selectors = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
    assert set().union(*(selected(objects, selector) for selector in selectors)) == clients
    assert {selector["app.kubernetes.io/instance"] for selector in selectors} == {RELEASE}
    assert rule["ports"] == [{"port": container_of(objects, component)["ports"][0]["containerPort"]}]


@pytest.mark.parametrize("component", COMPONENTS)
def test_a_pod_has_no_privileges_and_no_service_links(objects, component):
    pod, container = pod_of(objects, component)["spec"], container_of(objects, component)["securityContext"]
    assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
    assert pod["securityContext"]["runAsUser"] > 0
    assert (container["allowPrivilegeEscalation"], container["capabilities"]) == (False, {"drop": ["ALL"]})


def test_your_own_valkey_and_a_proxy_are_named_in_the_secret():
    objects = render(valkey={"enabled": False}, gateway={"settings": {"tenant_header": "X-Team"}})
    assert {name for _, name in objects} == {"gateway", "vllm"}
    both = {"DEDUP_SHARED_STATE": "shared-state-url", "HF_TOKEN": "hf-token"}
    assert secrets_of(objects, "gateway") == both | {"DEDUP_BACKEND_KEY": "vllm-key", "DEDUP_PROXY_KEY": "proxy-key"}
    assert secrets_of(objects, "vllm") == both | {"VLLM_API_KEY": "vllm-key"}


def test_the_operator_scrapes_the_gateways_as_the_admin_and_gets_the_same_alerts(objects):
    monitor, rules = objects["ServiceMonitor", "gateway"], objects["PrometheusRule", "gateway"]
    assert monitor["spec"]["selector"]["matchLabels"] == objects["Service", "gateway"]["metadata"]["labels"]
    [endpoint] = monitor["spec"]["endpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": f"{RELEASE}-admin", "key": "key"}}
    assert endpoint["relabelings"][0]["replacement"] == "token-dedup/llm/dedup"
    assert rules["spec"] == yaml.safe_load((MONITORING / "alerts.yaml").read_text())
    assert monitor["metadata"]["labels"]["release"] == rules["metadata"]["labels"]["release"] == "prometheus"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "set model"),
        ({"vllm": {"image": ""}}, "set vllm.image"),
        ({"vllm": {"replica": 3}}, "replica"),
        ({"vllm": {"replicas": 0}}, "replicas"),
        ({"vllm": {"connector": {"shared_state": "redis://:hush@valkey"}}}, "shared_state"),
        ({"vllm": {"args": ["--api_key", "hush"]}}, "put it in the Secret dedup-secrets"),
        ({"vllm": {"args": ["--port=8001"]}}, "--port is the chart's to set"),
        ({"gateway": {"settings": {"backend_key": "hush"}}}, "put it in the Secret dedup-secrets, as vllm-key"),
        ({"gateway": {"settings": {"backends": []}}}, "backends is the chart's to set"),
    ],
)
def test_wrong_values_name_their_cause(values, cause):
    done = helm("template", RELEASE, **values)
    assert done.returncode != 0
    assert cause in done.stderr
    assert "hush" not in done.stderr
