"""Measures tensor statistics over a stream of samples, in constant memory.

The reductions are added to the graph as nodes, so each activation is freed right after its layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.data import Array, Arrays
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.precision.calibrate.clipping import Histogram
from trtbuild.precision.layers import Layer

_SAME_RANGE = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_HUGE = float(np.finfo(np.float32).max)
_MOST_COUNTED = 1 << 20  # A histogram takes about this many elements of a tensor in each run.


@dataclass
class Channels:
    """Holds the per-channel statistics of one layer's input."""

    largest: Array
    mean: Array
    variance: Array
    count: float
    """How many values of each channel were seen."""


@dataclass
class Measured:
    """Holds the results of `measure`. Each table is keyed by tensor name."""

    runs: int = 0
    largest: dict[str, float] = field(default_factory=dict)
    elsewhere: dict[str, float] = field(default_factory=dict)
    """The largest finite magnitude on the inputs that are not calibration samples."""
    guessed: dict[str, float] = field(default_factory=dict)
    """The largest finite magnitude on the inputs whose scale is only a guess."""
    means: Arrays = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))


def measure_channels(
    graph: gs.Graph, layers: Sequence[Layer], samples: Iterable[Arrays]
) -> dict[str, Channels]:
    """Return the per-channel statistics of each layer's input, by tensor name."""
    probes = _Probes(graph, "measuring channels")
    readers = {layer.data.name: layer for layer in layers}
    for tensor, op in probes.following(readers):
        rows, axes = _by_channel(op, tensor, readers[tensor.name])
        high, low, mean = (
            op.node(kind, rows, axes=axes, keepdims=0)
            for kind in ("ReduceMax", "ReduceMin", "ReduceMean")
        )
        square = op.ReduceMean(op.Mul(rows, rows), axes=axes, keepdims=0)
        probes.add(tensor, largest=op.Max(high, op.Neg(low)), mean=mean, square=square)
        probes.add(tensor, size=op.cast(op.Size(tensor), np.float32))
    totals: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(()))
    for found, _ in map(probes.run, samples):
        for key, values in found.items():
            join = np.maximum if key[1] == "largest" else np.add
            totals[key] = join(totals[key], np.nan_to_num(values, posinf=0, neginf=0))

    def channels(name: str) -> Channels:
        mean, square = (totals[name, kind] / probes.runs for kind in ("mean", "square"))
        count = float(totals[name, "size"]) / len(mean)
        return Channels(totals[name, "largest"], mean, np.abs(square - mean**2), count)

    return {name: channels(name) for name in readers}


def measure(
    graph: gs.Graph,
    layers: Sequence[Layer],
    counted: Collection[str],
    samples: Iterable[Arrays],
    masked: Collection[str],
    others: Iterable[Arrays] = (),
    guesses: Iterable[Arrays] = (),
) -> Measured:
    """Measure the graph's tensor ranges on three sets of inputs, and record each set separately.

    `samples` are the calibration samples. `others` are only checked for overflow. `guesses` are
    large made-up values for inputs with no `range`. See `RangeMeter` for the other arguments.
    """
    meter = RangeMeter(graph, masked, layers, counted)
    for sample in samples:
        meter.add_sample(sample)
    for inputs in others:
        meter.add_other(inputs)
    for inputs in guesses:
        meter.add_guess(inputs)
    return meter.result()


