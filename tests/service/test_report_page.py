"""The report in a real browser."""

import json
import os
import shutil
from pathlib import Path

import pytest

import corpora
from dedup import Vocabulary
from tests.dedup.prediction.support import TOKENS, traffic
from tests.support import text

pytestmark = pytest.mark.slow
HOSTILE = "</pre><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">"


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def show(browser, dedup, smol):
    def open_report(*options, tokenizer=smol):
        dedup("analyze", *options, "--tokenizer", tokenizer, "--out", "out")
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("out/report.html").resolve().as_uri())
        assert requests == [page.url]
        return page, json.loads(Path("out/report.json").read_text())

    return open_report


def test_the_page_shows_the_figures_charts_chunks_and_a_coloured_prompt(show):
    page, report = show("--sample")
    assert page.inner_text("#verdict") == report["verdict"]["text"]
    computed = [line["computed_tokens"] for line in report["headline"]["by_deployment"]]
    assert page.locator("#headline td").first.inner_text().startswith("vLLM")
    assert page.locator("#families td.name").all_inner_texts() == [row["family"] for row in report["by_family"]]
    assert page.locator(".advice mark").first.inner_text() == "/home/ada/billing"
    assert page.locator("#headline td:nth-child(4)").all_inner_texts() == [f"{count:,}" for count in computed]
    widths = [bar.bounding_box()["width"] for bar in page.locator("#headline .bar i").all()]
    assert [width / max(widths) for width in widths] == pytest.approx([c / max(computed) for c in computed], abs=0.01)
    isolated, blend = (
        page.locator(f"g.{policy} circle").last.bounding_box() for policy in ("isolated_prefix", "blend")
    )
    assert blend["y"] > isolated["y"] + 50

    chunk = page.locator("details").first
    assert not chunk.locator("pre").is_visible()
    chunk.locator("summary").click()
    assert "You are Tern" in chunk.locator("pre").inner_text()
    colour = "span => getComputedStyle(span).backgroundColor"
    assert len({page.locator(f"#sample .{kind}").first.evaluate(colour) for kind in ("published", "literal")}) == 2
    assert page.locator("#tenants tr").count() == report["tenants"] + 1
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_page_explains_its_costs_its_engines_and_a_factor_that_approval_lowers(show):
    page, report = show("--sample", "--price", "2")
    assert report["headline"]["with_withheld"]["factor"]["blend"] < report["headline"]["factor"]["blend"]
    assert "each chunk is built once" in page.inner_text("#approval-costs")
    assert "cost a month" in page.inner_text("#headline")
    assert "keeps one copy of each for all tenants" in page.inner_text("#engines")
    for part in ("A month is 30 days", "Cost is for 84 requests", "withholds 1 of them until approved"):
        assert part in page.inner_text("body")


def test_logged_text_stays_text(show):
    prompt = f"{HOSTILE}\n{corpora.system_prompt('code-review')}"
    rows = [{"tenant": f"{HOSTILE}{n}", "model": HOSTILE, "prompt": f"{n}{HOSTILE}{n} {prompt}"} for n in range(4)]
    Path("<b>log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + HOSTILE)
    page, _ = show("<b>log.jsonl")
    assert page.locator("script, img").count() == 0
    assert page.title().startswith("token-dedup")
    assert HOSTILE in page.inner_text("#sample")
    assert HOSTILE in page.inner_text("#tenants")
    assert "<b>log.jsonl, line 5" in page.inner_text("body")


def test_the_drawing_joins_the_chunks_that_go_together_and_their_names_stay_text(show, tiny_folder, monkeypatch):
    monkeypatch.setattr("dedup.corpus.analysis.find_licences", dict)
    names = {key: f'{key}"></title></svg><img src=x onerror=document.title=1>{{{{7*7}}}}&lt;' for key in TOKENS}
    Vocabulary("dedup.db").publish_many({names[key]: text(tokens) for key, tokens in TOKENS.items()})
    Path("log.jsonl").write_text("\n".join(json.dumps({"tenant": t, "prompt": text(p)}) for t, p in traffic()))
    page, _ = show("log.jsonl", "--db", "dedup.db", tokenizer=tiny_folder)
    assert page.locator("script, img").count() == 0
    assert page.title().startswith("token-dedup")
    assert set(page.locator("#links td.name").all_text_contents()) == set(names.values())

    boxes = {}
    for row in page.locator("#cooccurrence g").all():
        label, share = (part.bounding_box() for part in row.locator("text").all())
        assert label["x"] + label["width"] < share["x"]
        name = row.locator("title").text_content().rpartition(", ID")[0]
        assert name == names[name[0]]
        boxes[name[0]] = row.locator("rect").bounding_box()
    ends = "a => [0, a.getTotalLength()].map(at => a.getPointAtLength(at).matrixTransform(a.getScreenCTM()).y)"

    def joined(arc):
        return "".join(k for y in arc.evaluate(ends) for k, box in boxes.items() if 0 < y - box["y"] < box["height"])

    assert sorted(map(joined, page.locator("#cooccurrence > .next").all())) == ["AE", "BE", "CF", "DF"]
    assert sorted(sorted(joined(arc)) for arc in page.locator("#cooccurrence > .together").all()) == [
        ["A", "B"],
        ["C", "D"],
    ]
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
