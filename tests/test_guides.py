"""The tutorial and the guides run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.project import REPOSITORY
from trtbuild.engine.gpu import find_gpu

DOCS = REPOSITORY / "docs"
NEEDS_THE_HUB = {"hub", "decoders"}
PAGES = [
    pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in NEEDS_THE_HUB))
    for page in (DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md")))
]


def run_line(project, line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
    else:
        assert program == "trtbuild"
        project.run(*arguments, exits=4 if "# needs a GPU" in line and not find_gpu() else 0)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_from_top_to_bottom(project, page):
    blocks = re.findall(r"```(\w+)\n(?:# (\S+)\n)?(.*?)```", page.read_text(encoding="utf-8"), re.S)
    for language, file_name, text in blocks:
        if file_name:
            project.write(file_name, text)
        elif language == "sh":
            for line in text.splitlines():
                run_line(project, line)
        elif language == "python" and find_gpu():
            exec(text, {})
        elif language == "python":
            compile(text, page.name, "exec")
    assert list(Path("build").glob("*.plan"))
