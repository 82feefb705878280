"""The alerts, under `promtool`. test_dashboard.py checks that real servers have the series that they read."""

import re
import shutil
from typing import NamedTuple

import pytest
import yaml

from service.http.problems import REMEDIES
from tests.deploy.support import MONITORING, ROOT, RULES, program, run

TARGET = 'job="token-dedup/llm/dedup", instance="one"'
MINUTES = 40
# One sample a minute: a value and its step.
HEALTHY = {
    "up": "1+0",
    "dedup_up": "1+0",
    "dedup_queued": "0+0",
    'dedup_backend_up backend="a"': "1+0",
    'dedup_backend_up backend="b"': "1+0",
    'dedup_responses_total route="/v1/messages", status="200"': "0+92",
    'dedup_responses_total route="/v1/messages", status="429"': "0+4",
    'dedup_responses_total route="/v1/messages", status="503"': "0+4",
    'dedup_responses_total route="/ready", status="503"': "0+100",
    'dedup_failures_total kind="error"': "0+4",
    'dedup_failures_total kind="disconnect"': "0+50",
    'dedup_routed_total reason="opening"': "0+100",
    'dedup_unplanned_total cause="slow"': "0+9",
    'dedup_unplanned_total cause="prompt"': "0+50",
    "dedup_shared_state_in_step_timestamp_seconds": "0+60",
    "dedup_worker_restarts_total": "7+0",
    'dedup_worker_cpu_seconds_total worker="0"': "0+57",
    'dedup_worker_cpu_seconds_total worker="1"': "0+30",
    "dedup_nominees": "0+0",
} | {f'dedup_problems kind="{kind}"': "0+0" for kind in REMEDIES}


class Case(NamedTuple):
    changes: dict  # To the healthy series. None removes one.
    fires: dict  # The minute from which each alert fires. No other may.


def problem(kind, **fires):
    return Case({f'dedup_problems kind="{kind}"': "1+0"}, fires)


CASES = {
    "healthy": Case({}, {}),
    "no target": Case(dict.fromkeys(HEALTHY), {"DedupNotScraped": 10}),
    "down": Case(dict.fromkeys(HEALTHY) | {"up": "0+0"}, {"DedupServerDown": 5}),
    "no key": Case(dict.fromkeys(HEALTHY) | {"up": "1+0", "dedup_up": "1+0"}, {"DedupScrapedWithoutAdminKey": 5}),
    "one backend down": Case({'dedup_backend_up backend="a"': "0+0"}, {"DedupBackendDown": 15}),
    "a backend restarts": Case({'dedup_backend_up backend="a"': "0+0x10 1+0"}, {}),
    "the only backend down": Case(
        {'dedup_backend_up backend="a"': "0+0", 'dedup_backend_up backend="b"': None},
        {"DedupNoBackend": 2, "DedupBackendDown": 15},
    ),
    "overloaded": Case(
        {'dedup_responses_total route="/v1/messages", status="503"': "0+6"}, {"DedupRefusingRequests": 6}
    ),
    "broken streams": Case({'dedup_failures_total kind="error"': "0+6"}, {"DedupRepliesFailing": 6}),
    "idle": Case({name: "5+0" for name in HEALTHY if "_total" in name}, {}),
    "no valkey": Case({"dedup_shared_state_in_step_timestamp_seconds": "0+0"}, {"DedupSharedStateStale": 4}),
    "one worker dies": Case({"dedup_worker_restarts_total": "0+0x10 1+0"}, {}),
    "workers keep dying": Case({"dedup_worker_restarts_total": "0+0x10 1 1 3+0"}, {"DedupWorkersRestarting": 13}),
    "busy": Case({'dedup_worker_cpu_seconds_total worker="1"': "0+57"}, {"DedupWorkersSaturated": 20}),
    "late plans": Case({'dedup_unplanned_total cause="slow"': "0+11"}, {"DedupPlansMissing": 16}),
    "nominees": Case(
        dict.fromkeys(HEALTHY) | {"up": "1+0", "dedup_nominees": "2+0"}, {"DedupNomineesWaiting": 24 * 60}
    ),
    "not_isolated": problem("not_isolated", DedupBackendNotIsolated=5),
    "no_connector": problem("no_connector", DedupWarmUpsFailing=15),
    "warm_up_failed": problem("warm_up_failed", DedupWarmUpsFailing=15),
    "no_tokenizer": problem("no_tokenizer", DedupTokenizerWrong=15),
    "tokenizer_differs": problem("tokenizer_differs", DedupTokenizerWrong=15),
    "template_differs": problem("template_differs", DedupTokenizerWrong=15),
    "chunks_no_room": problem("chunks_no_room", DedupChunksDoNotFit=15),
    "family_stopped_matching": problem("family_stopped_matching", DedupOpeningStoppedMatching=15),
    # The first has an alert that names the backend. The others are not worth waking anyone.
    "backend_down": problem("backend_down"),
    "nothing_published": problem("nothing_published"),
    "chunks_too_short": problem("chunks_too_short"),
}


def as_promtool_test(name, case):
    last = max([MINUTES, *case.fires.values()])
    inputs = []
    for series, values in (HEALTHY | case.changes).items():
        metric, _, labels = series.partition(" ")
        if values:
            inputs.append({"series": f"{metric}{{{TARGET}, {labels}}}", "values": f"{values}x{last}"})

    def firing_at(minute):
        names = [alert for alert, since in case.fires.items() if since <= minute]
        return {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in names],
        }

    minutes = {12, last, *(since + step for since in case.fires.values() for step in (-1, 0))}
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": [*map(firing_at, minutes)]}


def test_the_example_configuration_and_its_rules_are_valid(tmp_path):
    folder = shutil.copytree(MONITORING, tmp_path / "monitoring")
    (folder / "admin.key").write_text("key")
    assert "1 rule files found" in run(program("promtool"), "check", "config", folder / "prometheus.yaml")
    assert f"{len(RULES)} rules found" in run(program("promtool"), "check", "rules", folder / "alerts.yaml")


def test_each_fault_fires_its_own_alerts_on_time_and_no_others(tmp_path):
    tests = [as_promtool_test(name, case) for name, case in CASES.items()]
    document = {"rule_files": [str(MONITORING / "alerts.yaml")], "evaluation_interval": "1m", "tests": tests}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(document))
    assert "SUCCESS" in run(program("promtool"), "test", "rules", tmp_path / "tests.yaml")


def test_every_alert_and_every_kind_of_problem_has_a_case():
    assert {alert for case in CASES.values() for alert in case.fires} == RULES.keys()
    assert REMEDIES.keys() <= CASES.keys()


@pytest.mark.parametrize("name", RULES)
def test_an_alert_has_a_remedy_and_a_row_in_the_manual(name):
    rule = RULES[name]
    assert rule["annotations"].keys() == {"summary", "remedy"}
    assert f"| `{name}` | {rule['labels']['severity']} |" in (ROOT / "docs/monitoring.md").read_text()
    kept = re.findall(r"by \((.*?)\)", rule["expr"])
    for label in re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]):
        assert all(label in labels.split(", ") for labels in kept)
