"""The README and the manual: their links lead somewhere, they name what exists, and their examples run."""

import re
from pathlib import Path

import pytest
import torch

import dedup
import gpu
from service.app import create_app
from service.config.settings import Settings
from tests.released import describe, scenario, servers
from tests.support import SMOL

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SOURCE_FOLDERS = "dedup", "gpu", "service", "corpora", "benchmarks", "deploy", "examples", "tests", "docs", ".ci"
FOREIGN_FLAGS = {
    "--help",
    "--default-chat-template-kwargs",
    "--enable-prompt-tokens-details",
    "--api-key",
    "--disable-radix-cache",
    "--dp-size",
    "--enable-cache-report",
    "--enable-metrics",
    "--enable-response-store",
    "--served-model-name",
    "--kv-transfer-config",
    "--max-loras",
    "--max-model-len",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "--prefix-match-unit",
    "--stream-interval",
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCE.sub("", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def names_in(*pages):
    return {name for page in pages for span in code_spans(page) for name in re.findall(r"\w+", span)}


def links(page):
    """Each link into the repository, as its file and its anchor."""
    targets = (target.partition("#") for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, _, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_resolve(page):
    found = links(page)
    assert [(file, name) for file, name in found if not file.exists() or (name and name not in anchors(file))] == []


def test_the_index_leads_to_every_page():
    listed = {file for file, _ in links(DOCS / "README.md")}
    assert [page for page in PAGES if page.name != "README.md" and page.resolve() not in listed] == []


@each_page
def test_named_paths_exist(page):
    folders = "|".join(map(re.escape, SOURCE_FOLDERS))
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*[\w/]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    files = [
        file for folder in SOURCE_FOLDERS for kind in ("py", "yaml") for file in ROOT.glob(f"{folder}/**/*.{kind}")
    ]
    texts = (file.read_text() for file in [ROOT / "Dockerfile", *files])
    named = {path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_reference_names_every_command_and_flag():
    manual = "\n".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    words = set(FLAG.findall(manual)) | names_in(DOCS / "reference/cli.md")
    entries = [entry for entry in describe.command_line() if not re.search(r" (#\d|-\w)$", entry)]
    assert [entry for entry in entries if entry.split()[-1] not in words] == []


def test_every_flag_in_the_manual_exists():
    real = describe.command_line()
    pages = [page for page in PAGES if page.name != "performance.md"]  # It has the benchmarks' flags.
    spans = [span for page in pages for span in code_spans(page) if span.startswith(("--", "dedup "))]
    named = {flag for span in spans for flag in FLAG.findall(span)}
    assert named - {entry.split()[-1] for entry in real} - FOREIGN_FLAGS == set()

    scripts = "".join(code for page in pages for kind, code in FENCE.findall(page.read_text()) if kind == "sh")
    calls = re.findall(r"\bdedup ((?:vocab |tenant )?[a-z]+)([^\n#&)]*)", scripts)
    used = {f"dedup {command} {flag}".strip() for command, rest in calls for flag in ["", *FLAG.findall(rest)]}
    assert used - real.keys() == set()


def test_the_reference_names_every_setting():
    keys = {path.rpartition(".")[2] for path in describe.settings() if "." in path and path[-1] not in "]*"}
    assert keys - names_in(DOCS / "reference/settings.md") == set()


def test_the_reference_names_every_export():
    assert {*dedup.__all__, *gpu.__all__} - names_in(DOCS / "reference/python.md") == set()


async def test_the_reference_names_every_route_and_exactly_the_metrics_that_are_served(tmp_path, aiohttp_client):
    model, (db, admin_key) = scenario.write_model(tmp_path / "model"), servers.new_file(tmp_path)
    routes, metrics = set(), set()
    with (
        servers.redis_server(tmp_path) as redis_url,
        servers.mock_engine() as backend,
        dedup.Vocabulary(db) as vocabulary,
        scenario.engine_of(model, vocabulary, attention="torch") as engine,
    ):
        gateway = Settings(db=db, backends=[backend.url], shared_state=redis_url)
        for settings, served in ((Settings(db=db), engine), (gateway, None)):
            app = create_app(settings, served, str(model))
            async with await aiohttp_client(app, headers={"Authorization": f"Bearer {admin_key}"}) as client:
                routes.update((await (await client.get("/openapi.json")).json())["paths"])
                exposition = await (await client.get("/metrics")).text()
                metrics.update(re.findall(r"^# TYPE dedup_(\w+)(?<!_created) ", exposition, re.MULTILINE))

    operations, shared_state = DOCS / "reference/operations.md", DOCS / "reference/shared-state.md"
    spans = " ".join(code_spans(DOCS / "reference/http-api.md") + code_spans(operations))
    listed = {re.sub(r"\b[A-Z]+\b", "*", path) for path in re.findall(r"/[\w/]+", spans)}
    assert {re.sub(r"\{\w+\}", "*", route) for route in routes} - listed == set()

    tables = prose(DOCS / "reference/metrics.md") + prose(shared_state).partition("\n## Metrics")[2].split("\n## ")[0]
    tabled = re.findall(r"`(?:dedup_)?(\w+)`", " ".join(re.findall(r"^\| ([^|]+)", tables, re.MULTILINE)))
    mentioned = [name for page in PAGES for name in re.findall(r"\bdedup_(\w+)", page.read_text())]
    assert {*tabled, *mentioned} == metrics


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the page shows the counts of a CPU in float32")
def test_the_library_guide_runs_and_prints_the_counts_that_it_shows(smol, capsys):
    variables, printed, shown = {}, [], []
    for kind, code in FENCE.findall((DOCS / "library.md").read_text().replace(SMOL, smol)):
        if kind == "python":
            exec(code, variables)
            output = capsys.readouterr().out
        else:
            printed += map(int, re.findall(r"\d+", output))
            shown += map(int, re.findall(r"\d+", code))
    assert shown
    assert printed == pytest.approx(shown, abs=2)  # Rounding on another processor can change blend's last repair.
