"""Defines the result of one command on one recipe, from which every report is rendered."""

from __future__ import annotations

from pydantic import Field

from trtbuild.errors import TrtbuildError
from trtbuild.recipe import secrets
from trtbuild.records import Record, with_texts_changed
from trtbuild.records.manifest import Manifest
from trtbuild.records.package import Packaged
from trtbuild.writing import Protected


class ReportedError(Record):
    what: str
    where: str | None = None
    fix: str | None = None

    def __str__(self) -> str:
        return str(TrtbuildError(self.what, where=self.where, fix=self.fix))


class Outcome(Record):
    """The result of one command on one recipe. `--json` prints a list of these."""

    recipe: str
    name: str
    exit_code: int = 0
    seconds: float = 0
    stage_seconds: dict[str, float] = Field(default_factory=dict)
    """The wall time of each stage that was not cached. Stages may overlap, and so sum to more."""
    error: ReportedError | None = None
    result: Manifest | None = None
    trtexec: str | None = None
    """The trtexec command that builds the exported ONNX file. Only `export` sets this field."""
    packages: tuple[Packaged, ...] = ()
    used: tuple[Protected, ...] = Field(default=(), exclude=True)
    """The files that the command read or wrote, which a report must not overwrite."""

    @property
    def verdict(self) -> str:
        """The result in a few words, such as "failed", "exported" or "built, not run".

        It is "passed" only if the plan ran on a GPU and passed its accuracy check.
        """
        if self.error:
            return "failed"
        if self.result is None:
            return "valid"
        if self.packages:
            return "packaged"
        if any(c.stage == "engine" and c.status == "passed" for c in self.result.accuracy):
            return "passed"
        return "built, not run" if self.result.plans else "exported"

    def failed_by(self, error: TrtbuildError) -> Outcome:
        """Return a copy of this outcome that records `error`, with any secrets removed."""
        failure = ReportedError(what=error.what, where=error.where or self.recipe, fix=error.fix)
        failure = with_texts_changed(failure, secrets.hidden)
        return self.model_copy(update={"error": failure, "exit_code": error.exit_code})


def stage_times(outcome: Outcome) -> str:
    """Format a recipe's total time and the time of each stage, as in "9.0 s: export 2.1, ...".

    Stages whose results came from the cache are left out.
    """
    total, stages = f"{outcome.seconds:.1f} s", outcome.stage_seconds
    if not stages:
        return total
    each = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items())
    overlap = " (some at the same time)" if sum(stages.values()) > outcome.seconds else ""
    return f"{total}: {each}{overlap}"
