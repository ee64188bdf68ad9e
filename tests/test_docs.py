"""The README's commands run, and the docs keep up with the code."""

import json
import re
import shlex
import shutil

import pytest

import trtbuild
from support.project import REPOSITORY
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE
from trtbuild.engine.gpu import find_gpu
from trtbuild.recipe.yaml.json_schema import schema_text

README = REPOSITORY / "README.md"
DOCS = REPOSITORY / "docs"
PAGES = sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")])


def text_of(*pages):
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.S)


@pytest.fixture
def checkout(project):
    shutil.copytree(REPOSITORY / "configs", "configs")
    return project


def test_the_readmes_commands_run(checkout):
    lines = re.findall(r"(?m)(?:^|&& \.venv/bin/)trtbuild (.*)", "".join(blocks(README, "sh")))
    assert len(lines) > 5
    for line in lines:
        cannot_run = "# needs a GPU" in line and find_gpu() is None
        checkout.run(*shlex.split(line, comments=True), exits=4 if cannot_run else 0)


def test_ci_installs_and_tests_as_the_readme_does():
    steps = blocks(README, "sh")[1].strip().replace(".venv/bin/", "").split(" && ")
    script = re.sub(r" --(quiet|clear)", "", text_of(REPOSITORY / ".ci" / "run"))
    assert set(steps) <= set(script.splitlines())


def test_the_readmes_recipe_is_the_shipped_one():
    path, _, recipe = blocks(README, "yaml")[0].removeprefix("# ").partition("\n")
    assert recipe == text_of(REPOSITORY / path)


@pytest.mark.gpu
def test_the_python_examples_run(checkout):
    checkout.run("build", "configs/example.yaml")
    running, building = blocks(DOCS / "python.md", "python")
    exec(running + building, names := {})
    assert names["logits"].shape == (8, 10)
    assert names["manifest"].accuracy[-1].status == "passed"


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"(?m)^## (.*)", text_of(REPOSITORY / "CHANGELOG.md"))
    assert versions[0] == trtbuild.__version__


def test_the_public_api_is_documented():
    named = re.findall(r"(?:`|trtbuild\.)(\w+)", text_of(DOCS / "python.md"))
    assert set(trtbuild.__all__) <= set(named)


def test_every_recipe_key_is_documented():
    schema = json.loads(schema_text())
    keys = {
        key for each in (schema, *schema["$defs"].values()) for key in each.get("properties", ())
    }
    pages = text_of(*(DOCS / f"{name}.md" for name in ("recipe", "precision", "verification")))
    assert keys - set(re.findall(r"`(\w+)`", pages)) == set()


def test_the_default_tolerances_are_documented():
    stated = re.findall(r"(?m)^\| [^`|].* \| ([\d.]+) \|$", text_of(DOCS / "verification.md"))
    assert list(map(float, stated)) == list(dict.fromkeys(DEFAULT_TOLERANCE.values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", text_of(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
