"""The JUnit, Markdown and HTML reports."""

import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from support import graphs
from trtbuild.records.latency import LayerTime, Timing
from trtbuild.report import html, junit, markdown
from trtbuild.report.outcome import Outcome, ReportedError

HOSTILE = '"><script>alert(1)</script> | `a` ``` [x](y) ]]> {{ 7*7 }} &amp;'
REPORTS = "--junit", "out/junit.xml", "--markdown", "summary", "--report", "page.html"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, value in attributes if not (value or "").startswith("#")}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def outcomes(project):
    model = graphs.dense()
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = HOSTILE
    project.onnx_recipe(model, profiles=[{"batch": [1, 4, 8]}], precision="fp16")
    project.recipe("strict", extends="net.yaml", verify={"tolerance": 0, "max_trials": 0})
    project.recipe("typo", **{f"{HOSTILE}\x1b[2J": 1})
    recipes = "net.yaml", "strict.yaml", "typo.yaml"
    result = project.run("export", *recipes, *REPORTS, "--json", exits=2)
    assert "\x1b" not in result.stderr
    return [Outcome.model_validate(each) for each in json.loads(result.stdout)]


def test_junit_never_passes_what_was_not_run(outcomes):
    root = ElementTree.parse("out/junit.xml").getroot()
    counts = [root.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["8", "1", "1", "2"]
    skipped = [
        case.get("name") for case in root.iter("testcase") if case.find("skipped") is not None
    ]
    assert skipped == ["export", "engine"]
    assert HOSTILE in root.find("testsuite[@name='typo']//error").text


def test_markdown_has_a_row_for_each_recipe_and_keeps_names_as_text(outcomes):
    summary = Path("summary").read_text(encoding="utf-8")
    assert "| `net` | exported |" in summary and "| `strict` | **failed** (exit 1) |" in summary
    named = Outcome(
        recipe="", name=HOSTILE, exit_code=2, error=ReportedError(what=f"```\n{HOSTILE}")
    )
    page = Page(MarkdownIt().enable("table").render(markdown.render([*outcomes, named])))
    assert not {"script", "a"} & set(page.tags)
    assert page.tags.count("td") == 4 * page.tags.count("th")
    assert page.text.count(HOSTILE) >= 4


def test_the_page_is_self_contained_and_keeps_names_as_text(outcomes):
    page = Page(Path("page.html").read_text(encoding="utf-8"))
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert f"{HOSTILE}: float32[batch, 32]" in page.text and "svg" in page.tags
    worst = outcomes[0].result.accuracy[-2].worst_error
    for expected in ("Error by stage and shape", f"{worst:.2g}", "not run", "unknown key"):
        assert expected in page.text
    assert "Latency" not in page.text


def test_what_was_measured_is_shown(outcomes):
    layers = (LayerTime(name="fused", modules=(HOSTILE,), ms=0.5),)
    figures = dict.fromkeys(["runs", "p99_ms", "per_second", "first_run_ms", "device_memory"], 2)
    timing = Timing(sizes={"batch": 4}, plan_profile=0, median_ms=1.25, layers=layers, **figures)
    manifest = outcomes[0].result
    ranked = [each.model_copy(update={"sensitivity": 0.375}) for each in manifest.precision.layers]
    precision = manifest.precision.model_copy(update={"layers": ranked})
    manifest = manifest.model_copy(update={"latency": (timing,), "precision": precision})
    timed = [outcomes[0].model_copy(update={"result": manifest})]
    page = Page(html.render(timed))
    assert all(each in page.text for each in ("1.250 ms", "0.500 ms", "37.5%"))
    assert page.tags.count("svg") == 2 and "script" not in page.tags
    assert "| 1.250 ms |" in markdown.render(timed)
    assert ElementTree.fromstring(junit.render(timed)).get("failures") == "0"
