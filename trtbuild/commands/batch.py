"""Runs one command over several recipes, and continues after a recipe fails."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path

from rich.console import Console

from trtbuild import progress, writing
from trtbuild.cache.folder_labels import FolderLabels
from trtbuild.commands import report_files
from trtbuild.commands.tasks import (
    Action,
    RecipeTask,
    collect_tasks,
    error_boundary,
    reject_overwriting_tasks,
)
from trtbuild.pipeline.artifacts.overwriting import files_read
from trtbuild.pipeline.artifacts.publishing import files_of_build
from trtbuild.report import terminal
from trtbuild.report.outcome import Outcome
from trtbuild.writing import Protected


@dataclass
class Batch:
    """One run of a command over recipes. Its fields are the CLI options that all commands share."""

    paths: Sequence[Path]
    out: Path
    settings: Sequence[str]
    only: Sequence[str]
    jobs: int
    list_only: bool
    cache_dir: Path | None
    junit: Path | None
    markdown: Path | None
    html: Path | None
    as_json: bool
    verbose: bool
    quiet: bool
    stdout: Console = field(default_factory=terminal.console)
    stderr: Console = field(default_factory=lambda: terminal.console(stderr=True))

    @writing.guarded()
    def run(self, command: str, action: Action, named: Sequence[Path]) -> int:
        """Run `action` on each recipe, and return the exit code.

        `named` lists the paths given to options such as `--plan` and `--labels`. They are protected
        from being overwritten by anything that the command writes.
        """
        writes = command in ("export", "build")
        found = collect_tasks(
            self.paths, self.out, self.settings, self.only, FolderLabels(self.cache_dir)
        )
        if writes and not self.list_only:
            found = reject_overwriting_tasks(found, plan=command == "build")
        outcomes = {i: each for i, each in enumerate(found) if isinstance(each, Outcome)}
        tasks = {i: each for i, each in enumerate(found) if isinstance(each, RecipeTask)}
        for outcome in outcomes.values():
            terminal.print_error(self.stderr, outcome.error)
        if self.list_only:
            self._list(list(tasks.values()))
            return max((outcome.exit_code for outcome in outcomes.values()), default=0)
        used = partial(_files_used, [*self.paths, *named], list(tasks.values()))
        writing.protect(used)
        outputs = (
            file for task in tasks.values() for file in files_of_build(task.recipe, task.out)
        )
        report_files.prepare(list(self._reports().values()), outputs)
        positions = list(tasks)
        with closing(self._perform(list(tasks.values()), action)) as results:
            for index, outcome in results:
                outcomes[positions[index]] = outcome
                self._show(outcome, tasks[positions[index]].out if writes else None)
        self._conclude([outcomes[index] for index in sorted(outcomes)])
        return max(outcome.exit_code for outcome in outcomes.values())

    def _list(self, tasks: Sequence[RecipeTask]) -> None:
        if not self.as_json:
            sys.stdout.writelines(f"{task.recipe.name}\n" for task in tasks)
            return
        keys = ("name", "target", "precision")
        rows = [{"recipe": str(t.path)} | {k: getattr(t.recipe, k) for k in keys} for t in tasks]
        print(json.dumps(rows))  # One line, so that CI can store it in a variable.

    def _perform(self, tasks: list[RecipeTask], action: Action) -> Generator[tuple[int, Outcome]]:
        """Run `action` on each task, and yield the task's index and outcome as it finishes.

        With several tasks, child processes are used if `-j` is above 1, or if any recipe runs the
        user's Python code.
        """
        bars = terminal.ProgressBars(self.stderr, hidden=self.quiet)
        must_isolate = len(tasks) > 1 and any(task.recipe.runs_python for task in tasks)
        if min(self.jobs, len(tasks)) <= 1 and not must_isolate:
            for index, task in enumerate(tasks):
                with bars, progress.listening(partial(bars.show, task.recipe.name)):
                    outcome = task.perform(action, verbose=self.verbose)
                    bars.remove(outcome.name)
                yield index, outcome
            return

        from trtbuild.commands.parallel import in_parallel

        results = in_parallel(tasks, action, self.jobs, bars.show, verbose=self.verbose)
        with bars, closing(results):
            for index, outcome in results:
                bars.remove(outcome.name)
                with bars.paused():
                    yield index, outcome

    def _show(self, outcome: Outcome, out: Path | None) -> None:
        if outcome.error:
            is_named_as_file = Path(outcome.recipe).stem == outcome.name
            terminal.print_error(
                self.stderr, outcome.error, None if is_named_as_file else outcome.name
            )
        elif not (self.quiet or self.as_json):
            terminal.print_outcome(self.stdout, outcome, out, verbose=self.verbose)

    def _conclude(self, outcomes: Sequence[Outcome]) -> None:
        """Print the totals or the JSON, and write the report files."""
        if self.as_json:
            print(json.dumps([outcome.model_dump(mode="json") for outcome in outcomes], indent=2))
        elif len(outcomes) > 1 and not self.quiet:
            counts = Counter(outcome.verdict for outcome in outcomes)
            tally = "; ".join(f"{count} {verdict}" for verdict, count in counts.items())
            self.stdout.print(f"{len(outcomes)} recipes: {tally}")
        writing.protect(lambda: (file for outcome in outcomes for file in outcome.used))
        for kind, path in self._reports().items():
            with error_boundary(verbose=self.verbose):
                renderer = import_module(f"trtbuild.report.{kind}")
                report_files.write(path, renderer.render(outcomes))

    def _reports(self) -> dict[str, Path]:
        """Map each requested report format ("junit", "markdown" or "html") to its output path.

        A format's name is also the name of the module in `trtbuild.report` that renders it.
        """
        asked = {"junit": self.junit, "markdown": self.markdown, "html": self.html}
        return {kind: path for kind, path in asked.items() if path}


def _files_used(paths: Sequence[Path], tasks: Iterable[RecipeTask]) -> Iterator[Protected]:
    yield from (Protected(path, "named on the command line") for path in paths)
    for task in tasks:
        yield from files_read(task.recipe)
        yield from files_of_build(task.recipe, task.out)
