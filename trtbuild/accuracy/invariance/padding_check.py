"""Finds the dimensions along which inputs can be padded without changing the result."""

from __future__ import annotations

import math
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
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.data import Arrays
from trtbuild.data.edge_cases import make_edge_case
from trtbuild.data.fitting import Sample, fit, with_distinct_batch_items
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

_NOISE_SCALE = 4  # Noise is this much larger than the data, to expose a max over the padding.
Axes = dict[str, tuple[bool, ...]]
"""Maps each output to a flag for each axis, which is true if the axis grows with the padding."""


class _NotPaddable(Exception):
    """Raised, with the reason, when padding changes the result or cannot be checked."""


@dataclass(frozen=True)
class _Paddable:
    """What the test of one dimension has shown."""

    axes: Axes
    largest: int
    """The largest size that was shown to be safe."""
    needs_first_token: bool
    """Whether padding is safe only if the mask leaves every row's first token visible."""


def check_padding(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    cases: Sequence[Case],
    profiles: Sequence[Profile],
    dimensions: Sequence[str],
    max_gflops: float,
) -> Padding:
    """Test whether inputs can be padded along each of `dimensions` without changing the outputs.

    Return the dimensions that can be padded, and a reason for each of the others. Pass the graph
    from before its conversion to lower precision, so that rounding cannot hide a change.
    """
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
    largest: dict[str, int] = {}
    refused, needs_first_token = {}, set()
    for name in progress.track("checking that padding changes nothing", dimensions):
        try:
            for profile in (each for each in profiles if each[name].min < each[name].max):
                found = test.along(name, profile)
                axes[name], largest[name] = found.axes, max(found.largest, largest.get(name, 0))
                if found.needs_first_token:
                    needs_first_token.add(name)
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
        needs_first_token=tuple(name for name in axes if name in needs_first_token),
        largest={name: largest[name] for name in axes},
    )


@dataclass(frozen=True)
class _PaddingTest:
    graph: gs.Graph
    session: Session
    inputs: Sequence[TensorSpec]
    samples: Sequence[Sample]
    max_gflops: float

    def along(self, name: str, profile: Profile) -> _Paddable:
        """Test padding along `name`, and raise _NotPaddable if that changes the result.

        A small input is padded to the next size that the profile allows, and to the largest that a
        CPU can run. It is padded with noise as well as with the real padding value, which could
        pass by luck, as zeros do in a max over positive values.
        """
        self._require_paddable(name, profile)
        span, sizes = profile[name], small_sizes(profile)
        sizes[name] = min(sizes[name], span.max - span.step)
        given = with_distinct_batch_items(fit(self.samples, self.inputs, sizes), self.inputs, 1)
        case = self._case(given, sizes)
        larger = {sizes[name] + span.step, self._largest(name, sizes, profile)}
        found = [
            self._compare(case, name, sizes | {name: size}, is_noise=is_noise)
            for size in sorted(larger)
            for is_noise in (False, True)
        ]
        if any(each != found[0] for each in found):
            raise _NotPaddable("the output shapes do not grow consistently with this dimension")
        largest = max(larger)
        self._compare_edge_case("unpadded", case, name, largest)
        try:
            for kind in ("all masked", "left padded"):
                self._compare_edge_case(kind, case, name, largest)
        except _NotPaddable:
            # With a finite mask value, a query that sees no token attends to the padding too.
            # `Engine` can rule that out for a mask, by looking at its first column.
            if any(spec.kind == "lengths" for spec in self.inputs):
                raise
            # The test needs room to pad, so its input is a little shorter than `largest`.
            long = largest - span.step * math.ceil((largest - sizes[name]) / span.step / 8)
            self._compare_lone_token(sizes | {name: long}, name, largest)
            return _Paddable(found[0], long, needs_first_token=True)
        return _Paddable(found[0], largest, needs_first_token=False)

    def _compare_edge_case(self, kind: str, case: Case, name: str, size: int) -> None:
        sizes = case.point.sizes
        if masked := make_edge_case(kind, case.inputs, self.inputs, sizes):
            answer = self._run(masked, sizes)
            if not any(np.isnan(each).any() for each in answer.values()):
                edge = replace(case, inputs=masked, expected=answer)
                self._compare(edge, name, sizes | {name: size}, is_noise=False)

    def _compare_lone_token(self, sizes: Sizes, name: str, size: int) -> None:
        """Test a long input of which only the first token is visible.

        This fails if attention has a sliding window, so that the last queries cannot see it.
        """
        given = fit(self.samples, self.inputs, sizes)
        for spec in (each for each in self.inputs if each.kind in MASKS and each.shape):
            shape = given[spec.name].shape
            given[spec.name] = as_mask(spec, np.broadcast_to(np.arange(shape[-1]) == 0, shape))
        self._compare(self._case(given, sizes), name, sizes | {name: size}, is_noise=False)

    def _case(self, given: Arrays, sizes: Sizes) -> Case:
        case = Case(Point("padding", 0, sizes), given, self._run(given, sizes))
        return analyze_outputs(self.graph, [case])[0]

    def _require_paddable(self, name: str, profile: Profile) -> None:
        if ops := plugins.ops(self.graph):
            raise _NotPaddable(f"padding cannot be checked, as {listed(ops)} cannot run on a CPU")
        if random_ops.nodes(self.graph):
            raise _NotPaddable("the model draws noise")
        for spec in self.inputs:
            formulas = [text for text in spec.dimensions if text != name]
            if spec.fed_by:
                raise _NotPaddable(f"`{spec.name}` is state")
            if name in (spec.values or ()) or any(name in names_in(f, profile) for f in formulas):
                raise _NotPaddable(f"`{spec.name}` is computed from this dimension")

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
    """Return the value to pad an input with: "masked out" for a mask, otherwise any valid value."""
    if spec.kind in MASKS:
        return float(as_mask(spec, np.array(False)))
    if spec.kind == "lengths":
        return 1
    low, high = spec.range or (0, 1)
    return 0 if low <= 0 < high else low if "float" in spec.dtype else bounds_of(spec)[0]
