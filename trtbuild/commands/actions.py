"""Runs one command on one recipe."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import trtbuild
from trtbuild.recipe import Recipe
from trtbuild.trtexec.writer import Inexpressible, command_line


def perform(command: str, recipe: Recipe, out: Path, **options: Any) -> dict[str, Any]:
    """Run `command`, such as "build", on a recipe. Return its result as fields of an `Outcome`."""
    if command == "check":
        from trtbuild.commands.check import check_recipe

        with recipe.locating_errors():
            check_recipe(recipe)
        return {}
    if command == "package":
        from trtbuild.commands.packaging import package

        return package(recipe, out, **options)
    manifest = getattr(trtbuild, command)(recipe, out, **options)
    if command != "export" or recipe.has_parts:
        return {"result": manifest}
    try:
        return {"result": manifest, "trtexec": command_line(recipe, manifest, out)}
    except Inexpressible as reason:
        return {"result": manifest.with_warning(f"trtexec cannot build this graph: {reason}")}
