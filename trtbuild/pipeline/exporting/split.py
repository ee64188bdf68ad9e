"""Exports a model as one graph, and cuts it into parts at the tensors that `split` names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases, save_cases
from trtbuild.accuracy.cpu.emulation import session_for_tensors
from trtbuild.data import Arrays
from trtbuild.data.edge_cases import FLAT, SCALE_GUESSES
from trtbuild.data.samples import Samples
from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.source import Source
from trtbuild.graph import splitting, walk
from trtbuild.graph.io import files
from trtbuild.graph.sizes import shapes
from trtbuild.pipeline.exporting.part_inputs import (
    MOST_SAMPLES,
    observed,
    restricted,
    write_samples,
)
from trtbuild.pipeline.exporting.whole_model import export_model
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.profiles.optimization import corner, holds, with_constants_fixed
from trtbuild.profiles.points import Point
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Bindings
from trtbuild.records.stages import CASES, SOURCE_GRAPH, SPLIT_PARTS, ExportedModel, ExportedPart

_KEY = ("split",)


def export(source: Source, settings: ExportSettings, folder: Path) -> ExportedModel:
    dimensions = _new_dimensions(source.inputs, settings)
    own = restricted(settings.profiles, source.inputs)
    whole = export_model(source, replace(settings, profiles=own), folder)
    graph = files.load(folder / SOURCE_GRAPH)
    for path in folder.glob(f"{SOURCE_GRAPH}*"):
        path.unlink()
    _require_sizes(graph, settings.split, dimensions)
    splitting.name_sizes(graph, dict(zip(settings.split, dimensions, strict=True)))
    found = dict(zip(SPLIT_PARTS, splitting.cuts_at(graph, dimensions), strict=False))
    run = session_for_tensors(graph, (name for cut in found.values() for name in cut.outputs))

    def with_intermediates(case: Case) -> Case:
        """Add to a test case the tensors that pass between the model's parts.

        The tensors named under `split` hold a size as their value, and those sizes are added too.
        """
        tensors = case.inputs | run(case.inputs)
        sizes = case.point.sizes | {name: _size(name, tensors) for name in dimensions}
        return Case(replace(case.point, sizes=sizes), tensors)

    answered = [case for case in load_cases(folder / CASES) if case.expected]
    seen = [with_intermediates(case) for case in progress.track("running the model", answered)]
    fits = [holds(settings.profiles[case.point.profile], case.point.sizes) for case in seen]
    warnings = (*whole.warnings, *_out_of_range(seen, fits, dimensions))
    # Rounding noise dominates on constant or extreme inputs, so the end-to-end check skips them.
    calls = [
        case for case in compress(answered, fits) if case.point.kind not in (*FLAT, *SCALE_GUESSES)
    ]
    save_cases(folder / CASES, calls)
    samples = Samples(settings.calibration_data or settings.data, whole.inputs, own)
    real = (
        with_intermediates(Case(Point("sample", 0, s.sizes), s.arrays))
        for s in samples.calibrating()
    )
    calibrating = (
        (c for c in seen if not c.is_edge_case) if samples.is_random else islice(real, MOST_SAMPLES)
    )
    write_samples(
        folder,
        {name: cut.inputs for name, cut in found.items()},
        (case.inputs for case in calibrating),
    )
    specs = {spec.name: spec for spec in whole.inputs}
    specs |= {n: TensorSpec(name=n, dtype="int64", shape=(), values=(n,)) for n in dimensions}
    shown, parts = [(case.point.sizes, case.inputs) for case in seen], {}
    for name, cut in found.items():
        inputs = tuple(specs.get(each) or observed(each, shown) for each in cut.inputs)
        profiles = restricted(settings.profiles, inputs)
        part = _typed(
            splitting.part_of(graph, cut), with_constants_fixed(inputs, profiles), seen[0].inputs
        )
        files.save_with_external_data(part, folder / name / SOURCE_GRAPH)
        save_cases(folder / name / CASES, list(_cases_of(cut, compress(seen, fits), profiles)))
        exported = whole.model_copy(update={"inputs": inputs, "accuracy": (), "warnings": ()})
        parts[name] = ExportedPart(exported=exported, profiles=profiles)
    bindings = Bindings(inputs=whole.inputs, outputs=tuple(map(shapes.spec_of, graph.outputs)))
    return ExportedModel(
        parts=parts, interface=bindings, accuracy=whole.accuracy, warnings=warnings
    )


def _typed(part: gs.Graph, inputs: Sequence[TensorSpec], example: Arrays) -> gs.Graph:
    for tensor, spec in zip(part.inputs, inputs, strict=True):
        tensor.dtype, tensor.shape = example[spec.name].dtype, list(spec.shape)
    shapes.infer_anew(part)
    for tensor in (each for each in part.outputs if each.shape is None):
        tensor.dtype, tensor.shape = example[tensor.name].dtype, [None] * example[tensor.name].ndim
    return part


def _new_dimensions(inputs: Sequence[TensorSpec], settings: ExportSettings) -> list[str]:
    """Return the profile dimensions that no input has, since the model computes their sizes.

    Each tensor in the recipe's `split` holds the size of one of them. Raises RecipeError if the
    counts differ.
    """
    old, count = restricted(settings.profiles or ({},), inputs)[0], len(settings.split)
    new = [name for name in (settings.profiles or ({},))[0] if name not in old]
    if len(new) != count or not all(each.keys() >= set(new) for each in settings.profiles):
        raise RecipeError(
            "each tensor in `split` needs a dimension of its own in every profile, but `split` "
            f"names {count} tensor(s), and the dimensions that no input uses are: "
            f"{listed(new) or 'none'}",
            fix="add one dimension per tensor, with the range of that tensor's value, such as "
            "`length: [1, 256, 2048]`",
            key=_KEY,
        )
    return new


def _require_sizes(graph: gs.Graph, names: Sequence[str], dimensions: Sequence[str]) -> None:
    made = {tensor.name: tensor for node in graph.nodes for tensor in node.outputs}
    for index, name in enumerate(names):
        if name not in made:
            raise RecipeError(
                f"no node of the model makes a tensor `{name}`",
                fix=f"{suggest(name, made)} Or build without `split`, and the error will show what "
                "to write",
                key=(*_KEY, index),
            )
        if any(isinstance(size, int) and size != 1 for size in made[name].shape or ()):
            raise RecipeError(
                f"`{name}` holds more than one number, so it cannot be a size",
                fix="build without `split`, and the error will show which tensor to name",
                key=(*_KEY, index),
            )
    taken = {tensor.name for tensor in walk.tensors(graph)}
    if name := next((each for each in dimensions if each in taken), ""):
        raise RecipeError(
            f"the model has a tensor named `{name}` already, so a dimension for `split` cannot "
            "have that name",
            fix="give that dimension another name under `profiles`",
            key=("profiles", 0, name),
        )


def _size(dimension: str, tensors: Arrays) -> int:
    if dimension not in tensors:
        raise RecipeError(
            f"no output depends on the `split` tensor that holds the size `{dimension}`", key=_KEY
        )
    return int(tensors[dimension])


def _out_of_range(
    seen: Sequence[Case], fits: Sequence[bool], names: Sequence[str]
) -> Iterator[str]:
    sizes = {name: [case.point.sizes[name] for case in seen] for name in names}
    reached = listed(f"`{name}` is {min(each)} to {max(each)}" for name, each in sizes.items())
    if not any(fits):
        raise RecipeError(
            f"no sample fits the profiles: across the samples, {reached}",
            fix="widen the profile's range to include those sizes",
            key=("profiles", 0, names[0]),
        )
    if not all(fits):
        count = f"{fits.count(False)} of {len(fits)} samples"
        yield f"{count} leave the profiles, and such calls will be refused: {reached}"


def _cases_of(
    cut: splitting.Cut, seen: Iterable[Case], profiles: Sequence[Profile]
) -> Iterator[Case]:
    """Yield the test cases for one graph of a split model, taken from runs of the whole model.

    Those runs may never reach a profile's max, so a shape-only case is added for each max.
    """
    for case in seen:
        sizes = {name: case.point.sizes[name] for name in profiles[0] if name in case.point.sizes}
        inputs, expected = (
            {n: case.inputs[n] for n in names} for names in (cut.inputs, cut.outputs)
        )
        yield Case(replace(case.point, sizes=corner(profiles[0], "opt") | sizes), inputs, expected)
    yield from (
        Case(Point("max", index, corner(each, "max"))) for index, each in enumerate(profiles)
    )
