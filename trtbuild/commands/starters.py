"""Drafts a first recipe for an ONNX file, torch code, a saved torch model, or a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtbuild import frontends
from trtbuild.commands.ultralytics_starter import for_ultralytics
from trtbuild.errors import RecipeError, first_line, require
from trtbuild.frontends import checkpoints
from trtbuild.frontends.settings import SourceSettings
from trtbuild.graph.io.outline import read_outline
from trtbuild.graph.sizes.dimension_guesses import guess_profile
from trtbuild.recipe import Recipe
from trtbuild.recipe.key_paths import value_at, with_value_at
from trtbuild.recipe.paths import keys_of_paths, path_in
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.libraries import LIBRARIES
from trtbuild.recipe.schema.model import Model
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.recipe.yaml.loading import recipes_of
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.trtexec.arguments import path_in_recipe

_GUESSED = "[min, opt, max]. These are guesses: put in the sizes that you will run."
_SAVED_BY_TORCH = (".pt", ".pt2", ".pth", ".ts", ".py")


def starter(model: str, folder: Path, target: str, overrides: Mapping[str, Any]) -> Draft:
    """Draft a recipe for `model`, with paths relative to `folder`, where it will be saved.

    `overrides` holds dotted keys under `model`, such as `model.args.depth`.
    """
    draft = for_ultralytics(Path(model), folder)
    if overrides and (draft or model.lower().endswith(".onnx")):
        raise RecipeError(
            f"`init` needs no --set for {model}, since that file describes the whole model",
            fix="remove --set",
        )
    draft = draft or _for_any_model(model, folder, overrides)
    draft.values["target"] = None if target == "auto" else target
    draft.comments["profiles"] = _GUESSED
    return draft


def _for_any_model(model: str, folder: Path, overrides: Mapping[str, Any]) -> Draft:
    about_model = ""
    if source := _source(model):
        (recipe,) = recipes_of(Document({"model": source}, {(): model}), "model", overrides)
        with recipe.locating_errors(), _advising_set():
            inputs, profile, specs = frontends.guess_inputs(SourceSettings.of(recipe))
        file, _, attribute = model.rpartition(":") if is_reference(model) else (model, "", "")
        name = attribute.lower() or (Path(file).stem if "torch" in source else Path(file).name)
        source = _model_section(recipe, folder)
        about_model = _about(recipe.model, source[recipe.model.source])
        about_inputs = "These were found by calling the model. One name means one size."
    else:
        outline = read_outline(Path(model))
        (inputs, profile), specs = guess_profile(outline), outline.declared()
        name, source = Path(model).stem, {"onnx": path_in_recipe(Path(model), folder)}
        about_inputs = "Names for the axes that the file leaves unnamed. One name means one size."
    values = {
        "name": name,
        "model": source,
        "inputs": inputs,
        "profiles": [profile] if profile else [],
        "precision": "fp32",
    }
    comments = {
        "model": f"It takes {', '.join(map(str, specs)) or 'no inputs'}.{about_model}",
        "inputs": about_inputs,
        "precision": "fp16 is usually much faster. Check it on real samples: `data: FILE.npz`.",
    }
    return Draft(values, comments)


@contextmanager
def _advising_set() -> Iterator[None]:
    """Extend the fix for a key under `model` with its `--set` form, since there is no recipe."""
    try:
        yield
    except RecipeError as error:
        if error.key[:2] in (("model", "args"), ("model", "method")):
            error.fix = f"{error.fix}\nfor `init`, write `--set {dotted(error.key)}=VALUE`"
        elif error.fix and "`root: " in error.fix:
            error.fix += "\nfor `init`, write `--set model.root=FOLDER`"
        raise


def _model_section(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Return the `model` section for a new recipe file in `folder`, with paths relative to it."""
    model = recipe.model
    values = {"model": model.model_dump(mode="json", by_alias=True, exclude_defaults=True)}
    for key in keys_of_paths(recipe):
        if "args" not in key and (text := value_at(values, key)):
            file = path_in(text)
            path = Path(os.path.relpath(file)) if Path.cwd() in (file, *file.parents) else file
            written = path_in_recipe(path, folder)
            values = with_value_at(values, key, written + text.removeprefix(str(file)))
    # The model was loaded in the working directory, and a build would load it in `folder`.
    here, file = Path.cwd(), path_in(model.name)
    is_inside = not file.is_absolute() or here in file.parent.parents
    needs_root = model.names_python and (is_inside or model.args or model.prepare)
    if needs_root and not model.root and folder.absolute() != here:
        values["model"]["root"] = path_in_recipe(Path(), folder)
    return values["model"]


def _about(model: Model, written_name: str) -> str:
    """Return the sentences that the comment above `model` has after the list of inputs."""
    if model.torch and is_reference(model.torch) and not model.weights:
        return " Name its checkpoint with `weights: FILE`."
    chosen = model.args.get("subfolder")
    parts = checkpoints.pipeline_parts(model, written_name) if model.checkpoint and chosen else {}
    if others := [line for part, line in parts.items() if part != chosen]:
        lines = "".join(f"\n  {line}" for line in others)
        return f" The pipeline's other parts each need a recipe of their own:{lines}"
    return ""


def _source(model: str) -> dict[str, Any] | None:
    """Return the recipe's `model` section for the MODEL argument of `trtbuild init`.

    Return None if the argument should be treated as an ONNX file.
    """
    path = Path(model)
    if is_reference(model) or path.suffix.lower() in _SAVED_BY_TORCH:
        return {"torch": model}
    if path.is_dir():
        files = {each.name for each in path.iterdir()}
    elif len(path.parts) != 2 or path.parent.exists() or path.suffix.lower() == ".onnx":
        return None
    elif owner := next((each for each in LIBRARIES if each.hub_owner == path.parts[0]), None):
        return {owner.key: path.name}
    else:
        files = {each.partition("/")[0] for each in _hub_files(model)}
    matches = {each.key: each.recognize(files) for each in LIBRARIES}
    key = [key for key, args in matches.items() if args is not None][-1]
    return {key: model, "args": matches[key]} if matches[key] else {key: model}


def _hub_files(name: str) -> list[str]:
    require("huggingface", "huggingface_hub")
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(name)
    except (OSError, ValueError) as error:
        raise RecipeError(
            f"there is no file or folder {name}, and the hub has no such model: "
            f"{first_line(error)}",
            fix="check the path or the hub name; a private or gated model needs `HF_TOKEN`",
        ) from error
