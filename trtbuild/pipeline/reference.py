"""Runs the source model at every shape to be checked. Its answers are the reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.check import Mismatch
from trtbuild.accuracy.session import CannotLoad, RunFailed
from trtbuild.data import Arrays, state
from trtbuild.data.fitting import batch_dimension
from trtbuild.data.generated import generate
from trtbuild.data.hard import HARD, hardened
from trtbuild.data.samples import Samples
from trtbuild.errors import AccuracyError, ModelError, RecipeError, listed, suggest
from trtbuild.frontends.source import Source, Traced
from trtbuild.graph import cost, origins
from trtbuild.graph.shapes import ShapeMismatch, Trace
from trtbuild.graph.uses import with_kinds_by_use
from trtbuild.pipeline.kinds import confirmed
from trtbuild.pipeline.steps import run_steps
from trtbuild.profiles.optimization import Sizes, corner, describe, holds
from trtbuild.profiles.points import Point, check_points, edges, hard_point
from trtbuild.recipe.model import Span
from trtbuild.recipe.settings import ExportSettings
from trtbuild.records.accuracy import CaseCheck, StageCheck
from trtbuild.records.graph import TensorSpec

_SMALL_INPUT = 1 << 22  # elements
_MOST_BRANCHES = 32
_LARGEST_STEP = 4096


class Reference:
    def __init__(
        self, source: Source, inputs: Sequence[TensorSpec], settings: ExportSettings
    ) -> None:
        self.source, self.settings = source, settings
        self.profiles = settings.profiles or ({},)
        self.unrunnable = ""
        self._unchecked: list[str] = []
        self._start(inputs)

    def learn_kinds(self, graph: gs.Graph) -> None:
        """Start again if the exported graph shows what an input means."""
        if (inputs := with_kinds_by_use(graph, self._guesses)) != self._guesses:
            self._start(inputs)

    def _start(self, inputs: Sequence[TensorSpec]) -> None:
        """Runs every shape but the max ones, whose cost only the graph can tell."""
        settings, self._guesses = self.settings, list(inputs)
        self.samples = samples = Samples(settings.data, inputs, settings.profiles)
        samples.inputs = confirmed(inputs, self.source, samples, settings.profiles)
        self.cases: list[Case] = []
        self._unfitted: list[str] = []
        steps = self._steps()
        points = check_points(settings.profiles)
        self._maxima = [point for point in points if point.kind == "max"]
        for point in progress.track("running the model", [p for p in points if p.kind != "max"]):
            self._add(point)
        for sample in samples.held_out()[: settings.samples_checked]:
            fits = (index for index, each in enumerate(self.profiles) if holds(each, sample.sizes))
            if (index := next(fits, None)) is not None:
                sizes = corner(self.profiles[index], "opt") | sample.sizes
                self._add(Point("sample", index, sizes), sample.arrays)
        self._add_hard_samples()
        self.cases += steps
        self._refuse_hidden_state()
        outputs = next((case.expected for case in self.cases if case.expected), {})
        for name in set(settings.outputs_with_limits) - outputs.keys() if outputs else ():
            raise RecipeError(
                f"the model has no output `{name}`",
                fix=suggest(name, outputs),
                key=("verify", "outputs", name),
            )

    def add_maxima(self, graph: gs.Graph, where: origins.Origins) -> None:
        """Run each max shape that a CPU can afford. Infer the others, and run their edges."""
        for point in progress.track("running the model", self._maxima):
            if self._is_affordable(graph, point.sizes):
                self._add(point)
                continue
            for edge in edges(point, self.profiles[point.profile]):
                if self._is_affordable(graph, edge.sizes):
                    self._add(edge)
            if mismatch := self._mismatch(graph, point.sizes):
                self._refuse_frozen_export(graph)
                reason = f"at {origins.describe(mismatch.node, where)}, {mismatch}"
                raise self._refusal(point, reason, lambda sizes: not self._mismatch(graph, sizes))
            self.cases.append(Case(point))
        self._maxima = []

    def add_branches(self, graph: gs.Graph, points: Sequence[Point]) -> None:
        """Run the shapes at which the model leaves the path that was traced."""
        added = 0
        for point in points:
            if any(case.expected and case.point.sizes == point.sizes for case in self.cases):
                continue
            if added < _MOST_BRANCHES and self._is_affordable(graph, point.sizes):
                self._add(point)
                added += 1
            else:
                self._unchecked.append(describe(point.sizes))

    def require_fixed_ranks(self) -> None:
        first, *others = self.cases
        for case in others:
            for name in case.expected.keys() & first.expected.keys():
                if case.expected[name].ndim != first.expected[name].ndim:
                    one, other = (
                        f"{list(c.expected[name].shape)} at {c.point}" for c in (first, case)
                    )
                    raise ModelError(
                        f"output `{name}` is {one} and {other}, and a plan's ranks are fixed",
                        fix="squeeze only axes that are always 1, or keep the profile above 1",
                        key=("profiles", case.point.profile),
                    )

    def require_running(self, sizes: Sizes) -> None:
        """Raises the error that names the dimension, if the model cannot take these sizes."""
        for index, profile in enumerate(self.profiles):
            if holds(profile, sizes):
                return self._add(Point("odd", index, sizes))
        return None

    def check(self) -> StageCheck:
        if self.unrunnable:
            return StageCheck(stage="source", status="not run", note=self.unrunnable)
        cases = (
            CaseCheck(**asdict(case.point), method="values" if case.expected else "shapes")
            for case in self.cases
        )
        note = self.source.note if isinstance(self.source, Traced) else ""
        return StageCheck(stage="source", status="passed", note=note, cases=tuple(cases))

    def warnings(self) -> list[str]:
        answered = [case.expected for case in self.cases if case.expected]
        warnings = [
            f"output `{name}` is all zeros on every sample, so checking it shows little"
            for name in (answered[0] if answered else ())
            if not any(outputs[name].any() for outputs in answered if name in outputs)
        ]
        if self.unrunnable:
            warnings.append(f"no value could be checked: {self.unrunnable}")
        if self._unfitted:
            warnings.append(
                f"no sample stays valid when cut or repeated to {listed(self._unfitted, 3)}, so "
                "values were not checked there; give samples of such shapes, or the inputs a `kind`"
            )
        if self._unchecked:
            shapes = listed((f"({sizes})" for sizes in dict.fromkeys(self._unchecked)), 3)
            warnings.append(f"the model may take another path at {shapes}, which was not checked")
        return warnings

    def _steps(self) -> list[Case]:
        """The other cases then start from the state that these reach, and not from zeros."""
        if not self.settings.state:
            return []
        try:
            steps = run_steps(self._answer, self.samples, self.profiles[0])
        except (CannotLoad, RunFailed) as error:
            raise RecipeError(
                f"the model fails when its state is fed back: {error}", key=("state",)
            ) from error
        self.samples.reached = state.fed_back(self.samples.inputs, steps[-1].expected)
        return steps

    def _refuse_frozen_export(self, graph: gs.Graph) -> None:
        """An export that fails at sizes where the model ran says nothing about the profile."""
        for case in self.cases if isinstance(self.source, Traced) else ():
            if case.expected and (mismatch := self._mismatch(graph, case.point.sizes)):
                raise Mismatch("export", case, f"it fails to run: {mismatch}")

    def _refuse_hidden_state(self) -> None:
        answered = [case for case in self.cases if case.expected]
        if isinstance(self.source, Traced) and answered:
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
            self.cases.append(Case(point, inputs))
            self.unrunnable = f"no CPU runs it: {error}"
        except (RunFailed, AccuracyError) as error:
            if not sample and (stand_in := self._stand_in(point)):
                self.cases.append(Case(point, stand_in))
                self._unfitted.append(str(point))
            elif isinstance(error, RunFailed):
                raise self._refusal(point, str(error), self._runs) from error
            else:
                raise

    def _answer(self, point: Point, inputs: Arrays) -> Arrays:
        source = self.source
        expected = source.reference(inputs) if isinstance(source, Traced) else source.run(inputs)
        for name, values in expected.items():
            if values.dtype.kind not in "biu" and np.isnan(values).any():
                raise AccuracyError(
                    f"the source stage is wrong at {point}: the model's own `{name}` holds NaN",
                    fix="if the inputs are at fault, give them a `kind` or a `range`, or give "
                    "real `data`",
                    key=("inputs",),
                )
        return expected

    def _stand_in(self, point: Point) -> Arrays | None:
        """Inputs that the model takes, if it was only fitting a sample that broke a rule."""
        samples = self.samples
        if samples.is_random or any(point.sizes == each.sizes for each in samples.held_out()):
            return None
        drawn = generate(samples.inputs, point.sizes, 0)
        free = (s.name for s in samples.inputs if "int" in s.dtype and not (s.kind or s.values))
        for inputs in (drawn, drawn | {name: np.zeros_like(drawn[name]) for name in free}):
            with suppress(RunFailed, AccuracyError):
                self._answer(point, inputs)
                return inputs
        return None

    def _add_hard_samples(self) -> None:
        """Those on which the model itself fails, or gives no finite result, are left out."""
        inputs, usual = self.samples.inputs, [c.expected for c in self.cases if c.expected]
        point = hard_point(self.settings.profiles, batch_dimension(inputs))
        finite = (
            [n for n in usual[0] if all(np.isfinite(e.get(n, 0)).all() for e in usual)]
            if usual
            else []
        )
        for kind in HARD if usual else ():
            ordinary = self.samples.judging_at(point.sizes, seed=len(self.cases) + 1)
            own = self.source.hard.get(kind)
            if sample := own(ordinary) if own else hardened(kind, ordinary, inputs, point.sizes):
                with suppress(RunFailed, AccuracyError):
                    expected = self._answer(point, sample)
                    if all(np.isfinite(expected.get(name, np.nan)).all() for name in finite):
                        self.cases.append(Case(replace(point, kind=kind), sample, expected))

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

    def _is_affordable(self, graph: gs.Graph, sizes: Sizes) -> bool:
        elements = sum(math.prod(spec.shape_at(sizes)) for spec in self.samples.inputs)
        try:
            trace = Trace.of(graph, self.samples.inputs, sizes)
        except ShapeMismatch:  # whether the model or its export is at fault, only a run shows
            return elements <= _SMALL_INPUT
        return cost.fits_a_cpu(graph, trace, self.settings.verify_before_lowering.max_gflops)

    def _refusal(self, point: Point, reason: str, takes: Callable[[Sizes], bool]) -> RecipeError:
        """Find the dimension at fault, by moving one at a time away from a shape that works."""
        profile = self.profiles[point.profile]
        working = [c.point.sizes for c in self.cases] or list(
            filter(takes, [corner(profile, "min")])
        )
        if not working:
            return RecipeError(
                f"the model fails at {point}: {reason}",
                fix="check the shape, dtype, range and kind of each input",
                key=("inputs",),
            )
        good = min(working, key=lambda sizes: math.prod(sizes.values()))
        moved = [name for name, size in point.sizes.items() if size != good[name]]
        guilty = [name for name in moved if not takes(good | {name: point.sizes[name]})] or moved
        if not guilty:
            return RecipeError(
                f"the model fails on other inputs at {point}: {reason}", key=("inputs",)
            )
        steps = [
            f"give `{name}` a `step: {step}`"
            for name in guilty
            if point.kind in ("odd", "branch")
            and (step := _step(profile[name], point.sizes[name], name, good, takes))
        ]
        fix = f"narrow the range of {' and '.join(guilty)} to what the model takes"
        if steps:
            fix = f"it takes only evenly spaced sizes, so {' and '.join(steps)}"
        return RecipeError(
            f"the model cannot take {describe({each: point.sizes[each] for each in guilty})} "
            f"({point.label}): {reason}",
            fix=fix,
            key=("profiles", point.profile, guilty[0]),
        )


def _step(span: Span, bad: int, name: str, good: Sizes, takes: Callable[[Sizes], bool]) -> int:
    """The smallest step that keeps opt and max, skips the bad size, and works. Or else 0."""
    common = math.gcd(span.opt - span.min, span.max - span.min)
    for step in range(2 * span.step, min(common, _LARGEST_STEP) + 1, span.step):
        trial = range(span.min, span.max + 1, step)[1:4]
        fits = common % step == 0 and (bad - span.min) % step
        if fits and all(takes(good | {name: size}) for size in trial):
            return step
    return 0
