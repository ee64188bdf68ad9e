"""Holds a loader for each library in `recipe/schema/libraries.py`, and their shared helpers.

A loader is the file `KEY.py`. Its `load(settings)` is a context manager that yields a
`LoadedModel`, and stays open while the model is in use. The file also defines `hub_location(model)`
if a model's name is not simply the name of its hub repository.
"""

from importlib import import_module
from types import ModuleType

from trtbuild.recipe.schema.model import Model


def loader_of(model: Model) -> ModuleType:
    return import_module(f"{__name__}.{model.source}")
