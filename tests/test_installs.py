"""Every install that the docs show has a solution, on each platform that they name.

If a set of extras resolves, so does each pair of them. So one resolution covers a platform.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support.project import REPOSITORY

README = (REPOSITORY / "README.md").read_text(encoding="utf-8")
TABLE = README[README.index("| Extra |") :].split("\n\n")[0]
ROWS = [row.split("|")[1:3] for row in TABLE.splitlines()[2:]]
EXTRAS = {extra: purpose for names, purpose in ROWS for extra in re.findall("`(.+?)`", names)}


def resolved(folder, extras, machine, python, *others):
    """Returns the version of each package, as uv would choose it from PyPI."""
    pytest.importorskip("uv")
    shutil.copy(REPOSITORY / "pyproject.toml", folder)
    (folder / "others.txt").write_text("\n".join(others))
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "others.txt"]
    command += [f"--extra={extra}" for extra in extras]
    command += [f"--python-platform={machine}-manylinux_2_35", f"--python-version={python}"]
    run = subprocess.run([*command, "--quiet"], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return dict(re.findall(r"(?m)^([\w-]+)==(\S+)", run.stdout))


def test_the_readme_lists_every_extra():
    project = (REPOSITORY / "pyproject.toml").read_text(encoding="utf-8")
    section = project.split("[project.optional-dependencies]")[1].split("\n\n")[0]
    assert {*EXTRAS, "dev"} == set(re.findall(r"(?m)^([\w-]+) = ", section))


@pytest.mark.parametrize(("machine", "python"), [("x86_64", "3.12"), ("aarch64", "3.10")])
def test_all_extras_go_together(tmp_path, machine, python):
    extras = [name for name, text in EXTRAS.items() if machine == "x86_64" or "on x86" not in text]
    found = resolved(tmp_path, extras, machine, python)
    assert {"torch", "tensorrt", "tensorrt-rtx", "cuda-bindings"} <= found.keys()


def test_the_jetpack_line_keeps_the_systems_packages(tmp_path):
    page = (REPOSITORY / "docs/targets.md").read_text(encoding="utf-8")
    own, *others = shlex.split(re.search(r"pip install (.*)", page.split("### JetPack")[1])[1])
    found = resolved(tmp_path, own.strip(".[]").split(","), "aarch64", "3.10", *others)
    assert found["numpy"].startswith("1.") and found["cuda-bindings"].startswith("12.")
    assert not [name for name in found if re.match("torch|tensorrt|nvidia", name)]
