"""Turns the paths on the command line into one task for each recipe, and runs a task."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from trtbuild import stopwatch, writing
from trtbuild.cache.folder_labels import FolderLabels
from trtbuild.engine.runtime.pairing import is_a_manifest
from trtbuild.errors import InternalError, RecipeError, TrtbuildError, suggest
from trtbuild.pipeline.artifacts.locations import recipe_in
from trtbuild.pipeline.artifacts.overwriting import ANOTHER_PLACE, files_read
from trtbuild.pipeline.artifacts.publishing import files_to_replace
from trtbuild.recipe import Recipe, secrets
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.loading import load_recipes, parse_override, recipes_of
from trtbuild.records.manifest import Manifest
from trtbuild.report import terminal
from trtbuild.report.outcome import Outcome

Action = Callable[[Recipe, Path], dict[str, Any]]
"""A picklable function that takes a recipe and an output folder, and returns Outcome fields."""


@dataclass(frozen=True)
class RecipeTask:
    """One recipe to process, with the file that it came from and its output folder."""

    path: Path
    recipe: Recipe
    out: Path

    @property
    def pending(self) -> Outcome:
        return Outcome(recipe=str(self.path), name=self.recipe.name)

    def perform(self, action: Action, *, verbose: bool) -> Outcome:
        outcome, started = self.pending, time.perf_counter()
        with writing.guarded() as guard, stopwatch.recording() as laps:
            try:
                with error_boundary(verbose=verbose), redirect_stdout(sys.stderr):
                    outcome = outcome.model_copy(update=action(self.recipe, self.out))
            except TrtbuildError as error:
                outcome = outcome.failed_by(error)
        times = {"seconds": round(time.perf_counter() - started, 3), "stage_seconds": laps.totals()}
        return outcome.model_copy(update={**times, "used": tuple(guard.used())})


@contextmanager
def error_boundary(*, verbose: bool) -> Iterator[None]:
    """Convert any unexpected exception to an InternalError. `verbose` shows logs and tracebacks."""
    if verbose:
        terminal.show_logs()
    try:
        yield
    except Exception as error:
        if verbose:
            sys.stderr.write(secrets.hidden(traceback.format_exc()))
        if isinstance(error, TrtbuildError):
            raise
        raise InternalError.of(error) from error


def collect_tasks(
    paths: Sequence[Path],
    out: Path,
    settings: Sequence[str],
    only: Sequence[str],
    places: FolderLabels,
) -> list[RecipeTask | Outcome]:
    """Return a task for each recipe, in order, or a failed Outcome for a file that is invalid."""
    overrides = dict(map(parse_override, settings))
    found: list[RecipeTask | Outcome] = []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            with error_boundary(verbose=False):
                found += _tasks_in(path, out, overrides, places)
        except TrtbuildError as error:
            found.append(Outcome(recipe=str(path), name=path.stem).failed_by(error))
    return list(_reject_duplicate_names(_selected(found, only)))


def reject_overwriting_tasks(
    found: list[RecipeTask | Outcome], *, plan: bool
) -> list[RecipeTask | Outcome]:
    """Return `found`, with a failed Outcome in place of each task that would overwrite an input.

    The input may belong to any recipe in the run, such as another recipe's ONNX model. `plan` says
    whether the command writes plans as well as ONNX files.
    """
    tasks = [each for each in found if isinstance(each, RecipeTask)]

    @cache
    def reads() -> list[writing.Protected]:
        return [read._replace(key=()) for task in tasks for read in files_read(task.recipe)]

    def checked(task: RecipeTask) -> RecipeTask | Outcome:
        try:
            if len(tasks) > 1 and (replaced := files_to_replace(task.recipe, task.out, plan=plan)):
                writing.refuse_overwriting(replaced, reads(), ANOTHER_PLACE)
        except RecipeError as error:
            return task.pending.failed_by(error)
        return task

    return [checked(each) if isinstance(each, RecipeTask) else each for each in found]


def _tasks_in(
    path: Path, out: Path, overrides: dict[str, Any], places: FolderLabels
) -> list[RecipeTask]:
    if not _is_manifest(path):
        return [RecipeTask(path, recipe, out) for recipe in load_recipes(path, overrides)]
    document = Document(recipe_in(Manifest.read(path), path.parent, places), {(): str(path)})
    return [
        RecipeTask(path, each, path.parent) for each in recipes_of(document, path.stem, overrides)
    ]


def _is_manifest(path: Path) -> bool:
    """Return whether `path` is a build's manifest and not a recipe, which may be JSON too."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        # A recipe's `nms` has a `format` too. A file with none is read as a recipe even if it is
        # not valid JSON, so that its error gets a line number.
        return b'"format"' in file.read(4096) and is_a_manifest(path)


def _selected(found: list[RecipeTask | Outcome], only: Sequence[str]) -> list[RecipeTask | Outcome]:
    """Keep only the tasks whose recipe name matches a pattern of `--only`, if there are any.

    Outcomes of files that failed to load are kept too, since they may hold the requested recipe.
    """
    names = [each.recipe.name for each in found if isinstance(each, RecipeTask)]
    wanted = set() if only else set(names)
    for pattern in only:
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matches and len(names) == len(found):
            raise RecipeError(f"`--only {pattern}` matches no recipe", fix=suggest(pattern, names))
        wanted.update(matches)
    return [each for each in found if isinstance(each, Outcome) or each.recipe.name in wanted]


def _reject_duplicate_names(found: list[RecipeTask | Outcome]) -> Iterator[RecipeTask | Outcome]:
    """Fail each task that has the same name and output folder as an earlier task."""
    owners: dict[tuple[Path, str], RecipeTask] = {}
    for each in found:
        if isinstance(each, RecipeTask):
            # File names are case-insensitive on Windows and macOS.
            owner = owners.setdefault((each.out, each.recipe.name.casefold()), each)
            if owner is not each:
                each = each.pending.failed_by(
                    RecipeError(
                        f"the recipe in {owner.path} is also named `{owner.recipe.name}`",
                        fix="give each recipe a different `name`, since it names the output files",
                    )
                )
        yield each
