import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from support.project import REPOSITORY
from trtbuild.cli import main
from trtbuild.commands.inspection.machine import MachineFacts
from trtbuild.commands.inspection.model import ModelSummary
from trtbuild.commands.inspection.plan import PlanFacts
from trtbuild.records.manifest import Manifest
from trtbuild.report.outcome import Outcome


def parse(line):
    """Fails unless the command exists, and has these options."""
    line = re.sub(r"\$\{\{.*?\}\}|\$\(nproc\)", "1", line)
    _, name, *words = shlex.split(re.split(r" [<>|#]", line)[0])
    main.commands[name].make_context(name, words)


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)], ids=str)
def test_every_help_has_an_example_that_parses(project, command):
    examples = project.run(*command, "--help").stdout.partition("Example:")[2]
    lines = re.findall(r"^ +(trtbuild .*)", examples, re.MULTILINE)
    assert lines
    for line in lines:
        parse(line)


@pytest.mark.parametrize("page", ["commands", "ci", "migration"])
def test_the_commands_in_the_docs_parse(page):
    text = (REPOSITORY / "docs" / f"{page}.md").read_text(encoding="utf-8")
    lines = re.findall(r"^trtbuild \w.*", "".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M)
    assert lines
    for line in lines:
        parse(line)


def test_every_option_and_json_field_is_documented():
    page = (REPOSITORY / "docs" / "commands.md").read_text(encoding="utf-8")
    options = [p for c in main.commands.values() for p in c.params if isinstance(p, click.Option)]
    names = {name for option in options for name in option.opts}
    for record in (Outcome, Manifest, MachineFacts, ModelSummary, PlanFacts):
        names |= {name for name, field in record.model_fields.items() if not field.exclude}
    assert names - set(re.findall(r"`([\w-]+)[` ]", page)) == set()


def test_help_imports_nothing_but_click():
    command = [sys.executable, "-X", "importtime", "-m", "trtbuild", "build", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert "click" in imported
    assert not imported & {"pydantic", "rich", "yaml", "numpy", "onnx", "jinja2"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ins", "inspect"),
        ("build --ju", "--junit"),
        ("build --set builder.wo", "builder.workspace="),
    ],
)
def test_the_shell_completes_commands_options_and_keys(typed, offered):
    environment = {
        "_TRTBUILD_COMPLETE": "bash_complete",
        "COMP_WORDS": f"trtbuild {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    result = CliRunner().invoke(main, env=environment, prog_name="trtbuild")
    assert result.stdout.split() == [f"plain,{offered}"]


@pytest.mark.parametrize(
    "line",
    [
        "init {}",
        "init net.onnx -o {}.yaml",
        "build net.yaml --check --junit {}",
        "build net.yaml --check --set data={}",
    ],
)
def test_a_path_that_the_system_refuses_is_named(project, line):
    project.onnx_recipe()
    assert "name too long" in project.run(*line.format("a" * 300).split(), exits=2).stderr
