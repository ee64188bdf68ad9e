"""Runs one command over several recipes. One that fails does not stop the rest."""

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

from trtbuild import progress
from trtbuild.commands.reports import prepare, writing
from trtbuild.commands.tasks import Action, Task, explaining, gather, sparing_each_other
from trtbuild.pipeline.overwriting import Read, files_read, files_written, refuse_overwriting
from trtbuild.pipeline.publishing import sources_of
from trtbuild.report import terminal
from trtbuild.report.outcome import Outcome


@dataclass
class Batch:
    """Its fields are the options that the commands on recipes share."""

    paths: Sequence[Path]
    out: Path
    settings: Sequence[str]
    only: Sequence[str]
    jobs: int
    list_only: bool
    junit: Path | None
    markdown: Path | None
    html: Path | None
    as_json: bool
    verbose: bool
    quiet: bool
    stdout: Console = field(default_factory=terminal.console)
    stderr: Console = field(default_factory=lambda: terminal.console(stderr=True))

    def run(self, command: str, action: Action, plan: Path | None) -> int:
        """Gives the exit code. `plan` is the one that `--plan` names."""
        writes = command in ("export", "build")
        found = gather(self.paths, self.out, self.settings, self.only)
        if writes and not self.list_only:
            found = sparing_each_other(found, plan=command == "build")
        outcomes = {i: each for i, each in enumerate(found) if isinstance(each, Outcome)}
        tasks = {i: each for i, each in enumerate(found) if isinstance(each, Task)}
        for outcome in outcomes.values():
            terminal.print_error(self.stderr, outcome.error)
        if self.list_only:
            self._list(list(tasks.values()))
            return max((outcome.exit_code for outcome in outcomes.values()), default=0)
        for path in self._reports().values():  # fail now, rather than after an hour's building
            prepare(path)
        self._spare(_files_used(self.paths, tasks.values(), plan))
        places = list(tasks)
        with closing(self._perform(list(tasks.values()), action)) as finishing:
            for index, outcome in finishing:
                outcomes[places[index]] = outcome
                self._show(outcome, tasks[places[index]].out if writes else None)
        self._conclude([outcomes[index] for index in sorted(outcomes)])
        return max(outcome.exit_code for outcome in outcomes.values())

    def _list(self, tasks: Sequence[Task]) -> None:
        if not self.as_json:
            sys.stdout.writelines(f"{task.recipe.name}\n" for task in tasks)
            return
        keys = ("name", "target", "precision")
        rows = [{"recipe": str(t.path)} | {k: getattr(t.recipe, k) for k in keys} for t in tasks]
        print(json.dumps(rows))  # on one line, as a CI system's variable must be

    def _perform(self, tasks: list[Task], action: Action) -> Generator[tuple[int, Outcome]]:
        bars = terminal.Bars(self.stderr, hidden=self.quiet)
        if self.verbose:
            terminal.show_logs()
        must_isolate = len(tasks) > 1 and any(task.recipe.runs_python for task in tasks)
        if min(self.jobs, len(tasks)) <= 1 and not must_isolate:
            for index, task in enumerate(tasks):
                with bars, progress.listening(partial(bars.show, task.recipe.name)):
                    outcome = task.perform(action, verbose=self.verbose)
                    bars.remove(outcome.name)
                yield index, outcome
            return

        from trtbuild.commands.workers import in_parallel

        finishing = in_parallel(tasks, action, self.jobs, bars.show, verbose=self.verbose)
        with bars, closing(finishing):
            for index, outcome in finishing:
                bars.remove(outcome.name)
                with bars.paused():
                    yield index, outcome

    def _show(self, outcome: Outcome, out: Path | None) -> None:
        if outcome.error:
            is_plain = Path(outcome.recipe).stem == outcome.name
            terminal.print_error(self.stderr, outcome.error, None if is_plain else outcome.name)
        elif not (self.quiet or self.as_json):
            terminal.print_outcome(self.stdout, outcome, out, verbose=self.verbose)

    def _conclude(self, outcomes: Sequence[Outcome]) -> None:
        if self.as_json:
            print(json.dumps([outcome.model_dump(mode="json") for outcome in outcomes], indent=2))
        elif len(outcomes) > 1 and not self.quiet:
            counts = Counter(outcome.verdict for outcome in outcomes)
            tally = "; ".join(f"{count} {verdict}" for verdict, count in counts.items())
            self.stdout.print(f"{len(outcomes)} recipes: {tally}")
        results = (outcome.result for outcome in outcomes if outcome.result)
        self._spare(sources_of(path for result in results for path in result.sources))
        for kind, path in self._reports().items():
            with explaining(verbose=self.verbose), writing(path):
                text = import_module(f"trtbuild.report.{kind}").render(outcomes)
                path.write_text(text, encoding="utf-8", errors="replace")

    def _reports(self) -> dict[str, Path]:
        """By the module of `trtbuild.report` that renders each."""
        asked = {"junit": self.junit, "markdown": self.markdown, "html": self.html}
        return {kind: path for kind, path in asked.items() if path}

    def _spare(self, reads: Iterable[Read]) -> None:
        refuse_overwriting(self._reports().values(), reads, "give the report a file of its own")


def _files_used(paths: Sequence[Path], tasks: Iterable[Task], plan: Path | None) -> Iterator[Read]:
    yield from (Read(path, "named on the command line") for path in (*paths, plan) if path)
    for task in tasks:
        yield from files_read(task.recipe)
        recipe, out = task.recipe, task.out
        weights, timing_cache = out / f"{recipe.name}.onnx.data", recipe.builder.timing_cache
        for path in filter(None, [*files_written(recipe, out, plan=True), weights, timing_cache]):
            yield Read(path, f"a file of the build `{recipe.name}`")
