"""Adjusts the reference outputs to break near ties in scores as the graph under test broke them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.accuracy.tensors.quantities import finite
from trtbuild.accuracy.ties import ranked_lists, selection_ops
from trtbuild.accuracy.ties.selection_ops import NMS, PEAKS, PERTURBATIONS, SelectionOp
from trtbuild.data import Array, Arrays
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.recipe.precision import Precision


class PerturbableGraph:
    """Runs a graph with offsets added to the scores that its ArgMax, TopK and similar ops read.

    The results include those scores and the choices made, as well as the graph's outputs.
    """

    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph
        self.selections = selection_ops.find(graph)
        self._zero_offsets: Arrays = {}

    def __call__(self, inputs: Arrays, offsets: Arrays | None = None) -> Arrays:
        return self._session(inputs | self._zero_offsets | (offsets or {}))

    @cached_property
    def _session(self) -> Session:
        graph = skeleton.copy(self._graph)
        tensors = {tensor.name: tensor for tensor in walk.tensors(graph)}
        for selection in self.selections:
            node, scores = tensors[selection.choice].inputs[0], tensors[selection.scores]
            op = Ops(graph, f"{selection.choice}/perturbed")
            places = {"scores": [t is scores for t in node.inputs].index(True)}
            if node.op == NMS and walk.optional(node, 3):
                places["overlap"] = 3
            pool = selection_ops.pool_of(node)
            if not walk.is_float(scores):  # Integer scores are exact, so they get no offset.
                places = {}
            for role, place in places.items():
                offset = gs.Variable(f"{selection.choice}/{role}", node.inputs[place].dtype)
                graph.inputs.append(offset)
                self._zero_offsets[offset.name] = np.zeros(())
                node.inputs[place] = op.Add(node.inputs[place], offset)
                node.inputs[place].shape = None
            if pool and places:  # The pool must see the same scores as the comparison.
                pool.inputs[0] = op.Reshape(node.inputs[places["scores"]], op.Shape(pool.inputs[0]))
            # The offset must change TopK's order, but not the values that it returns.
            if node.op == "TopK" and graph.opset >= 11:
                values, node.outputs[0] = node.outputs[0], gs.Variable(f"{op.stem}/values")
                op.replace(values, op.GatherElements(scores, node.outputs[1], axis=selection.axis))
            shown = (selection.scores, selection.threshold, selection.choice)
            names = {tensor.name for tensor in graph.outputs}
            graph.outputs += [
                tensors[name] for name in dict.fromkeys(shown) if name and name not in names
            ]
        walk.tidy(graph)
        return Session(emulated(graph))


@dataclass
class Ties:
    """Finds the nearly tied scores of one test case, and adjusts the reference for them."""

    perturbable: PerturbableGraph
    inputs: Arrays
    precision: Precision
    tolerance: float
    _widths: dict[SelectionOp, Array] = field(default_factory=dict)

    def resolve(self, actual: Arrays, expected: Arrays) -> Arrays:
        """Return the expected outputs, with near ties in scores broken as they are in `actual`.

        Only outputs that depend on an ArgMax, TopK, NMS, threshold or rounding op are returned.
        """
        result: Arrays = {}
        for selection in self.perturbable.selections:
            if selection.picks_entries:
                names = sorted((selection.outputs & expected.keys()) - result.keys())
                result |= self._resolve_entries(selection, names, actual, expected)
        for selection in self.perturbable.selections:
            are_indices = selection.picks and selection.op != NMS
            for name in selection.results & expected.keys():
                if are_indices and actual[name].shape == expected[name].shape:
                    result[name] = self._resolve_indices(selection, actual[name], expected[name])
        others = {
            name for each in self.perturbable.selections for name in each.outputs
        } - result.keys()
        for name in others & expected.keys():
            result[name] = self._resolve_values(name, actual[name], expected[name])
        return result

    @cached_property
    def _base(self) -> Arrays:
        return self.perturbable(self.inputs)

    @cached_property
    def _runs(self) -> list[Arrays]:
        runs = [self._base]
        for kind in PERTURBATIONS:
            offsets: Arrays = {}
            for each in self.perturbable.selections:
                offset = each.perturbation(kind, self._base, self._widths_of(each))
                if offset is not None and offset.any():
                    offsets[f"{each.choice}/scores"] = offset
                if each.op == NMS and kind in ("up", "down"):
                    step = self.tolerance if kind == "up" else -self.tolerance
                    offsets[f"{each.choice}/overlap"] = np.array(step)
            # A perturbed selection may change the shape of a later one's scores.
            with suppress(RunFailed):
                if offsets:
                    runs.append(self.perturbable(self.inputs, offsets))
        return runs

    def _widths_of(self, selection: SelectionOp) -> Array:
        if selection not in self._widths:
            with np.errstate(invalid="ignore"):
                self._widths[selection] = selection.widths(
                    self._base, self.precision, self.tolerance
                )
        return self._widths[selection]

    def _resolve_indices(self, selection: SelectionOp, actual: Array, expected: Array) -> Array:
        """Return the expected indices, but accept each actual index whose score nearly ties."""
        scores, axis = self._base[selection.scores].astype(float), selection.axis
        both = np.stack([actual, expected])
        if not actual.size or not 0 <= both.min() <= both.max() < scores.shape[axis]:
            return expected
        if actual.size != self._base[selection.choice].size:
            return expected
        shape = list(scores.shape)
        shape[axis] = -1
        chosen, wanted = (array.reshape(shape).astype(np.intp) for array in both)
        other = np.take_along_axis(scores, wanted, axis)
        # A neighbour of a peak has a score only in a run in which it is the peak.
        has_peaks = any(each.op == PEAKS for each in self.perturbable.selections)
        seen = [run[selection.scores] for run in (self._runs if has_peaks else [self._base])]
        one = np.array(
            [np.take_along_axis(s, chosen, axis) for s in seen if s.shape == scores.shape]
        )
        widths = np.take_along_axis(self._widths_of(selection), wanted, axis)
        with np.errstate(invalid="ignore"):
            is_near = np.abs(one - other) <= widths
        repeats = (np.diff(np.sort(chosen, axis), axis=axis) == 0).any(axis, keepdims=True)
        is_tie = (is_near | (one == other)).any(0) & ~repeats
        return np.where(is_tie, chosen, wanted).reshape(expected.shape).astype(expected.dtype)

    def _resolve_values(self, name: str, actual: Array, expected: Array) -> Array:
        """Move each expected value toward `actual`, as far as a near tie could explain."""
        if not actual.shape == expected.shape == self._base[name].shape:
            return expected
        moved = [finite(run[name]) for run in self._runs if run[name].shape == expected.shape]
        low, high = np.min(moved, 0) - moved[0], np.max(moved, 0) - moved[0]
        reach = np.clip(finite(actual) - finite(expected), low, high)
        return np.asarray(expected + reach).astype(expected.dtype)

    def _resolve_entries(
        self, selection: SelectionOp, names: list[str], actual: Arrays, expected: Arrays
    ) -> Arrays:
        """Reorder the expected TopK or NMS results to match `actual` where scores nearly tie."""
        same_rank = [name for name in names if actual[name].ndim == expected[name].ndim]
        table = ranked_lists.RankedTable.of(selection, self._base, same_rank)
        if not table.axes:
            return {}
        try:
            found, wanted = table.lists(actual), table.lists(expected)
            runs = [table.picks(run) for run in self._runs]
        except ValueError:  # The comparator reports the wrong shape.
            return {}
        if {lists.shape[::2] for lists in (found, wanted)} != {runs[0].entries.shape[::2]}:
            return {}
        widths = table.ranked(self._widths_of(selection), self._base)
        mass_ties = self._mass_ties(selection, runs[0].scores, widths)
        weights = table.weights(wanted)
        result = []
        for index, (one, other) in enumerate(zip(found, wanted, strict=True)):
            if (
                one.shape == other.shape
                and np.abs((one - other) * weights).max(initial=0) <= self.tolerance
            ):
                result.append(other)
                continue
            picks = [run.of_list(index) for run in runs]
            pairs = ranked_lists.pair_entries(
                one, other, picks, widths[index], weights, mass_ties[index]
            )
            if pairs is None:
                return {}
            result.append(pairs)
        return table.to_outputs(np.array(result), actual, expected) if result else {}

    def _mass_ties(self, selection: SelectionOp, picked: Array, widths: Array) -> Array:
        """Mark the top-k positions where so many scores tie that the pick is arbitrary.

        These are the positions whose score is close to the 2k-th best, as on a blank image.
        """
        scores = np.moveaxis(self._base[selection.scores], selection.axis, -1).astype(float)
        count = picked.shape[1]
        if selection.op == NMS or scores.shape[-1] <= 2 * count:
            return np.zeros(picked.shape, bool)
        beyond = np.sort(-selection.sign * scores.reshape(len(picked), -1))[:, [2 * count]]
        return -selection.sign * picked >= beyond - widths / 2