class RangeMeter:
    """Measures the largest magnitude of every fp32 tensor, and histograms of those in `counted`.

    The inputs of `layers` also get channel means. Infinities in `masked` tensors are ignored.
    Each method that takes inputs runs the graph once, and returns the outputs named in `outputs`.
    """

    def __init__(
        self,
        graph: gs.Graph,
        masked: Collection[str],
        layers: Sequence[Layer] = (),
        counted: Collection[str] = (),
        outputs: Collection[str] = (),
    ) -> None:
        self._probes = probes = _Probes(graph, "measuring ranges", outputs)
        self._measured = Measured()
        self._aliases = {
            node.outputs[0].name: node.inputs[0].name
            for node in graph.nodes
            if node.op in _SAME_RANGE
        }
        readers = {layer.data.name: layer for layer in layers if layer.data.name in counted}
        floats = {t.name for t in walk.tensors(graph) if walk.is_dtype(t, np.float32)}
        for tensor, op in probes.following(floats - self._aliases.keys() | set(counted)):
            seen = op.Where(op.IsInf(tensor), 0.0, tensor) if tensor.name in masked else tensor
            high, low = op.ReduceMax(seen, keepdims=0), op.ReduceMin(seen, keepdims=0)
            probes.add(tensor, largest=op.Max(high, op.Neg(low)))
            if tensor.name in readers:
                rows, axes = _by_channel(op, tensor, readers[tensor.name])
                probes.add(tensor, mean=op.ReduceMean(rows, axes=axes, keepdims=0))
            if tensor.name in counted:
                probes.add(tensor, values=_thinned(op, tensor))

    @property
    def runtime(self) -> str:
        return self._probes.session.runtime

    def add_sample(self, inputs: Arrays) -> Arrays:
        """Measure a calibration sample."""
        measured, (found, outputs) = self._measured, self._probes.run(inputs)
        measured.runs += 1
        for (name, kind), values in found.items():
            if kind == "largest":
                value = min(_HUGE, float(values))  # NaN counts as huge.
                measured.largest[name] = max(measured.largest.get(name, 0.0), value)
            elif kind == "mean":
                mean = measured.means.get(name, np.zeros(()))
                step = np.nan_to_num(values, posinf=0, neginf=0) - mean
                measured.means[name] = mean + step / measured.runs
            else:
                measured.histograms[name].add(values)
        return outputs

    def add_other(self, inputs: Arrays) -> Arrays:
        """Record ranges on inputs that must not overflow, but do not set quantization scales."""
        return self._add_to(self._measured.elsewhere, inputs)

    def add_guess(self, inputs: Arrays) -> Arrays:
        """Record the ranges on large made-up values, used when an input has no `range`."""
        return self._add_to(self._measured.guessed, inputs)

    def skip(self, inputs: Arrays) -> Arrays:
        """Run the graph and return its outputs, without recording any ranges."""
        return self._add_to({}, inputs)

    def result(self) -> Measured:
        measured = self._measured
        for table in (measured.largest, measured.elsewhere, measured.guessed):
            for name, source in self._aliases.items():
                if source in table:
                    table[name] = table[source]
        return measured

    def _add_to(self, table: dict[str, float], inputs: Arrays) -> Arrays:
        found, outputs = self._probes.run(inputs)
        for (name, kind), values in found.items():
            if kind == "largest" and np.isfinite(values):
                table[name] = max(table.get(name, 0.0), float(values))
        return outputs


class _Probes:
    """Builds and runs a copy of a graph whose outputs are statistics of its tensors."""

    def __init__(self, graph: gs.Graph, activity: str, outputs: Collection[str] = ()) -> None:
        self.graph, self.runs, self._activity = skeleton.copy(graph), 0, activity
        self._outputs = [tensor for tensor in self.graph.outputs if tensor.name in outputs]
        self.results: dict[tuple[str, str], gs.Tensor] = {}

    def following(self, names: Collection[str]) -> Iterator[tuple[gs.Tensor, Ops]]:
        """Yield each named tensor, with a builder that inserts nodes right after its producer."""
        nodes, self.graph.nodes = self.graph.nodes, []
        for node in (None, *nodes):
            if node:
                self.graph.nodes.append(node)
            for tensor in node.outputs if node else self.graph.inputs:
                if tensor.name in names:
                    yield tensor, Ops(self.graph, f"{tensor.name}/probe")

    def add(self, tensor: gs.Tensor, **results: gs.Tensor) -> None:
        for kind, result in results.items():
            result.dtype = np.dtype(np.float32)
            self.results[tensor.name, kind] = result

    def run(self, sample: Arrays) -> tuple[dict[tuple[str, str], Array], Arrays]:
        """Return the statistics by tensor name and kind, and the outputs that were asked for."""
        if not self.results and not self._outputs:
            return {}, {}
        progress.step(self._activity, self.runs)
        self.runs += 1
        found = self.session(sample)
        statistics = {key: found[result.name] for key, result in self.results.items()}
        return statistics, {tensor.name: found[tensor.name] for tensor in self._outputs}

    @cached_property
    def session(self) -> Session:
        self.graph.outputs = [*self.results.values(), *self._outputs]
        walk.tidy(self.graph)
        return Session(emulated(self.graph))


def _by_channel(op: Ops, tensor: gs.Tensor, layer: Layer) -> tuple[gs.Tensor, list[int]]:
    """Return a view of a layer's input, and the axes to reduce to get one value per channel."""
    if layer.is_convolution:
        return tensor, [0, *range(2, layer.weight.ndim)]
    return op.Reshape(tensor, [-1, layer.channels]), [0]


def _thinned(op: Ops, tensor: gs.Tensor) -> gs.Tensor:
    """Add nodes that subsample a large tensor. The stride is prime, to reach all channels."""
    size, step = op.Reshape(op.Size(tensor), [1]), np.array([1])
    for factor, prime in ((1, 11), (16, 101), (128, 1009)):
        step = op.Where(op.Greater(size, factor * _MOST_COUNTED), np.array([prime]), step)
    return op.Slice(op.Reshape(tensor, [-1]), np.array([0]), size, np.array([0]), step)
