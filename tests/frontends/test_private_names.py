"""torch's private names have one home, and a test fails by name when torch moves one."""

import ast
import pkgutil
import re

import pytest
import torch

from support.project import REPOSITORY
from trtbuild.frontends.torch import private

PYTHONS_OWN = {"_asdict", "_field_defaults", "_fields", "_getframe", "_replace"}
HYDRAS_KEYS = {"_args_", "_convert_", "_partial_", "_recursive_", "_target_"}
SUFFIXES_OF_PUBLIC_NAMES = {"_bias", "_config", "_like", "_reverse", "_rule", "_with_indices"}


@pytest.mark.parametrize(
    "name", [*private.OBJECTS.values(), private.ONNX_LOG, private.FRAME_FILTER]
)
def test_torch_still_has(name):
    assert pkgutil.resolve_name(name)


def test_a_compiled_module_still_holds_the_original():
    module = torch.nn.Identity()
    assert getattr(torch.compile(module), private.COMPILED_MODULE) is module


def test_a_module_still_keeps_its_members_in_tables():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    assert "0" in vars(module)[private.MODULES]
    assert "weight" in vars(module[0])[private.PARAMETERS]
    assert "running_mean" in vars(module[0])[private.BUFFERS]


def test_a_size_still_holds_its_original_symbol():
    shapes = [{0: torch.export.Dim("n")}]
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),), dynamic_shapes=shapes)
    (placeholder,) = program.graph.find_nodes(op="placeholder")
    assert getattr(placeholder.meta["val"].shape[0].node, private.ORIGINAL_SYMBOL).is_Symbol


def private_names(source):
    """In imports, in attributes of anything but `self`, and in strings that spell a name."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.append(node.attr)
        elif isinstance(node, ast.ImportFrom | ast.alias):
            names.append(node.name if isinstance(node, ast.alias) else node.module)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            names.append(str(node.value))
    parts = {part for name in names for part in re.split("[.:]", name)}
    private = {part for part in parts if re.match("_[A-Za-z]", part)}
    return private - PYTHONS_OWN - HYDRAS_KEYS - SUFFIXES_OF_PUBLIC_NAMES


@pytest.mark.parametrize(
    "source",
    [
        "import torch._C",
        "from torch._C import Graph",
        "from torch import _C",
        "torch._C.Graph",
        "getattr(torch, '_C')",
        "mock.patch('torch._C.Graph')",
    ],
)
def test_each_way_to_reach_one_is_seen(source):
    assert private_names(source) == {"_C"}


def test_no_other_module_uses_one():
    files = set((REPOSITORY / "trtbuild" / "frontends").rglob("*.py"))
    used = {file.name: private_names(file.read_bytes()) for file in files}
    assert used.pop("private.py")
    assert {name: names for name, names in used.items() if names} == {}
