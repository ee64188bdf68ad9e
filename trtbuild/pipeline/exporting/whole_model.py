"""Exports a model to one fp32 ONNX graph, and checks that graph against the original model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy import arithmetic
from trtbuild.accuracy.cases import save_cases
from trtbuild.accuracy.check import Checker
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import Mismatch
from trtbuild.diagnosis import replace_entries
from trtbuild.diagnosis.defects import refuse_defects
from trtbuild.diagnosis.runtime_errors import plain
from trtbuild.errors import ModelError, TrtbuildError, first_line, listed
from trtbuild.frontends.export_failure import FailedExport, explain
from trtbuild.frontends.onnx import OnnxSource
from trtbuild.frontends.source import CodeSource, Export, NotNeeded, Source
from trtbuild.frontends.wrapping.wrapped_source import WrappedSource
from trtbuild.graph.input_usage import with_guessed_kinds
from trtbuild.graph.io import files
from trtbuild.graph.sizes import shapes
from trtbuild.pipeline.reference import branch_checks, python_ops
from trtbuild.pipeline.reference.branch_checks import BranchChecks
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.pipeline.reference.source_runs import Reference
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.optimization import check_profiles, with_constants_fixed
from trtbuild.profiles.points import export_sizes
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import TensorSpec
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported, ExportedModel, ExportedPart

RANDOM_WARNING = "checked on random inputs, which is weak evidence; real `data` is better"


def export(source: Source, settings: ExportSettings, folder: Path) -> ExportedModel:
    """Export a model that becomes a single plan, because it has no `split` or `kv_cache`."""
    exported = export_model(source, settings, folder)
    return ExportedModel(
        parts={"": ExportedPart(exported=exported, profiles=settings.profiles, has_samples=False)}
    )


def export_model(source: Source, settings: ExportSettings, folder: Path) -> Exported:
    model = source.model if isinstance(source, WrappedSource) else source
    if isinstance(model, OnnxSource):
        refuse_defects(model.graph, model.origins)
    check_profiles(source.inputs, settings.profiles)
    known = with_kinds(source.inputs, settings.integer_bindings)
    known = with_guessed_kinds(model.graph, known) if isinstance(model, OnnxSource) else known
    reference = Reference(source, known, settings)
    if isinstance(source, WrappedSource) and not settings.split and reference.lacks_detections:
        source.shows_head = True
        reference = Reference(source, known, settings)
    return export_checked(source, reference, settings, folder)


def export_checked(
    source: Source, reference: Reference, settings: ExportSettings, folder: Path
) -> Exported:
    inputs = with_constants_fixed(source.inputs, settings.profiles)
    export, check, branches, rejected = _first_faithful(source, inputs, reference, settings, folder)
    branches.require_complete()
    files.save_with_external_data(export.graph, folder / SOURCE_GRAPH)
    save_cases(folder / CASES, reference.cases)
    warnings = [*source.warnings, *reference.warnings(), *rejected, *branches.warnings]
    warnings += _unused(export.graph)
    if reference.samples.is_random:
        warnings.append(RANDOM_WARNING)
    return Exported(
        inputs=tuple(reference.samples.inputs),
        origins=export.origins,
        exporter=export.exporter,
        control_flow=branches.converted,
        metadata=source.metadata,
        accuracy=(reference.check(), check),
        warnings=tuple(warnings),
    )


def _first_faithful(
    source: Source,
    inputs: Sequence[TensorSpec],
    reference: Reference,
    settings: ExportSettings,
    scratch: Path,
) -> tuple[Export, StageCheck, BranchChecks, list[str]]:
    """Try each ONNX exporter in turn, until one gives a graph that matches the original model.

    Returns that export, the result of its accuracy check, what that check did at the converted
    branches, and any warnings.
    """
    failures: list[FailedExport] = []
    example = reference.samples.example_at(export_sizes(settings.profiles))
    for name, attempt in source.exporters(inputs, example, scratch):
        progress.step(
            f"exporting with {name}" if isinstance(source, CodeSource) else "reading shapes"
        )
        export = None
        try:
            export = attempt()
            shapes.name_dimensions(export.graph, inputs)
            if export.exporter:
                reference.learn_kinds(export.graph)
            reference.complete(export.graph, export.origins)
            reference.add_branches(export.graph, export.branches)
            reference.require_fixed_ranks()
            branches = branch_checks.add_cases(reference, export.control_flow)
            check = _check(export, inputs, reference, settings)
        except NotNeeded:
            continue
        except (ModelError, Mismatch) as error:
            failures.append(FailedExport(name, error, export))
            continue
        if export.control_flow:  # The summary explains why control flow had to be converted.
            failures = []
        passed_over = (f"{f.name} was passed over: {plain(first_line(f.error))}" for f in failures)
        return export, check, branches, [*passed_over, *export.warnings]
    if not isinstance(source, CodeSource):
        raise failures[0].error
    progress.step("finding out why")
    reference.require_running(export_sizes(settings.profiles))
    refusal = explain(source, failures, reference.samples, settings.profiles)
    raise _with_replace_advice(refusal, settings) from failures[0].error


def _with_replace_advice(error: TrtbuildError, settings: ExportSettings) -> TrtbuildError:
    """Add to a failed export's error the replacements that were in effect, or one to start from.

    A report of blockers offers its own entries. This covers an error that has only a traceback.
    """
    if names := [f"`{name}`" for name in settings.model.replace]:
        error.what += f"\n  the export replaced {listed(names, 20)}; the reference did not"
    lines = re.findall(r"(?m)^\s+(\S.*?\.py:\d+): ", error.what)
    if error.fix and lines and (advice := replace_entries.advice_for(lines[-1])):
        error.fix += f"\n{advice}"
    return error


def _check(
    export: Export, inputs: Sequence[TensorSpec], reference: Reference, settings: ExportSettings
) -> StageCheck:
    if export.exporter is None and export.unwrapped is None:
        return StageCheck(stage="export", status="not run", note="the source is ONNX already")
    limits = Limits(arithmetic.of_source(export.graph), settings.criteria)
    if python_ops.cover_all_plugins(export):
        return python_ops.check(export, Checker(inputs, reference.cases, export.origins), limits)
    # A torch model gives a plugin's true outputs, which the graph's stand-in cannot match.
    unknown = plugins.reached(export.graph) if export.exporter else set()
    cases = [case.without(unknown) for case in reference.cases]
    if not any(case.expected for case in cases):
        ops = listed(plugins.ops(export.graph))
        note = f"every output depends on {ops}, which has no CPU implementation"
        return StageCheck(stage="export", status="not run", note=note)
    return Checker(inputs, cases, export.origins).check("export", export.graph, limits)


def _unused(graph: gs.Graph) -> list[str]:
    results = {tensor.name for tensor in graph.outputs}
    return [
        f"no output depends on the input `{tensor.name}`; it stays a binding of the plan"
        for tensor in graph.inputs
        if not tensor.outputs and tensor.name not in results
    ]
