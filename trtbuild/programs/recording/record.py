"""Runs a program for `trtbuild record`, and writes a recipe for each costly module."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trtbuild import frontends, logs, progress, writing
from trtbuild.errors import MachineError, RecipeError, TrtbuildError
from trtbuild.pipeline.exporting import whole_model
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.programs import live_source
from trtbuild.programs.calls import NeedsTorch
from trtbuild.programs.recording.dimensions import Dimensions, guesses
from trtbuild.programs.recording.recipe_files import FIX, RecipeFolder
from trtbuild.programs.recording.recorder import RecordedModule, Recorder
from trtbuild.programs.recording.variants import Variant, variants_of
from trtbuild.recipe.schema.program import ModuleName
from trtbuild.tracking.program import Program, as_main

SMALLEST_SHARE = 0.02
_TRIAL_SAMPLES = 4  # A trial export checks only a few samples, and the build checks them all.


@dataclass
class Row:
    """The result of recording one module: a row of the table that `trtbuild record` prints."""

    name: ModuleName
    share: float
    calls: int
    shapes: int
    """How many different sets of input shapes it was called with."""
    recipes: list[Path] = field(default_factory=list)
    obstacle: str = ""
    """Why the module stays in torch, if it does."""
    notes: list[str] = field(default_factory=list)


class Recording:
    """A program that has run under a `Recorder`, and whose modules can now be given recipes."""

    def __init__(
        self, program: Program, folder: Path, only: Sequence[ModuleName], scratch: Path
    ) -> None:
        self._program, self._only, self._scratch = program, only, scratch
        self._folder = RecipeFolder(folder, program, scratch)
        self.recorder = Recorder(scratch, only)

    def write_recipes(self) -> Iterator[Row]:
        """Write the recipes, and yield a row for each module that was worth one."""
        recorder, program = self.recorder, self._program.name
        if not recorder.modules:
            raise RecipeError(
                f"{program} calls no torch module, so there is nothing to record",
                fix="give it arguments with which it runs its model, as `model(x)`, in the process "
                "that it starts in",
            )
        if missing := [name for name in self._only if name not in recorder.modules]:
            raise RecipeError(
                f"{program} never calls `{missing[0]}`",
                fix=recorder.interceptor.advice_on(missing[0]),
            )
        if self._only:
            return (self._row(recorder.modules[name]) for name in self._only)
        return self._rows_under(None)

    def too_small(self) -> list[ModuleName]:
        """Return the outermost modules that take too little of the time to get a recipe."""
        outermost = [] if self._only else self.recorder.children_of(None)
        return [each.name for each in outermost if self.recorder.share_of(each) < SMALLEST_SHARE]

    def _rows_under(self, parent: RecordedModule | None) -> Iterator[Row]:
        for recorded in self.recorder.children_of(parent):
            if self.recorder.share_of(recorded) < SMALLEST_SHARE:
                return
            yield (row := self._row(recorded))
            if not row.recipes and not recorded.is_being_trained():
                progress.step(f"recording the submodules of {recorded.name}")
                with suppress(Exception), logs.python_silenced():  # The row says why calls fail.
                    self.recorder.record_children(recorded)
                yield from self._rows_under(recorded)

    def _row(self, recorded: RecordedModule) -> Row:
        shapes = len({each for group in recorded.groups.values() for each in group.seen})
        row = Row(recorded.name, self.recorder.share_of(recorded), recorded.calls, shapes)
        try:
            if recorded.is_being_trained():
                raise NeedsTorch("has weights that change, or is backpropagated through")
            with logs.python_silenced():
                variants = variants_of(recorded)
            self._write(recorded, variants, row)
        except NeedsTorch as obstacle:
            row.obstacle = str(obstacle)
        return row

    def _write(self, recorded: RecordedModule, variants: list[Variant], row: Row) -> None:
        """Write a recipe for each variant, or none if one of them cannot be exported."""
        ready = []
        for variant in variants:
            earlier = self._folder.earlier(recorded.name, variant)
            if earlier and earlier.is_edited:
                row.recipes.append(earlier.path)
                gap = earlier.uncovered(variant)
                detail = f", but {gap.what}; {gap.fix}" if gap else ""
                row.notes.append(f"{earlier.path} was edited, so it is left as it is{detail}")
                continue
            variant = earlier.merged_into(variant) if earlier else variant
            dimensions, error = self._exportable(recorded, variant)
            if error and not self._only:
                raise NeedsTorch(
                    f"cannot be exported. To get a recipe to work on, record with "
                    f"`--module {recorded.name}`\n{error}"
                )
            if error:
                row.notes.append(f"{recorded.name} will not build until this is fixed:\n{error}")
            ready.append((earlier, variant, dimensions))
        for earlier, variant, dimensions in ready:
            row.recipes.append(earlier.path if earlier else self._folder.new_path(recorded.name))
            self._folder.write(row.recipes[-1], recorded.name, variant, dimensions)

    def _exportable(
        self, recorded: RecordedModule, variant: Variant
    ) -> tuple[Dimensions, TrtbuildError | None]:
        """Return the first guess at the dimensions with which the module exports correctly.

        If there is none, return the first guess, and its error.
        """
        failures = []
        for dimensions in guesses(variant.dtypes, variant.seen):
            try:
                with progress.labelled(str(recorded.name)):
                    self._try_export(recorded, variant, dimensions)
                return dimensions, None
            except MachineError:
                raise
            except TrtbuildError as error:
                failures.append((dimensions, error))
        return failures[0]

    def _try_export(self, recorded: RecordedModule, variant: Variant, guess: Dimensions) -> None:
        keys = variant.recipe_keys(guess) | {
            "name": "trial",
            "verify": {"max_samples": _TRIAL_SAMPLES},
        }
        with (
            live_source.recipe_for(recorded.module, variant, keys) as recipe,
            frontends.open_source(settings := ExportSettings.of(recipe)) as source,
            tempfile.TemporaryDirectory(dir=self._scratch) as folder,
        ):
            whole_model.export(source, settings, Path(folder))


@contextmanager
def recording(
    program: Program, folder: Path, only: Sequence[ModuleName]
) -> Iterator[tuple[Recording, int]]:
    """Run the program, and yield its recording and its exit code."""
    writing.require_writable(folder, "the recipes' folder", FIX)
    with tempfile.TemporaryDirectory(prefix="trtbuild-") as scratch, as_main() as main:
        found = Recording(program, folder, only, Path(scratch))
        with found.recorder.installed():
            status = program.run(main)
        yield found, status
