"""Runs one command over several recipes. One that fails does not stop the rest."""

from __future__ import annotations

import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from rich.console import Console

from trtbuild.errors import ModelError, RecipeError, TrtbuildError, first_line
from trtbuild.recipe import Recipe, load_recipes
from trtbuild.recipe.document import parse_value
from trtbuild.records import Record
from trtbuild.report import terminal

R = TypeVar("R", bound=Record)


@dataclass
class Outcome(Generic[R]):
    recipe: Path
    name: str
    result: R | None = None
    error: TrtbuildError | None = None

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else 0

    def as_json(self) -> dict[str, Any]:
        error = self.error
        return {
            "recipe": str(self.recipe),
            "name": self.name,
            "exit_code": self.exit_code,
            "error": error and {"what": error.what, "where": error.where, "fix": error.fix},
            "result": self.result and self.result.model_dump(mode="json"),
        }


@dataclass
class Batch:
    paths: Sequence[Path]
    out: Path
    settings: Sequence[str]
    cache_dir: Path | None
    as_json: bool
    verbose: bool
    quiet: bool
    stdout: Console = field(default_factory=terminal.console)
    stderr: Console = field(default_factory=lambda: terminal.console(stderr=True))

    def run(self, work: Callable[[Recipe], R], show: Callable[[Console, R], None]) -> NoReturn:
        if self.verbose:
            logging.getLogger("trtbuild").addHandler(logging.StreamHandler())
            logging.getLogger("trtbuild").setLevel(logging.INFO)
        outcomes: list[Outcome[R]] = []
        for outcome in self._outcomes(work):
            outcomes.append(outcome)
            if outcome.error:
                terminal.print_error(self.stderr, outcome.error)
            elif outcome.result and not (self.quiet or self.as_json):
                show(self.stdout, outcome.result)
        if self.as_json:
            print(json.dumps([outcome.as_json() for outcome in outcomes], indent=2))
        sys.exit(max(outcome.exit_code for outcome in outcomes))

    def _outcomes(self, work: Callable[[Recipe], R]) -> Iterator[Outcome[R]]:
        owners: dict[str, Path] = {}
        for path in self.paths:
            recipes: list[Recipe] = []
            unread: Outcome[R] = Outcome(path, path.stem)
            with self._catching(unread):
                recipes = load_recipes(path, self._overrides())
            if unread.error:
                yield unread
            for recipe in recipes:
                outcome: Outcome[R] = Outcome(path, recipe.name)
                shown = (
                    nullcontext()
                    if self.quiet
                    else terminal.showing_progress(self.stderr, recipe.name)
                )
                with self._catching(outcome), redirect_stdout(sys.stderr), shown:
                    if owners.setdefault(recipe.name, path) != path:
                        raise RecipeError(
                            f"{owners[recipe.name]} is also named `{recipe.name}`",
                            where=str(path),
                            fix="give each its own `name`, so that their files stay apart",
                        )
                    outcome.result = work(recipe)
                yield outcome

    def _overrides(self) -> dict[str, Any]:
        overrides = {}
        for setting in self.settings:
            key, equals, value = setting.partition("=")
            if not equals:
                raise RecipeError(f"`--set {setting}` has no value", fix="write --set KEY=VALUE")
            overrides[key.strip()] = parse_value(value, f"--set {key}")
        return overrides

    @contextmanager
    def _catching(self, outcome: Outcome[R]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.verbose:
                traceback.print_exc()
            if not isinstance(error, TrtbuildError):
                error = ModelError(
                    f"trtbuild failed unexpectedly: {type(error).__name__}: {first_line(error)}",
                    fix="this is a bug; run again with -v, and report the traceback",
                )
            error.where = error.where or str(outcome.recipe)
            outcome.error = error
