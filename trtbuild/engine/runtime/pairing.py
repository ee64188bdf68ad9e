"""Pairs each plan with its manifest, by the plan's SHA-256. It holds no GPU code."""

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
    """None for a plan that trtbuild did not build, or that was shipped alone."""
    plans: dict[Path, Manifest | None]
    """In the order in which they run, each with the manifest of its own part."""


def pair(path: Path) -> Paired:
    """Open a plan or a manifest. A manifest that describes another plan is an error."""
    if path.suffix == ".json":
        return _of_manifest(path)
    own = path.with_suffix(".json")
    if not path.exists() and _is_a_manifest(own) and BuildView(Manifest.read(own)).named_parts:
        return _of_manifest(own)
    flavor = open_plan(path).flavor
    if found := _manifest_beside(path):
        file, manifest = found
        if "plan" in manifest.files:
            _require_described(path, manifest, file)
            return Paired(resolve(manifest.target), manifest, {path: manifest})
        warnings.warn(
            f"{file} comes from `trtbuild export` and describes no plan, so {path} runs without "
            "it: state is not kept between calls, and ids are not checked",
            stacklevel=3,
        )
    return Paired(resolve(flavor or "auto"), None, {path: None})


def _of_manifest(path: Path) -> Paired:
    manifest = Manifest.read(path)
    if not manifest.plans:
        raise RecipeError(f"{path} describes no plan", fix="run `trtbuild build`")
    plans: dict[Path, Manifest | None] = {}
    for part in BuildView(manifest).parts:
        plan = path.with_name(part.files["plan"].name)
        if not plan.is_file():
            raise RecipeError(
                f"{plan}, which {path} describes, is missing",
                fix="copy all files of one build together",
            )
        _require_described(plan, part, path)
        plans[plan] = part
    return Paired(resolve(manifest.target), manifest, plans)


def _manifest_beside(plan: Path) -> tuple[Path, Manifest] | None:
    """Find NAME.json for NAME.plan, or the part within it for NAME.PART.plan."""
    own, whole = plan.with_suffix(".json"), plan.with_suffix("").with_suffix(".json")
    if _is_a_manifest(own):
        if BuildView(manifest := Manifest.read(own)).named_parts:
            raise RecipeError(
                f"{plan} is not one of the plans that {own} describes",
                fix=f"open {own} itself; the plan is left from another build",
            )
        return own, manifest
    if whole == own or not _is_a_manifest(whole):
        return None
    part = BuildView(Manifest.read(whole)).named_parts.get(plan.suffixes[-2][1:])
    return (whole, part) if part else None


def _is_a_manifest(path: Path) -> bool:
    """Another tool's JSON may share the plan's name. A file that cannot be parsed may be ours."""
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
            fix="copy all files of one build together, or move the plan away from that manifest "
            "to run it alone",
        )
