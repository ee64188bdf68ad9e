"""A recipe's `passes` section, and the page that documents it."""

import re

import onnx
import pytest

from support.project import REPOSITORY
from trtbuild.passes.registry import PASSES

PAGE = (REPOSITORY / "docs" / "passes.md").read_text(encoding="utf-8")


def with_a_pass(project, code):
    project.write("mine.py", code)
    return project.onnx_recipe(passes={"extra": ["mine.py:edit"]})


def test_the_page_lists_the_registry():
    names = re.findall(r"(?m)^\| `(\w+)` \| .+? \|$", PAGE.partition("\n## ")[0])
    assert names == [each.name for each in PASSES]


def test_the_pages_example_runs(project):
    project.write("my_passes.py", re.search(r"(?s)```python\n(.*?)```", PAGE)[1])
    recipe = project.onnx_recipe(passes={"extra": ["my_passes.py:relu_as_max"]})
    reports = {each["name"]: each for each in project.result("export", recipe)["passes"]}
    assert "replaced 1 Relu" in reports["relu_as_max"]["changes"]
    nodes = onnx.load(project.folder / "build" / "net.onnx").graph.node
    assert [node.op_type for node in nodes] == ["MatMul", "Max", "MatMul"]


def test_a_skipped_pass_is_reported_as_such(project):
    manifest = project.result("export", project.onnx_recipe(passes={"skip": ["simplify"]}))
    assert [each["name"] for each in manifest["passes"] if each.get("skipped")] == ["simplify"]


def test_a_misspelt_pass_is_refused(project):
    recipe = project.onnx_recipe(passes={"skip": ["simplfy"]})
    assert "did you mean `simplify`" in project.error("export", recipe, exits=2)


@pytest.mark.parametrize(
    ("body", "exits", "message"),
    [
        ("graph.nodes[1].op = 'Tanh'", 1, "the passes stage is wrong"),
        ("graph.nodes[1].op = 'Add'", 2, "the pass `edit` left an invalid graph"),
        ("graph.nodes[9]", 2, "IndexError"),
    ],
)
def test_a_faulty_pass_is_caught(project, body, exits, message):
    recipe = with_a_pass(project, f"def edit(graph):\n    {body}\n")
    assert message in project.error("export", recipe, exits=exits)
