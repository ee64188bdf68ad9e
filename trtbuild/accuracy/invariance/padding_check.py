"""Finds the dimensions along which a call can be padded with no change to its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy import arithmetic
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.detection import raw_head
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import interpreted
from trtbuild.accuracy.verdict import check_cases
from trtbuild.data import Arrays
from trtbuild.data.edge_cases import make_edge_case
from trtbuild.data.fitting import Sample, fit, with_distinct_rows
from trtbuild.data.generated import MASKS, as_mask, bounds_of, generate
from trtbuild.errors import listed
from trtbuild.graph import cost, random_ops
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace
from trtbuild.profiles.optimization import Sizes, describe
from trtbuild.profiles.points import Point, small_sizes
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.buckets import Padding
from trtbuild.records.graph import TensorSpec

_NOISE_SCALE = 4  # times a usual value, so that a maximum over the padding shows too
Axes = dict[str, tuple[bool, ...]]
"""By output, whether each of its axes grows with the dimension."""


class _NotPaddable(Exception):
    """Padding changes the result, or might. The text says how."""


def check_padding(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    cases: Sequence[Case],
    profiles: Sequence[Profile],
    dimensions: Sequence[str],
    max_gflops: float,
) -> Padding:
    """`graph` is the model before any lowering, so that rounding hides no change."""
    usual = [
        Sample("", c.inputs, c.point.sizes) for c in cases if c.expected and not c.is_edge_case
    ]
    try:
        if not usual:
            raise CannotLoad("the source gave no reference")
        test = _PaddingTest(graph, Session(emulated(graph)), inputs, usual[:1], max_gflops)
    except CannotLoad as error:
        return Padding(refused=dict.fromkeys(dimensions, f"it cannot be checked: {error}"))
    axes: dict[str, Axes] = {}
    refused = {}
    for name in progress.track("checking that padding changes nothing", dimensions):
        try:
            for profile in (each for each in profiles if each[name].min < each[name].max):
                axes[name] = test.along(name, profile)
        except _NotPaddable as reason:
            refused[name] = str(reason)
            axes.pop(name, None)
    return Padding(
        dimensions=tuple(axes),
        fills={spec.name: _padding_value(spec) for spec in inputs if axes.keys() & set(spec.shape)},
        output_axes={
            output: tuple(
                next((name for name in axes if axes[name][output][axis]), None)
                for axis in range(len(grows))
            )
            for output, grows in next(iter(axes.values()), {}).items()
            if not raw_head.among([output])
        },
        refused=refused,
    )


@dataclass(frozen=True)
class _PaddingTest:
    graph: gs.Graph
    session: Session
    inputs: Sequence[TensorSpec]
    samples: Sequence[Sample]
    max_gflops: float

    def along(self, name: str, profile: Profile) -> Axes:
        """Pads a small call by one step and then as far as a CPU can, with the fill and with noise.

        The fill alone could pass by luck, as zeros do under a maximum of positive values.
        """
        self._require_paddable(name, profile)
        span, sizes = profile[name], small_sizes(profile)
        sizes[name] = min(sizes[name], span.max - span.step)
        given = with_distinct_rows(fit(self.samples, self.inputs, sizes), self.inputs, 1)
        point = Point("padding", 0, sizes)
        (case,) = interpreted(self.graph, [Case(point, given, self._run(given, sizes))])
        larger = {sizes[name] + span.step, self._largest(name, sizes, profile)}
        found = [
            self._compare(case, name, sizes | {name: size}, is_noise=is_noise)
            for size in sorted(larger)
            for is_noise in (False, True)
        ]
        if any(each != found[0] for each in found):
            raise _NotPaddable("the shapes of the outputs do not follow it")
        # With a finite mask value, a row that is all masked attends to the padding too. A model
        # that looks at the mask's last column takes a left-padded call for a right-padded one.
        for kind in ("all masked", "left padded", "unpadded"):
            if masked := make_edge_case(kind, given, self.inputs, sizes):
                answer = self._run(masked, sizes)
                if not any(np.isnan(each).any() for each in answer.values()):
                    edge = replace(case, inputs=masked, expected=answer)
                    self._compare(edge, name, sizes | {name: max(larger)}, is_noise=False)
        return found[0]

    def _require_paddable(self, name: str, profile: Profile) -> None:
        if ops := plugins.ops(self.graph):
            raise _NotPaddable(f"no CPU runs {listed(ops)}, so it cannot be checked")
        if random_ops.nodes(self.graph):
            raise _NotPaddable("the model draws noise")
        for spec in self.inputs:
            formulas = [text for text in spec.dimensions if text != name]
            if spec.fed_by:
                raise _NotPaddable(f"`{spec.name}` is state")
            if name in (spec.values or ()) or any(name in names_in(f, profile) for f in formulas):
                raise _NotPaddable(f"`{spec.name}` is computed from it")

    def _largest(self, name: str, sizes: Sizes, profile: Profile) -> int:
        span = profile[name]
        steps = (span.max - sizes[name]) // span.step
        while steps > 1 and not self._fits_a_cpu(sizes | {name: sizes[name] + steps * span.step}):
            steps //= 2
        return sizes[name] + steps * span.step

    def _fits_a_cpu(self, sizes: Sizes) -> bool:
        try:
            trace = Trace.of(self.graph, self.inputs, sizes)
        except ShapeMismatch as error:
            raise _NotPaddable(f"the model cannot take {describe(sizes)}") from error
        return cost.fits_a_cpu(self.graph, trace, self.max_gflops)

    def _compare(self, case: Case, name: str, bucket: Sizes, *, is_noise: bool) -> Axes:
        original, grown = case.point.sizes[name], bucket[name]
        outputs = self._run(self._padded(case.inputs, bucket, is_noise=is_noise), bucket)
        axes, cut = {}, {}
        for output, expected in case.expected.items():
            pairs = list(zip(expected.shape, outputs[output].shape, strict=False))
            if any(one != other and (one, other) != (original, grown) for one, other in pairs):
                shapes = f"{list(expected.shape)} to {list(outputs[output].shape)}"
                raise _NotPaddable(f"from {original} to {grown}, `{output}` goes from {shapes}")
            axes[output] = tuple(one != other for one, other in pairs)
            cut[output] = outputs[output][tuple(map(slice, expected.shape))]
        limits = Limits(arithmetic.of_source(self.graph), Criteria())
        if failures := check_cases([case], [cut], limits).failures:
            first = failures[0]
            raise _NotPaddable(
                f"padded from {original} to {grown}, `{first.output}` {first.problem}"
            )
        return axes

    def _padded(self, given: Arrays, bucket: Sizes, *, is_noise: bool) -> Arrays:
        padded = generate(self.inputs, bucket, 2)
        for spec in self.inputs:
            values = padded[spec.name] = padded[spec.name].copy()
            if not is_noise or spec.kind in (*MASKS, "lengths"):
                values[...] = _padding_value(spec)
            elif "float" in spec.dtype and not (spec.range or spec.kind):
                values *= _NOISE_SCALE * max(np.abs(given[spec.name]).max(initial=0), 1) / 3
            values[tuple(map(slice, given[spec.name].shape))] = given[spec.name]
        return padded

    def _run(self, inputs: Arrays, sizes: Sizes) -> Arrays:
        try:
            return self.session(inputs)
        except RunFailed as error:
            raise _NotPaddable(f"the model fails at {describe(sizes)}: {error}") from error


def _padding_value(spec: TensorSpec) -> float:
    """A mask hides the padding, and every other input gets a value that it may hold."""
    if spec.kind in MASKS:
        return float(as_mask(spec, np.array(False)))
    if spec.kind == "lengths":
        return 1
    low, high = spec.range or (0, 1)
    return 0 if low <= 0 < high else low if "float" in spec.dtype else bounds_of(spec)[0]
