"""Implements `trtbuild compare`, which checks a new build for regressions against an old one."""

from __future__ import annotations

from pathlib import Path

import click

from trtbuild import writing
from trtbuild.api import started
from trtbuild.cache.folder_labels import FolderLabels
from trtbuild.cache.store import Cache
from trtbuild.commands import report_files
from trtbuild.commands.comparing import changes, drift, interface, speed
from trtbuild.commands.tasks import error_boundary
from trtbuild.errors import AccuracyError, RecipeError
from trtbuild.pipeline.artifacts import locations
from trtbuild.pipeline.artifacts.stored import Stored
from trtbuild.recipe import Recipe
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.loading import recipes_of
from trtbuild.records.build_comparison import Compared, Gate
from trtbuild.records.manifest import Manifest
from trtbuild.report import comparison, terminal


@writing.guarded()
def gate(
    old: Path,
    new: Path,
    *,
    accept_drift: bool,
    max_slowdown: float,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    verbose: bool,
) -> int:
    """Compare two builds, print and write the reports, and return the exit code."""
    asked = ((junit, comparison.as_junit), (markdown, comparison.as_markdown))
    wanted = [(path, render) for path, render in asked if path]
    with error_boundary(verbose=verbose), started(_recipe_of(new)) as context:
        builds = [_opened(path, context.cache) for path in (old, new)]
        report_files.prepare([path for path, _ in wanted], ())
        before, after = builds
        compatibility = interface.gate(before.manifest, after.manifest)
        results = drift.gate(before, after, context.recipe.criteria)
        if accept_drift and results.status == "failed":
            results = results.model_copy(update={"status": "accepted"})
        if compatibility.status == "passed":
            timing = speed.gate(before, after, max_slowdown, context.cache.scratch())
        else:
            timing = Gate(name="speed", status="not run", details=("the interfaces differ",))
        gates = (compatibility, results, timing)
        has_failed = any(each.status == "failed" for each in gates)
        result = Compared(
            name=after.manifest.name,
            old=str(old),
            new=str(new),
            exit_code=AccuracyError.exit_code if has_failed else 0,
            gates=gates,
            changes=tuple(changes.between(before, after)),
        )
    if as_json:
        click.echo(result.model_dump_json(indent=2))
    else:
        terminal.print_rows(terminal.console(), f"{old} to {new}", list(comparison.rows(result)))
    for path, render in wanted:
        report_files.write(path, render(result))
    return result.exit_code


def _manifest_at(path: Path) -> Manifest:
    if path.suffix.lower() != ".json":
        raise RecipeError(
            f"{path} is not a manifest, the JSON file that `trtbuild build` writes",
            fix="pass the NAME.json of a build",
        )
    return Manifest.read(path)


def _recipe_of(path: Path) -> Recipe:
    values = locations.recipe_in(_manifest_at(path), path.parent, FolderLabels(None))
    (recipe,) = recipes_of(Document(values, {(): str(path)}), path.stem, {})
    return recipe


def _opened(path: Path, cache: Cache) -> Stored:
    """Load the build whose manifest is at `path`.

    Its plan files may be missing, since only the speed comparison needs them.
    """
    manifest = locations.located(_manifest_at(path), path.parent, cache.places)
    absent = [file for file in manifest.plans if not path.with_name(file.name).exists()]
    files = {role: file for role, file in manifest.files.items() if file not in absent}
    present = Stored.whole(manifest.model_copy(update={"files": files}), path.parent, cache.digests)
    return Stored(manifest, present.paths)
