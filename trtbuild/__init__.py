"""Converts a PyTorch or ONNX model to a fast, verified TensorRT plan.

The names in `__all__` are the public API. Each is imported on first use, so that
`import trtbuild` is fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtbuild.errors import AccuracyError, MachineError, ModelError, RecipeError, TrtbuildError

if TYPE_CHECKING:
    from trtbuild.api import bench, build, export, verify
    from trtbuild.engine.runtime.engine import Engine
    from trtbuild.programs.api import attach, compile
    from trtbuild.recipe import load_recipe

__version__ = "0.2.0"
__all__ = [
    "AccuracyError",
    "Engine",
    "MachineError",
    "ModelError",
    "RecipeError",
    "TrtbuildError",
    "attach",
    "bench",
    "build",
    "compile",
    "export",
    "load_recipe",
    "verify",
]

_MODULES = {
    "Engine": "engine.runtime.engine",
    "attach": "programs.api",
    "bench": "api",
    "build": "api",
    "compile": "programs.api",
    "export": "api",
    "load_recipe": "recipe",
    "verify": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trtbuild' has no attribute {name!r}")
    return getattr(import_module(f"trtbuild.{_MODULES[name]}"), name)
