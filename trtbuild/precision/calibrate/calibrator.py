"""Runs samples through the fp32 graph to measure the ranges that a lower precision needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.check import Checker, Results
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.data import Arrays
from trtbuild.data.batches import batched
from trtbuild.data.edge_cases import SCALE_GUESSES, make_edge_case
from trtbuild.data.fitting import Sample, batch_dimension
from trtbuild.data.generated import generate
from trtbuild.data.samples import Samples
from trtbuild.errors import ModelError, RecipeError, listed
from trtbuild.graph import input_usage, walk
from trtbuild.graph.io import skeleton
from trtbuild.precision.calibrate import probes, rounding, smoothing
from trtbuild.precision.calibrate.ranges import KEY, Ranges
from trtbuild.precision.layers import Layer, has_qdq, quantizable
from trtbuild.precision.rewrite import masks, qdq
from trtbuild.precision.settings import CalibrationSettings
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import HELD_OUT_EVERY
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.precision import Calibrated

_MOST_SMOOTHING_RUNS = 128
_FIRST_SEED = 1000  # Checked cases use small seeds, so calibration gets different samples.


@dataclass(frozen=True)
class Calibrator:
    """Chooses the calibration samples, and computes tensor ranges and quantization data from them.

    That data is the SmoothQuant factors and the GPTQ-rounded weights.
    """

    settings: CalibrationSettings
    checker: Checker

    @property
    def source(self) -> Samples:
        settings = self.settings
        key = ("data",) if self._shares_data else ("calibration", "data")
        data = settings.calibration.data or settings.data
        return Samples(data, self.checker.inputs, settings.profiles, key)

    def samples(self, repeats: int = 1) -> Iterator[Sample]:
        """Yield the calibration samples. Random ones are drawn `repeats` times per shape."""
        source = self.source
        if source.is_random:
            usual = (c for c in self.checker.cases if c.expected and not c.is_edge_case)
            shapes = [case.point.sizes for case in usual] * repeats
            for seed, shape in enumerate(shapes, _FIRST_SEED):
                sizes = shape | self.settings.calibration.profile
                yield Sample("a random sample", generate(source.inputs, sizes, seed), sizes)
        else:
            yield from source.calibrating() if self._shares_data else source

    def calibrate(self, graph: gs.Graph) -> tuple[Ranges, Calibrated]:
        """Return the graph's ranges, and a summary of the calibration for the report."""
        latest = "a sample"

        def labelled() -> Iterator[Sample]:
            nonlocal latest
            for sample in self.samples(repeats=4 if self.settings.precision.is_quantized else 1):
                latest = sample.label
                yield sample

        def batches() -> Iterator[Arrays]:
            return batched(labelled(), self.checker.inputs, self.settings.calibration.profile)

        try:
            return self._calibrate(skeleton.copy(graph), batches)
        except CannotLoad as error:
            raise ModelError(
                f"{self.settings.precision} needs measured ranges, but the graph cannot run on a "
                f"CPU: {error}",
                fix="convert the ONNX file to the dtypes that you want yourself, and write "
                "`precision: fp32` so that they are left unchanged",
                key=("precision",),
            ) from error
        except RunFailed as error:
            raise RecipeError(
                f"the model fails on {latest}: {error}", key=self.source.key
            ) from error

    @property
    def can_calibrate_on_cases(self) -> bool:
        """Whether the test cases can double as calibration samples, which saves running both.

        This needs random data and a 16-bit precision, for which calibration only finds the tensors
        near overflow or underflow. Quantization scales are fitted to their samples, so they must be
        tested on different ones.
        """
        settings = self.settings
        is_plain = self._shares_data and not settings.calibration.profile
        has_steps = any(case.point.is_step for case in self.checker.cases)
        is_random = is_plain and self.source.is_random
        return is_random and not settings.precision.is_quantized and not has_steps

    def calibrate_on_cases(
        self, graph: gs.Graph, judge: Callable[[Results], StageCheck]
    ) -> tuple[Ranges, Calibrated, StageCheck]:
        """Run each test case once, to measure the ranges and to pass its outputs to `judge`."""
        graph = skeleton.copy(graph)
        outputs = [tensor.name for tensor in graph.outputs]
        meter = probes.RangeMeter(graph, masks.clamp(masks.find(graph)), outputs=outputs)

        def run(case: Case) -> Arrays:
            if not case.expected:
                return {}
            if not case.is_edge_case:
                return meter.add_sample(case.inputs)
            if case.point.kind not in SCALE_GUESSES:
                return meter.add_other(case.inputs)
            return meter.add_guess(case.inputs) if _is_large(case) else meter.skip(case.inputs)

        check = judge(Results(map(run, self.checker.cases), meter.runtime))
        for inputs in self._longest_guesses(graph):
            meter.add_guess(inputs)
        measured = meter.result()
        largest = {n: max(v, measured.elsewhere.get(n, 0)) for n, v in measured.largest.items()}
        ranges = Ranges(largest=largest, guessed=measured.guessed)
        return ranges, Calibrated(runs=measured.runs), check

    @property
    def checks_on_calibration_samples(self) -> bool:
        first = itertools.islice(self.source, HELD_OUT_EVERY)
        return self._shares_data and len(list(first)) < HELD_OUT_EVERY

    @property
    def _shares_data(self) -> bool:
        return self.settings.calibration.data in (None, self.settings.data)

    def _other_inputs(self) -> Iterator[Arrays]:
        """Yield the edge cases and held-out samples, to check that they do not overflow fp16.

        They have no effect on the quantization scales.
        """
        for case in self.checker.cases:
            if (case.is_edge_case or case.point.is_step) and case.point.kind not in SCALE_GUESSES:
                yield case.inputs
        judging = Samples(self.settings.data, self.checker.inputs, self.settings.profiles)
        if not judging.is_random:
            is_rest_calibrated = self._shares_data and not self.settings.calibration.profile
            yield from (
                each.arrays for each in (judging.judging() if is_rest_calibrated else judging)
            )

    def _guessed_inputs(self, graph: gs.Graph) -> Iterator[Arrays]:
        """Yield the test inputs with very large values, at their own shape and the longest tested.

        They stand in for real data when the recipe gives an input no `range`.
        """
        yield from (case.inputs for case in self.checker.cases if _is_large(case))
        yield from self._longest_guesses(graph)

    def _longest_guesses(self, graph: gs.Graph) -> Iterator[Arrays]:
        """Yield the test inputs with very large values again, at the longest tested shape."""
        cases, inputs = self.checker.cases, self.checker.inputs
        usual = [case for case in cases if case.expected and not case.is_edge_case]
        batch, unknown = (
            str(batch_dimension(inputs)),
            input_usage.unconstrained_inputs(graph, inputs),
        )
        longest = max(
            usual,
            key=lambda c: (
                math.prod(size for name, size in c.point.sizes.items() if name != batch),
                -c.point.sizes.get(batch, 0),
            ),
        )
        for case in filter(_is_large, cases):
            if (sizes := longest.point.sizes) != case.point.sizes:
                yield make_edge_case(case.point.kind, longest.inputs, unknown, sizes) or case.inputs

    def _calibrate(
        self, graph: gs.Graph, batches: Callable[[], Iterator[Arrays]]
    ) -> tuple[Ranges, Calibrated]:
        settings, options = self.settings, self.settings.calibration
        if settings.precision.is_quantized and has_qdq(graph):
            return Ranges(), Calibrated()
        masked = masks.clamp(masks.find(graph))
        layers = quantizable(graph, settings.precision) if settings.precision.is_quantized else []
        has_samples, weighted = settings.data is not None, layers
        # int4 quantizes only weights, so it needs no activation scales.
        if settings.precision == Precision.INT4:
            layers = []
        if weighted and not has_samples and not (layers and options.cache):
            raise RecipeError(
                f"{settings.precision} needs samples to calibrate on",
                fix="set `data` to real input samples, or write `data: random` if you only want "
                "to measure speed",
                key=("precision",),
            )
        cache = options.cache if layers else None
        ranges = Ranges.load(cache) if cache else Ranges()
        if layers and settings.precision == Precision.INT8 and not cache:
            first = itertools.islice(batches(), _MOST_SMOOTHING_RUNS)
            channels = probes.measure_channels(graph, layers, first)
            ranges.smoothing = smoothing.choose(graph, layers, channels)
        _require_channels(layers, ranges.smoothing)
        smoothing.apply(graph, layers, ranges.smoothing)
        _require_channels(layers, ranges.means)
        skips = [add.inputs[index].name for add, index in qdq.residual_inputs(layers)]
        wanted = dict.fromkeys([*(layer.data.name for layer in layers), *skips])
        missing = [name for name in wanted if name not in ranges.clip]
        if cache and len(missing) == len(wanted):
            raise RecipeError(
                f"{cache} has a range for none of the {len(wanted)} tensors to quantize: "
                f"the cache names {listed(ranges.clip, 3) or 'nothing'}, "
                f"but the graph needs {listed(wanted, 3)}",
                fix="build from the ONNX file that the cache was made for, or calibrate on `data`",
                key=KEY,
            )
        report = Calibrated(
            tensors=len(wanted),
            imported=len(wanted) - len(missing) if cache else None,
            smoothed=len(ranges.smoothing),
        )
        suited = [layer for layer in weighted if rounding.suits(layer, settings.precision)]
        if suited and options.rounding == "compensated" and not self.source.is_random:
            first = itertools.islice(batches(), _MOST_SMOOTHING_RUNS)
            ranges.codes = rounding.compensated(graph, suited, first, settings.precision)
            report = report.model_copy(update={"compensated": len(suited)})
        if ranges.largest and not (missing and has_samples):
            return ranges, report
        counted = missing if has_samples else []
        others = self._other_inputs(), self._guessed_inputs(graph)
        measured = probes.measure(graph, layers, counted, batches(), masked, *others)
        ranges.guessed = measured.guessed
        ranges.largest = measured.largest | ranges.largest
        ranges.means |= measured.means
        for name, histogram in measured.histograms.items():
            ranges.clip[name] = histogram.clip(ranges.largest[name], settings.precision, options)
        ranges.largest |= {n: max(v, ranges.largest[n]) for n, v in measured.elsewhere.items()}
        rectified = (node.outputs[0].name for node in graph.nodes if _is_rectified(node))
        ranges.lowest |= {name: 0.0 for name in rectified if name in measured.histograms}
        method = options.method if counted else None
        return ranges, report.model_copy(update={"runs": measured.runs, "method": method})


def _is_large(case: Case) -> bool:
    """Return whether a test case has very large values, made up for an input with no `range`."""
    return case.point.kind in SCALE_GUESSES and case.point.kind != "quiet"


def _is_rectified(node: gs.Node) -> bool:
    source = walk.producer(node.inputs[0]) if node.op == "MaxPool" else node
    return source is not None and source.op == "Relu"


def _require_channels(layers: list[Layer], table: Arrays) -> None:
    for layer in layers:
        if layer.data.name in table and len(table[layer.data.name]) != layer.channels:
            raise RecipeError(
                f"the calibration cache is for another model: `{layer.data.name}` has "
                f"{layer.channels} channels, not {len(table[layer.data.name])} as in the cache",
                key=KEY,
            )
