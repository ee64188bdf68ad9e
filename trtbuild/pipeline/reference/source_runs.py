"""Runs the original model at every shape to be tested, to get the reference outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.allowances import SCORE_THRESHOLD
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.accuracy.verdict import Mismatch
from trtbuild.data import Arrays, state_values
from trtbuild.data.edge_cases import EDGE_CASES, OTHER_BRANCH, SCALE_GUESSES, make_edge_case
from trtbuild.data.fitting import Sample, batch_dimension, fit
from trtbuild.data.generated import generate
from trtbuild.data.samples import Samples
from trtbuild.data.selection import select
from trtbuild.diagnosis import runtime_errors
from trtbuild.errors import AccuracyError, ModelError, RecipeError, listed, suggest
from trtbuild.frontends.source import CodeSource, Source
from trtbuild.graph import cost, input_usage, origins, random_ops
from trtbuild.graph.input_usage import with_guessed_kinds
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace
from trtbuild.pipeline.reference.input_kinds import confirmed
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.pipeline.reference.shape_errors import shape_error
from trtbuild.pipeline.reference.state_steps import long_run, run_steps
from trtbuild.profiles.optimization import Sizes, corner, describe, holds
from trtbuild.profiles.points import (
    Point,
    check_points,
    edge_case_point,
    equal_points,
    largest_affordable,
    single_max_points,
)
from trtbuild.recipe.schema.model import Span
from trtbuild.recipe.schema.processing import BOXES, COUNT, SCORES
from trtbuild.records.accuracy import CaseCheck, StageCheck
from trtbuild.records.graph import TensorSpec

_SMALL_INPUT_ELEMENTS = 1 << 22
_MOST_EQUAL_SHAPES = 4
_MOST_SAMPLE_BYTES = 1 << 29  # This bounds the judged samples together with their outputs.
_EXTRA_SHAPE_COST = 1 / 8
"""A shape that only repeats rows which have already run gets this fraction of `max_gflops`."""
_WIDE_BINDINGS = (None, "int32", "int64")


class Reference:
    """Collects a model's test cases: sets of inputs, each with the original model's outputs."""

    def __init__(
        self, source: Source, inputs: Sequence[TensorSpec], settings: ExportSettings
    ) -> None:
        self.source, self.settings = source, settings
        self.profiles = settings.profiles or ({},)
        self._noise_warnings: list[str] = []
        self._start(inputs)

    @property
    def lacks_detections(self) -> bool:
        """Whether NMS finds no box clearly above its score threshold on any ordinary test input."""
        nms, usual = self.settings.postprocess.nms, (c for c in self.cases if not c.is_edge_case)
        if nms is None:
            return False
        return all(c.expected[SCORES].max() <= nms.score + SCORE_THRESHOLD.size for c in usual)

    def learn_kinds(self, graph: gs.Graph) -> None:
        """Rebuild the test cases if the ONNX graph reveals that an input is a mask or an index."""
        if (inputs := with_guessed_kinds(graph, self._guesses)) != self._guesses:
            self._start(inputs)

    def _start(self, inputs: Sequence[TensorSpec]) -> None:
        """Collect the test cases that can be run before the model is exported.

        The profiles' max shapes are left for `complete`, since estimating their cost needs the
        graph.
        """
        settings, self._guesses = self.settings, list(inputs)
        self.samples = samples = Samples(settings.data, inputs, settings.profiles)
        samples.inputs = confirmed(inputs, self.source, samples, settings.profiles)
        self.cases: list[Case] = []
        steps = self._steps()
        points = check_points(settings.profiles)
        self._maxima = [point for point in points if point.kind == "max"]
        for point in progress.track("running the model", [p for p in points if p.kind != "max"]):
            self._add(point)
        self.samples_read = None if samples.is_random else self._add_samples()
        self._refuse_full_detection_lists()
        self._add_edge_cases(
            [kind for kind in EDGE_CASES if kind not in SCALE_GUESSES], samples.inputs
        )
        self.cases += steps
        self._is_complete = False
        self._refuse_hidden_state()
        outputs = next((case.expected for case in self.cases if case.expected), {})
        if name := next(
            (each for each in settings.outputs_with_limits if each not in outputs), None
        ):
            raise RecipeError(
                f"the model has no output `{name}`",
                fix=suggest(name, outputs),
                key=("verify", "outputs", name),
            )

    def complete(self, graph: gs.Graph, where: origins.Origins) -> None:
        """Add the test cases that can be chosen only once the ONNX graph exists.

        The graph gives the cost of large shapes, such as the profiles' max, and shows how each
        input is used.
        """
        self._noise_warnings = _noise_warnings(graph, where)
        if self._is_complete:
            return
        for point in progress.track("running the model", self._maxima):
            self._add_max(point, graph, where)
        for index, profile in enumerate(self.profiles):
            seen = [c.point.sizes for c in self.cases if c.expected and c.point.profile == index]
            for point in equal_points(profile, index, seen)[:_MOST_EQUAL_SHAPES]:
                self._add_if_affordable(point, graph, _EXTRA_SHAPE_COST)
        if self.samples.is_random:
            bound = self.settings.integer_bindings
            unknown = input_usage.unconstrained_inputs(graph, self.samples.inputs)
            wide = [s for s in unknown if bound.get(s.name, bound.get(s.dtype)) in _WIDE_BINDINGS]
            self._add_edge_cases(SCALE_GUESSES, wide)
        steps = [case for case in self.cases if case.point.is_step]
        if self.settings.state and (
            run := long_run(self._answer, steps, self.samples.inputs, graph)
        ):
            self.cases.insert(list(map(id, self.cases)).index(id(steps[-1])) + 1, run)
        self._is_complete = True

    def _add_max(self, point: Point, graph: gs.Graph, where: origins.Origins) -> None:
        """Add test cases for a profile's max shape.

        If that shape is too expensive to run on a CPU, it is checked by shape inference only, and
        the largest affordable shapes are run instead.
        """
        profile, batch = self.profiles[point.profile], batch_dimension(self.samples.inputs)
        fewest_rows = {name: span.min for name, span in profile.items() if name == batch}
        one_row = Point("min batch", point.profile, point.sizes | fewest_rows)
        if self._add_if_affordable(point, graph):
            self._add_if_affordable(one_row, graph)
            return
        if mismatch := self._mismatch(graph, point.sizes):
            self._refuse_frozen_export(graph)
            reason = f"at {origins.describe(mismatch.node, where)}, {mismatch}"
            raise self._refusal(point, reason, lambda sizes: not self._mismatch(graph, sizes))
        if self._add_if_affordable(one_row, graph):
            is_cheap = partial(self._is_affordable, graph, fraction=_EXTRA_SHAPE_COST)
            sizes = largest_affordable(one_row.sizes, profile, is_cheap)
        else:
            others = {name: span for name, span in profile.items() if name != batch}
            sizes = fewest_rows | largest_affordable(
                corner(others, "min"), others, lambda s: self._is_affordable(graph, s | fewest_rows)
            )
        is_new = not any(
            all(case.point.sizes.get(name, 0) >= size for name, size in sizes.items())
            for case in self.cases
            if case.expected
        )
        largest = [Point("largest", point.profile, point.sizes | sizes)] if is_new else []
        for smaller in (*largest, *single_max_points(point, profile)):
            self._add_if_affordable(smaller, graph)
        self.cases.append(Case(point))

    def _add_if_affordable(self, point: Point, graph: gs.Graph, fraction: float = 1) -> bool:
        """Add a test case at this shape, unless it costs more than `fraction` of the CPU budget.

        Returns whether the shape is now tested, which includes having been run earlier.
        """
        usual = (
            c for c in self.cases if c.expected and not c.is_edge_case and c.point.kind != "sample"
        )
        if point.kind != "max" and any(case.point.sizes == point.sizes for case in usual):
            return True
        if is_affordable := self._is_affordable(graph, point.sizes, fraction):
            self._add(point)
        return is_affordable

    def add_branches(self, graph: gs.Graph, points: Sequence[Point]) -> None:
        """Add test cases at `points`: shapes where the model may take an untraced branch."""
        for point in progress.track("running the model", points):
            # Only a `branch` point is required. Any other is a larger shape on a path that has run.
            if not self._add_if_affordable(point, graph) and point.kind == "branch":
                raise RecipeError(
                    "the model may take another path through its code at "
                    f"{describe(point.sizes)}, where the plan might be wrong, but that shape "
                    "costs too much to check",
                    fix="raise `verify.max_gflops`, or keep the profile below that size",
                    key=("profiles", point.profile),
                )

    def add_other_branch(self, point: Point, inputs: Arrays) -> bool:
        """Add a test case that a search found, unless the model has no finite result for it."""
        try:
            self.source.run(inputs)  # On a GPU, a bad index would end all CUDA work.
            expected = self._answer(point, inputs)
        except (RunFailed, AccuracyError):
            return False
        if is_finite := all(np.isfinite(expected[name]).all() for name in self._finite_outputs()):
            self.cases.append(Case(replace(point, kind=OTHER_BRANCH), inputs, expected))
        return is_finite

    def require_fixed_ranks(self) -> None:
        first, *others = self.cases
        for case in others:
            for name in case.expected.keys() & first.expected.keys():
                if case.expected[name].ndim != first.expected[name].ndim:
                    one, other = (
                        f"{list(c.expected[name].shape)} at {c.point}" for c in (first, case)
                    )
                    raise ModelError(
                        f"output `{name}` is {one} but {other}, whereas a plan's outputs must "
                        "have a fixed rank",
                        fix="squeeze only axes that are always 1, or keep the profile above 1",
                        key=("profiles", case.point.profile),
                    )

    def require_running(self, sizes: Sizes) -> None:
        """Run the model at these sizes, and raise an error that names the dimension if it fails."""
        for index, profile in enumerate(self.profiles):
            if holds(profile, sizes):
                return self._add(Point("odd", index, sizes))
        return None

    def check(self) -> StageCheck:
        cases = (
            CaseCheck(**asdict(case.point), method="values" if case.expected else "shapes")
            for case in self.cases
        )
        note = self.source.note if isinstance(self.source, CodeSource) else ""
        return StageCheck(
            stage="source",
            status="passed",
            note=note,
            cases=tuple(cases),
            samples_read=self.samples_read,
        )

    def warnings(self) -> list[str]:
        answered = [case.expected for case in self.cases if case.expected]
        return self._noise_warnings + [
            f"output `{name}` is all zeros on every sample, so checking it shows little"
            for name in answered[0]
            if not any(outputs[name].any() for outputs in answered if name in outputs)
        ]

    def _steps(self) -> list[Case]:
        """Return test cases from consecutive calls of a stateful model, or [] if it has no state.

        The final state is saved, and the other test cases use it as their input state.
        """
        if not self.settings.state:
            return []
        try:
            steps = run_steps(self._answer, self.samples, self.profiles[0])
        except CannotLoad as error:
            raise _nothing_to_compare(error) from error
        except RunFailed as error:
            raise RecipeError(
                f"the model fails when its state is fed back: {error}", key=("state",)
            ) from error
        self.samples.reached = state_values.fed_back(self.samples.inputs, steps[-1].expected)
        return steps

    def _refuse_frozen_export(self, graph: gs.Graph) -> None:
        """Raise Mismatch if the ONNX graph is invalid at a shape that the torch model ran at.

        This means that the export has fixed a dynamic size, so the user's profile is not at fault.
        """
        if not isinstance(self.source, CodeSource):
            return
        for case in self.cases:
            if case.expected and (mismatch := self._mismatch(graph, case.point.sizes)):
                where = origins.describe(mismatch.node, {})
                raise Mismatch("export", case, f"it fails to run: at {where}, {mismatch}")

    def _refuse_hidden_state(self) -> None:
        answered = [case for case in self.cases if case.expected]
        if isinstance(self.source, CodeSource) and answered:
            case = min(answered, key=lambda each: sum(a.size for a in each.inputs.values()))
            other = self.samples.judging_at(case.point.sizes, seed=len(self.cases) + 1)
            with suppress(RunFailed):
                self.source.refuse_hidden_state([case.inputs, other])

    def _add(self, point: Point, sample: Arrays | None = None) -> None:
        seed = len(self.cases) + 1
        inputs = sample or self.samples.judging_at(point.sizes, seed)
        try:
            self.cases.append(Case(point, inputs, self._answer(point, inputs)))
        except CannotLoad as error:
            raise _nothing_to_compare(error) from error
        except (RunFailed, AccuracyError) as error:
            if not sample and (stand_in := self._stand_in(point)):
                self.cases.append(stand_in)
            elif isinstance(error, RunFailed):
                raise self._refusal(point, runtime_errors.plain(str(error)), self._runs) from error
            else:
                raise

    def _answer(self, point: Point, inputs: Arrays) -> Arrays:
        source = self.source
        expected = (
            source.reference(inputs) if isinstance(source, CodeSource) else source.run(inputs)
        )
        for name, values in expected.items():
            if values.dtype.kind not in "biu" and np.isnan(values).any():
                raise AccuracyError(
                    f"the source stage is wrong at {point}: the model's own `{name}` holds NaN",
                    fix="if the generated inputs are at fault, give them a `kind` or a `range` "
                    "under `inputs`, or set `data` to real samples",
                    key=("inputs",),
                )
        return expected

    def _stand_in(self, point: Point) -> Case | None:
        """Return a test case of random inputs, to replace a resized sample that the model rejects.

        Returns None if no sample was resized to reach `point`, or if the random inputs fail too.
        """
        samples = self.samples
        if samples.is_random or any(point.sizes == each.sizes for each in samples.held_out()):
            return None
        drawn = generate(samples.inputs, point.sizes, 0)
        free = (s.name for s in samples.inputs if "int" in s.dtype and not (s.kind or s.values))
        for inputs in (drawn, drawn | {name: np.zeros_like(drawn[name]) for name in free}):
            with suppress(RunFailed, AccuracyError):
                return Case(replace(point, kind="generated"), inputs, self._answer(point, inputs))
        return None

    def _add_samples(self) -> int:
        """Add the user's samples as test cases, up to `max_samples` and a memory limit.

        Returns how many samples there are in total, including any that were left out.
        """
        chosen, count = select(self.samples, self.settings.max_samples)
        first, positions, size = len(self.cases), [], 0
        for position, sample in progress.track("running the model", list(chosen.items())):
            if size <= _MOST_SAMPLE_BYTES and self._add_sample(sample):
                positions.append(position)
                size += sample.bytes + sum(v.nbytes for v in self.cases[-1].expected.values())
        self.cases[first:] = [self.cases[first + index] for index in np.argsort(positions)]
        return count

    def _add_sample(self, sample: Sample) -> bool:
        """Add a sample, first cropping or repeating it to the nearest shape inside a profile."""
        nearest = [
            {name: _nearest(span, sample.sizes.get(name, span.opt)) for name, span in each.items()}
            for each in self.profiles
        ]
        distances = [sum(abs(n.get(k, v) - v) for k, v in sample.sizes.items()) for n in nearest]
        index = int(np.argmin(distances))
        point = Point("sample", index, sample.sizes | nearest[index])
        if not distances[index]:
            self._add(point, sample.arrays)
            return True
        inputs = fit([sample], self.samples.inputs, point.sizes)
        try:
            self.cases.append(Case(point, inputs, self._answer(point, inputs)))
        except (RunFailed, AccuracyError):  # The model rejects the resized sample.
            return False
        return True

    def _refuse_full_detection_lists(self) -> None:
        if not self.settings.has_default_nms_limit:
            return
        lists = [case.expected for case in self.cases if case.point.kind == "sample"]
        if counts := [n for each in lists for n in each[COUNT].flat if n == each[BOXES].shape[1]]:
            raise RecipeError(
                f"{len(counts)} of your samples have at least {counts[0]} detections, which is "
                "the default `limit`, so the plan would drop the rest",
                fix=f"set a higher `limit`, such as `limit: {3 * counts[0]}`; or write "
                f"`limit: {counts[0]}` to accept losing the extra detections",
                key=("postprocess", "nms"),
            )

    def _add_edge_cases(self, kinds: Iterable[str], changed: Sequence[TensorSpec]) -> None:
        """Add a test case for each of these `kinds` of unusual values in the inputs `changed`.

        A case is skipped if the original model itself fails on it, or returns NaN or infinity.
        """
        if not any(case.expected and not case.is_edge_case for case in self.cases):
            return
        finite, batch = self._finite_outputs(), batch_dimension(self.samples.inputs)
        for kind in kinds:
            point = edge_case_point(
                self.settings.profiles, batch, rows=3 if kind == "unsorted" else 1
            )
            ordinary = self.samples.judging_at(point.sizes, seed=len(self.cases) + 1)
            if sample := make_edge_case(kind, ordinary, changed, point.sizes):
                with suppress(RunFailed, AccuracyError):
                    if kind in SCALE_GUESSES and any("int" in spec.dtype for spec in changed):
                        # On a GPU, an index past a table would end all CUDA work in this process.
                        self.source.run(sample)
                    expected = self._answer(point, sample)
                    if all(np.isfinite(expected.get(name, np.nan)).all() for name in finite):
                        self.cases.append(Case(replace(point, kind=kind), sample, expected))

    def _finite_outputs(self) -> list[str]:
        """Return the names of the outputs that hold no infinity on any ordinary input."""
        usual = [case.expected for case in self.cases if case.expected and not case.is_edge_case]
        return [n for n in usual[0] if all(np.isfinite(e.get(n, 0)).all() for e in usual)]

    def _runs(self, sizes: Sizes) -> bool:
        try:
            self.source.run(self.samples.judging_at(sizes, seed=0))
        except RunFailed:
            return False
        return True

    def _mismatch(self, graph: gs.Graph, sizes: Sizes) -> ShapeMismatch | None:
        try:
            Trace.of(graph, self.samples.inputs, sizes)
        except ShapeMismatch as error:
            return error
        return None

    def _is_affordable(self, graph: gs.Graph, sizes: Sizes, fraction: float = 1) -> bool:
        elements = sum(math.prod(spec.shape_at(sizes)) for spec in self.samples.inputs)
        try:
            trace = Trace.of(graph, self.samples.inputs, sizes)
        except ShapeMismatch:  # Only a run shows whether the model or its export is at fault.
            return elements <= _SMALL_INPUT_ELEMENTS * fraction
        most = self.settings.criteria.max_gflops
        return cost.fits_a_cpu(graph, trace, most, fraction)

    def _refusal(self, point: Point, reason: str, takes: Callable[[Sizes], bool]) -> RecipeError:
        working = [case.point.sizes for case in self.cases]
        return shape_error(point, self.profiles[point.profile], reason, working, takes)


def _noise_warnings(graph: gs.Graph, where: origins.Origins) -> list[str]:
    if not (outputs := random_ops.reached(graph)):
        return []
    nodes = listed((origins.describe(node, where) for node in random_ops.nodes(graph)), 3)
    return [
        f"the plan draws noise at {nodes}, with a generator that torch's seed does not control. "
        f"So the values of {listed(f'`{name}`' for name in sorted(outputs))} are checked only on "
        "the CPU, with fixed noise. A plan may draw the same noise on every call: to control it, "
        "pass the noise in as an input"
    ]


def _nearest(span: Span, size: int) -> int:
    """Round `size` down to one that the profile range `span` allows, or up to the range's min."""
    return span.min + (min(max(size, span.min), span.max) - span.min) // span.step * span.step


def _nothing_to_compare(error: CannotLoad) -> ModelError:
    return ModelError(
        f"this model cannot run on the CPU, so no result could be checked: {error}",
        fix="export it again with standard ONNX ops in a recent opset, or build from the torch "
        "model with `model.torch`",
        key=("model",),
    )
