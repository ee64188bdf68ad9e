"""Drafts a first recipe for an ONNX file, torch code, a saved torch model, or a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtbuild import frontends
from trtbuild.commands.ultralytics_starter import for_ultralytics
from trtbuild.errors import RecipeError, first_line, require
from trtbuild.frontends.settings import SourceSettings
from trtbuild.graph.io.outline import read_outline
from trtbuild.graph.sizes.dimension_guesses import guess_profile
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.libraries import LIBRARIES
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.recipe.yaml.validation import validate
from trtbuild.trtexec.arguments import path_in_recipe

_GUESSED = "[min, opt, max]. These are guesses: put in the sizes that you will run."
_SAVED_BY_TORCH = (".pt", ".pt2", ".pth", ".ts", ".py")


def starter(model: str, folder: Path, target: str) -> Draft:
    """Draft a recipe for `model`, with paths relative to `folder`, where it will be saved."""
    draft = for_ultralytics(Path(model), folder) or _for_any_model(model, folder)
    draft.values["target"] = None if target == "auto" else target
    draft.comments["profiles"] = _GUESSED
    return draft


def _for_any_model(model: str, folder: Path) -> Draft:
    if source := _source(model):
        recipe = validate(Document({"name": "model", "model": source}, {(): model}))
        with recipe.locating_errors():
            inputs, profile, specs = frontends.guess_inputs(SourceSettings.of(recipe))
        file, colon, attribute = model.rpartition(":") if is_reference(model) else (model, "", "")
        name = attribute.lower() or (Path(file).stem if "torch" in source else Path(file).name)
        if Path(file).exists():
            source[next(iter(source))] = path_in_recipe(Path(file), folder) + colon + attribute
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
    weights = " Name its checkpoint with `weights: FILE`." if is_reference(model) else ""
    comments = {
        "model": f"It takes {', '.join(map(str, specs)) or 'no inputs'}.{weights}",
        "inputs": about_inputs,
        "precision": "fp16 is usually much faster. Check it on real samples: `data: FILE.npz`.",
    }
    return Draft(values, comments)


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
