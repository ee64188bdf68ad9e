"""Estimates how much rounding alone changes a model's outputs, so that checks can allow for it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.tensors.quantities import finite
from trtbuild.data import Array, Arrays
from trtbuild.data.arrays import largest_magnitude
from trtbuild.graph import cost, input_usage, walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.recipe.precision import Precision

_RUNS = 3
_JITTER = {
    Precision.FP32: 2.0**-22,
    Precision.TF32: 2.0**-10,
    Precision.FP16: 2.0**-10,
    Precision.BF16: 2.0**-7,
}
_SUMS = (
    *cost.MATMULS_AND_CONVS,
    "AveragePool",
    "GlobalAveragePool",
    "ReduceMean",
    "ReduceSum",
    "Resize",
)
# This error is added for each term of a sum, since equal terms all round the same way.
_DRIFT = 2.0**-27
_STRENGTH = "jitter/strength"
_DROWNING = 0.1  # An element is drowned if noise may move it by this fraction of its value.
_UNAMPLIFIED = 1e-4  # Noise below this fraction of the inputs' scale needs no amplification.


class RoundingNoise:
    """Reruns a graph with small random perturbations, and measures how far each output moves."""

    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph

    def of_inputs(self, inputs: Arrays, names: Collection[str]) -> Arrays:
        """Return how far each output element moves when the inputs get fp32 rounding noise."""
        rng = np.random.default_rng(0)

        def run(strength: float) -> Arrays:
            # Leave integer values unchanged, so that masks stay valid.
            moved = {
                name: np.where(v == np.round(v), v, _jittered(v, strength, rng))
                for name, v in inputs.items()
            }
            return self._plain(moved)

        return _movement(run, _JITTER[Precision.FP32], names)

    def of_sums(self, inputs: Arrays, names: Collection[str], precision: Precision) -> Arrays:
        """Return how far each output element moves when every sum is rounded to `precision`.

        On a blank or constant input, a normalization amplifies this rounding error. Exact zeros
        stay zero, so a graph that has lost an epsilon still fails the check.
        """
        rng = np.random.default_rng(0)

        def run(strength: float) -> Arrays:
            moved = {
                name: _jittered(v, strength, rng) if v.size and v.min() == v.max() != 1 else v
                for name, v in inputs.items()
            }
            return self._jittered_sums(moved | {_STRENGTH: np.array(strength)})

        return _movement(run, _JITTER[precision], names)

    def of_arithmetic(self, inputs: Arrays, names: Collection[str], precision: Precision) -> Arrays:
        """Return how far each output element moves when sums and elementwise ops are rounded.

        A model may amplify rounding on inputs far from its training scale. Overflow and underflow
        are not simulated, so they still fail the check.
        """

        def run(strength: float) -> Arrays:
            return self._jittered_arithmetic(inputs | {_STRENGTH: np.array(strength)})

        return _movement(run, _JITTER.get(precision, _JITTER[Precision.FP16]), names)

    @cached_property
    def _plain(self) -> Session:
        return Session(emulated(self._graph))

    @cached_property
    def _jittered_sums(self) -> Session:
        return self._jittering_session(_SUMS)

    @cached_property
    def _jittered_arithmetic(self) -> Session:
        return self._jittering_session((*_SUMS, "Add", "Div", "Mul", "Sub"))

    def _jittering_session(self, ops: Collection[str]) -> Session:
        graph = skeleton.copy(emulated(self._graph))
        graph.inputs.append(strength := gs.Variable(_STRENGTH, np.float32, []))
        _add_noise(graph, ops, strength)
        return Session(graph)


def is_drowned(expected: Array, reach: Array, inputs: Arrays) -> bool:
    """Return whether noise of up to `reach` hides most of an output, so that any result would pass.

    An output that is zero apart from rounding, such as a LayerNorm's mean, does not count: a result
    must still be that small to pass.
    """
    scale = max([1, *(largest_magnitude(v) for v in inputs.values() if v.dtype.kind == "f")])
    sizes = np.abs(finite(expected))
    hidden = reach > np.maximum(_DROWNING * sizes, _UNAMPLIFIED * scale)
    return bool(2 * np.count_nonzero(hidden & (sizes > 0)) > np.count_nonzero(sizes))


def with_noisy_sums(graph: gs.Graph, strength: float) -> gs.Graph:
    """Return a copy of an fp32 graph in which each sum is off by up to the fraction `strength`."""
    graph = skeleton.copy(graph)
    _add_noise(graph, _SUMS, gs.Constant(_STRENGTH, np.array(strength, np.float32)))
    return graph


def _add_noise(graph: gs.Graph, ops: Collection[str], strength: gs.Tensor) -> None:
    """Add noise to the results of `ops`, and to the inputs of normalizations."""
    # Sizes and grids that are computed in floats do not depend on the inputs' values.
    varying = input_usage.dependents(graph, graph.inputs)
    for seed, node in enumerate([n for n in graph.nodes if id(n.outputs[0]) in varying]):
        op = Ops(graph, f"{node.name}/jitter")
        if node.op in ops and walk.is_dtype(result := node.outputs[0], np.float32):
            node.outputs[0] = exact = gs.Variable(f"{result.name}/exact", np.float32)
            op.replace(result, _add_jitter(op, exact, strength, seed))
        elif node.op.endswith("Normalization") and walk.is_dtype(node.inputs[0], np.float32):
            drift = op.Mul(op.Sign(strength), op.Mul(_term_count(op, node), np.float32(_DRIFT)))
            node.inputs[0] = _add_jitter(op, node.inputs[0], op.Add(strength, drift), seed)
    walk.tidy(graph)


def _term_count(op: Ops, norm: gs.Node) -> gs.Tensor:
    """Add nodes that count how many values a normalization averages over, or 0 for batch norm."""
    if norm.op == "BatchNormalization":
        return op.constant(0, np.float32)
    is_spatial = norm.op in ("InstanceNormalization", "GroupNormalization")
    rows = op.Flatten(norm.inputs[0], axis=2 if is_spatial else norm.attrs.get("axis", -1))
    return op.cast(op.Gather(op.Shape(rows), np.int64(1)), np.float32)


def _add_jitter(op: Ops, tensor: gs.Tensor, strength: gs.Tensor, seed: int) -> gs.Tensor:
    draws = op.RandomUniformLike(tensor, low=-1.0, high=1.0, seed=float(seed))
    return op.Mul(tensor, op.Add(op.Mul(draws, strength), np.float32(1)))


def _jittered(values: Array, strength: float, rng: np.random.Generator) -> Array:
    # The source reads float64 exactly, so narrowing it is a real error and not noise.
    if values.dtype.kind != "f" or values.dtype == np.float64:
        return values
    return np.asarray(values * (1 + rng.uniform(-strength, strength, values.shape)))


def _movement(run: Callable[[float], Arrays], strength: float, names: Collection[str]) -> Arrays:
    noise: Arrays = {}
    with suppress(CannotLoad, RunFailed):
        baseline = run(0)
        for _ in range(_RUNS):
            moved = run(strength)
            for name in moved.keys() & names:
                if moved[name].shape == baseline[name].shape:
                    step = np.nan_to_num(np.abs(finite(moved[name]) - finite(baseline[name])))
                    noise[name] = np.maximum(step, noise.get(name, 0))
    return {name: _with_floor(steps) for name, steps in noise.items()}


def _with_floor(noise: Array) -> Array:
    """Raise each element's noise estimate to a minimum, since a few runs can underestimate it.

    The minimum is the smallest of the mean noise overall and in the element's row, column, etc.
    """
    if not noise.size or not noise.ndim:
        return noise
    axes = [axis for axis, size in enumerate(noise.shape) if size > 1]
    slices = [noise.mean(tuple(set(axes) - {a}), keepdims=True) for a in axes if len(axes) > 1]
    return np.maximum(noise, reduce(np.minimum, slices, noise.mean()))
