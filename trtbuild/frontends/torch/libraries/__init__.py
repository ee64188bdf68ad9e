"""Holds a loader for each supported model library, such as timm or diffusers, and shared helpers.

Each loader is named after its key in `recipe/schema/libraries.py`, as in `timm.py`. Its
`load(settings)` is a context manager that yields a `LoadedModel`, and stays open while the model is
in use. A loader also defines `hub_location(model)` if the library's model names differ from the
names of their Hugging Face repositories.
"""

from importlib import import_module
from types import ModuleType

from trtbuild.recipe.schema.model import Model


def loader_of(model: Model) -> ModuleType:
    return import_module(f"{__name__}.{model.source}")
