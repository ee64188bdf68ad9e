"""Builds the single error that is shown when every exporter has failed or given a wrong graph."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.accuracy.verdict import Mismatch
from trtbuild.data.samples import Samples
from trtbuild.diagnosis import runtime_errors
from trtbuild.diagnosis.report import Blocker, report
from trtbuild.errors import AccuracyError, ModelError, TrtbuildError
from trtbuild.frontends.source import CodeSource, Export, ExportBlocked
from trtbuild.profiles.optimization import overall_bounds
from trtbuild.profiles.points import export_sizes
from trtbuild.recipe.schema.model import Profile


@dataclass(frozen=True)
class FailedExport:
    """Holds one exporter's error, and its graph if it produced one."""

    name: str
    error: TrtbuildError
    export: Export | None


def explain(
    source: CodeSource,
    failures: Sequence[FailedExport],
    samples: Samples,
    profiles: Sequence[Profile],
) -> TrtbuildError:
    """Diagnose why every ONNX exporter failed, and return the most specific error to raise.

    If possible, the error names the lines of the model that cannot be exported, or else the first
    tensor that the exported graph gets wrong.
    """
    traced = export_sizes(profiles)
    mismatches = [f.error.case for f in failures if isinstance(f.error, Mismatch)]
    changes = [(name, size) for name, ends in overall_bounds(profiles).items() for size in ends]
    changes += [change for case in mismatches for change in case.point.sizes.items()]
    resized = [
        (name, samples.example_at(traced | {name: size}))
        for name, size in dict.fromkeys(changes)
        if size != traced[name]
    ]
    messages = (f"{f.name}: {runtime_errors.plain(f.error.what)}" for f in failures)
    notes = [textwrap.indent(message, "  ").lstrip() for message in messages]
    # If an export converted control flow, the others failed on that flow and explain nothing.
    failures = [f for f in failures if f.export and f.export.control_flow][-1:] or failures
    known = [
        each for f in failures if isinstance(f.error, ExportBlocked) for each in f.error.blockers
    ]
    found = source.blockers(samples.example_at(traced), resized)
    if mismatches:  # An op that TensorRT may reject does not explain a wrong result.
        found = [each for each in found if not each.is_unproven]
    if blockers := found or known:
        brief = [note.splitlines()[0] for note in notes]
        return ModelError(report("this model cannot be exported", blockers, brief), key=("model",))
    subject = "no export computes what the model does"
    for failure in failures:
        if blocker := _wrong_step(source, failure):
            return AccuracyError(report(subject, [blocker], notes), key=("model",))
    return (AccuracyError if mismatches else ModelError)(
        "\n  ".join([subject, *notes]),
        fix="-v shows the exporters' full messages",
        key=("model",),
    )


def _wrong_step(source: CodeSource, failure: FailedExport) -> Blocker | None:
    """Return the step of the model at which an exported graph fails to run, or first goes wrong."""
    export, error = failure.export, failure.error
    if export is None or not isinstance(error, Mismatch):
        return None
    failing = runtime_errors.failing_node(error.what, str(error.case.point), export.origins)
    return failing or source.first_mismatch(export, error.case.inputs)
