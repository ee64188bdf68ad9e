"""Imports point down and form no cycle, and each heavy library has one home."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from support.project import REPOSITORY

# A part may import those on the lines below its own.
LAYERS = """
    __main__
    cli
    commands
    trtexec __init__
    programs
    api
    pipeline
    frontends precision
    accuracy passes diagnosis
    graph engine report
    cache data
    profiles
    records writing
    recipe targets locks machine
    tracking background
    errors logs progress stopwatch example
"""
DEPTH = {part: depth for depth, line in enumerate(LAYERS.splitlines()) for part in line.split()}
HOMES = {
    **dict.fromkeys(["torch", "onnxscript", "safetensors", "transformers", "timm"], "frontends"),
    **dict.fromkeys(["sentence_transformers", "diffusers", "peft", "ultralytics"], "frontends"),
    **dict.fromkeys(["tensorrt", "tensorrt_rtx", "polygraphy", "cuda"], "engine"),
    "onnxruntime": "accuracy",
}
PACKAGE = REPOSITORY / "trtbuild"


def imports():
    """Each as the importing part, the file, and the imported name split at its dots."""
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, file, f"{prefix}{each.name}".split(".")) for each in node.names)


@pytest.fixture(scope="module")
def found():
    return list(imports())


def test_imports_point_down(found):
    inner = [
        (part, file, name[1]) for part, file, name in found if name[0] == "trtbuild" != name[-1]
    ]
    assert inner
    assert [
        (file.name, other)
        for part, file, other in inner
        if other != part and DEPTH[other] <= DEPTH[part]
    ] == []


def test_no_modules_import_each_other(found):
    """Imports inside functions and under TYPE_CHECKING count too."""
    files = {
        file.relative_to(REPOSITORY).with_suffix("").as_posix().removesuffix("/__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    needs = defaultdict(set)
    for _, file, name in found:
        # The last word of an import names either a module or something inside one.
        if imported := files.get("/".join(name)) or files.get("/".join(name[:-1])):
            needs[file].add(imported)
    # Python loads the root before any other module, and the root names the API for type checkers.
    del needs[PACKAGE / "__init__.py"]
    TopologicalSorter(needs).prepare()  # A CycleError lists the files in the cycle.


def test_each_heavy_library_has_one_home(found):
    # `programs` works on a running program's modules and tensors.
    found = [each for each in found if (each[0], each[2][0]) != ("programs", "torch")]
    strays = [(file, name) for part, file, name in found if HOMES.get(name[0], part) != part]
    # One is a model as a user would write it, and the others load the preprocessing of samples.
    assert {file.name for file, _ in strays} <= {
        "example.py",
        "processors.py",
        "image_transforms.py",
    }


def test_the_architecture_page_shows_every_part():
    page = (REPOSITORY / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert [part for part in DEPTH if f"`{part}" not in page] == []
