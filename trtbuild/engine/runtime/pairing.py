"""Matches plan files with their manifest, the NAME.json that records how they were built.

The plan's SHA-256 must equal the one in the manifest.
"""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

from trtbuild.engine.plan_file import open_plan
from trtbuild.errors import RecipeError
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import Target, resolve


@dataclass(frozen=True)
class Paired:
    target: Target
    manifest: Manifest | None
    """The build's manifest. It is None if the plan has no trtbuild manifest beside it."""
    plans: dict[Path, Manifest | None]
    """The plan files in the order in which they run, each with its section of the manifest."""


def pair(path: Path) -> Paired:
    """Return a build's manifest and plan files, given the path of either.

    A plan need not have a manifest. Raise if the two come from different builds.
    """
    if path.suffix == ".json":
        return _of_manifest(path)
    if (
        not path.exists()
        and is_a_manifest(same_name := path.with_suffix(".json"))
        and BuildView(Manifest.read(same_name)).named_parts
    ):
        return _of_manifest(same_name)
    flavor = open_plan(path).flavor
    if found := _manifest_beside(path):
        file, manifest = found
        if "plan" in manifest.files:
            _require_described(path, manifest, file)
            return Paired(resolve(manifest.target), manifest, {path: manifest})
        warnings.warn(
            f"{file} comes from `trtbuild export` and describes no plan, so {path} runs without "
            "a manifest: state is not kept between calls, and ids are not checked",
            stacklevel=3,
        )
    return Paired(resolve(flavor or "auto"), None, {path: None})


def _of_manifest(path: Path) -> Paired:
    manifest = Manifest.read(path)
    if not manifest.plans:
        raise RecipeError(f"the manifest {path} describes no plan", fix="run `trtbuild build`")
    plans: dict[Path, Manifest | None] = {}
    for part in BuildView(manifest).parts:
        plan = path.with_name(part.files["plan"].name)
        if not plan.is_file():
            raise RecipeError(
                f"{plan} is missing, but the manifest {path} lists it",
                fix="copy all the files of the build together",
            )
        _require_described(plan, part, path)
        plans[plan] = part
    return Paired(resolve(manifest.target), manifest, plans)


def _manifest_beside(plan: Path) -> tuple[Path, Manifest] | None:
    """Return the path and contents of the manifest next to a plan, or None if there is none.

    A build with several plans names them NAME.PART.plan, such as `t5.encoder.plan`. For such a
    plan, the contents are only its section of NAME.json.
    """
    same_name, of_build = plan.with_suffix(".json"), plan.with_suffix("").with_suffix(".json")
    if is_a_manifest(same_name):
        if BuildView(manifest := Manifest.read(same_name)).named_parts:
            raise RecipeError(
                f"{plan} is not one of the plans that {same_name} describes",
                fix=f"open {same_name} instead; this plan is left over from another build",
            )
        return same_name, manifest
    if of_build == same_name or not is_a_manifest(of_build):
        return None
    part = BuildView(Manifest.read(of_build)).named_parts.get(plan.suffixes[-2][1:])
    return (of_build, part) if part else None


def is_a_manifest(path: Path) -> bool:
    """Return whether `path` is a trtbuild manifest, as opposed to another tool's JSON file.

    A file that cannot be parsed counts as a manifest, so that the damage is reported.
    """
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return False
    except (OSError, ValueError, RecursionError):
        return True
    return isinstance(content, dict) and len(content.keys() & {"format", "files", "recipe"}) > 1


def _require_described(plan: Path, manifest: Manifest, file: Path) -> None:
    if open_plan(plan).sha256() != manifest.files["plan"].sha256:
        raise RecipeError(
            f"{plan} is not the plan that {file} describes: its SHA-256 differs",
            fix="copy all files of one build together, or move the plan to another folder to "
            "run it without a manifest",
        )
