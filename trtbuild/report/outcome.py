"""How one command went for one recipe: an item of `--json`, and what every report is made of."""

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
    recipe: str
    name: str
    exit_code: int = 0
    seconds: float = 0
    error: ReportedError | None = None
    result: Manifest | None = None
    trtexec: str | None = None
    """From `export`: the command that builds its ONNX file."""
    packages: tuple[Packaged, ...] = ()
    used: tuple[Protected, ...] = Field(default=(), exclude=True)
    """The files read or written, perhaps in another process. No report may replace one."""

    @property
    def verdict(self) -> str:
        """Never "passed" unless the plan itself was run."""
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
        failure = ReportedError(what=error.what, where=error.where or self.recipe, fix=error.fix)
        failure = with_texts_changed(failure, secrets.hidden)
        return self.model_copy(update={"error": failure, "exit_code": error.exit_code})
