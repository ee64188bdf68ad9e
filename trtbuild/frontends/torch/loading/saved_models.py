"""Loads models that were saved with their graph: TorchScript and torch.export files."""

from __future__ import annotations

import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export.passes import move_to_device_pass

from trtbuild.errors import RecipeError, first_line, fix_for_unreadable
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.frontends.torch.loading.model_files import needs_unpickle, require_file
from trtbuild.records.graph import TensorSpec

_KEY = ("model", "torch")
_PICKLED_OBJECT = re.compile(r"data/constants/(custom|opaque)_obj_|data/aotinductor/")


class SavedProgram(torch.nn.Module):
    """Wraps a torch.export program as a module that takes its tensors by name."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.module, self.structure = program.module(), program.call_spec.out_spec
        signature = program.graph_signature.input_specs
        self.arguments = [each.arg for each in signature if each.kind.name == "USER_INPUT"]
        examples = {n.name: n.meta["val"] for n in program.graph.find_nodes(op="placeholder")}
        self.inputs = [
            TensorSpec(
                name=each.name,
                dtype=dtype_name(example),
                shape=tuple(size if isinstance(size, int) else None for size in example.shape),
            )
            for each in self.arguments
            if torch.is_tensor(example := examples[each.name])
        ]
        for part in self.modules():  # Train or eval mode was fixed when the program was saved.
            part.training = False

    def train(self, mode: bool = True) -> SavedProgram:
        return self

    def forward(self, **tensors: Any) -> Any:
        values = [tensors.get(a.name, getattr(a, "value", None)) for a in self.arguments]
        with torch.fx.traceback.preserve_node_meta():  # This keeps the saved source lines.
            interpreter = torch.fx.Interpreter(self.module)
            interpreter.extra_traceback = False
            results = interpreter.run(*values, enable_io_processing=False)
        return private.tree_unflatten(results, self.structure)


def load(path: Path, *, unpickle: bool) -> Any:
    require_file(path, _KEY)
    try:
        names = _members(path)
        if any(name.endswith("/constants.pkl") for name in names):
            return torch.jit.load(path, map_location="cpu")
        if any(re.search(r"/archive_format$|^serialized_exported_program", n) for n in names):
            return SavedProgram(_exported_program(path, names, unpickle))
    except pickle.UnpicklingError as error:
        what = f"{path} holds pickled objects or compiled code, and loading those would run them"
        raise needs_unpickle(what, _KEY) from error
    except Exception as error:  # The loaders share no error type.
        raise RecipeError(
            f"{path} does not load: {first_line(error)}",
            fix="check that the file is complete, or save it again with the installed torch",
            key=_KEY,
        ) from error
    raise RecipeError(
        f"{path} is neither a TorchScript nor a torch.export file",
        fix=fix_for_unreadable(path)
        or "for a checkpoint, name the model's class and the file:\n"
        f"model: {{torch: model.py:Net, weights: {path.name}}}",
        key=_KEY,
    )


def _members(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _exported_program(path: Path, names: list[str], unpickle: bool) -> Any:
    if not unpickle and any(map(_PICKLED_OBJECT.search, names)):
        raise pickle.UnpicklingError
    only_weights = {} if unpickle else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    with mock.patch.dict(os.environ, only_weights), path.open("rb") as file:
        program = torch.export.load(file)
    return move_to_device_pass(program, "cpu")
