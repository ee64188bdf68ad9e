"""Runs an exported graph on a CPU, with the model's own Python op in place of each plugin node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import run_cases
from trtbuild.accuracy.check import Checker, Results
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.data import Array, Arrays
from trtbuild.errors import listed
from trtbuild.frontends.source import Export, PythonOp
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.profiles.optimization import Sizes
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import Origin
from trtbuild.tracking import usercode

_MOST_GAIN = 4
"""A plugin's stand-in gives values about as large as its operands. The layers after it may use 16
bits only if the real op's results are at most this many times larger."""


def check(export: Export, checker: Checker, limits: Limits) -> StageCheck:
    """Compare an exported graph with the model, running Python ops for its plugin nodes.

    Raises Mismatch if they differ. `cover_all_plugins(export)` must be true.

    Later stages run only a placeholder for each plugin. For them, this records in `export` the
    shapes of each op's results, and whether their values are about as large as its inputs'.
    """
    needed = {node.name: export.python_ops[node.name] for node in plugins.nodes(export.graph)}
    session = MixedSession(export.graph, needed)
    results = Results(run_cases(session, checker.cases, checker.inputs), "onnxruntime")
    note = f"the model's own Python op ran in place of {listed(plugins.ops(export.graph))}"
    passed = checker.judge("export", export.graph, results, limits)
    for node in plugins.nodes(export.graph):
        calls = session.calls[node.name]
        for index, tensor in enumerate(node.outputs):
            _declare(tensor, [(each.sizes, *each.results[index]) for each in calls])
        if all(call.keeps_range for call in calls):
            origin = export.origins.get(node.name, Origin())
            export.origins[node.name] = origin.model_copy(update={"keeps_range": True})
    return passed.model_copy(update={"note": note})


def _declare(tensor: gs.Variable, seen: list[tuple[Sizes, np.dtype, tuple[int, ...]]]) -> None:
    """Fill in the dtype and the sizes of a plugin's output that its `symbolic` left unknown.

    `seen` has the input dimensions, and the dtype and shape of that output, in each call.
    """
    sizes, dtype, shape = seen[0]
    declared = list(tensor.shape or [None] * len(shape))
    for axis, size in enumerate(shape):
        if all(each[axis] == size for _, _, each in seen):
            declared[axis] = size
            continue
        matches = (n for n in sizes if all(each[axis] == at[n] for at, _, each in seen))
        declared[axis] = next(matches, declared[axis])
    tensor.dtype, tensor.shape = dtype, declared


def cover_all_plugins(export: Export) -> bool:
    """Return whether the graph has plugin nodes, and a Python op can stand in for every one."""
    names = {node.name for node in plugins.nodes(export.graph)}
    outermost = {node.name for node in export.graph.nodes}
    return bool(names) and names <= export.python_ops.keys() & outermost


@dataclass(frozen=True)
class _Call:
    """Describes the results of one call of a Python op."""

    sizes: Sizes
    """The model's dynamic dimensions in this call."""
    results: list[tuple[np.dtype, tuple[int, ...]]]
    keeps_range: bool


class MixedSession:
    """Runs the standard nodes between two plugins in onnxruntime, and each plugin in Python."""

    def __init__(self, graph: gs.Graph, python_ops: Mapping[str, PythonOp]) -> None:
        self._graph, self._python_ops = skeleton.copy(graph), python_ops
        by_kind = groupby(self._graph.nodes, lambda node: node.name in python_ops)
        self._sections = [list(nodes) for _, nodes in by_kind]
        self._dimensions = {
            size: (tensor.name, axis)
            for tensor in graph.inputs
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, str)
        }
        self._sessions: dict[int, Session] = {}
        self.calls: dict[str, list[_Call]] = defaultdict(list)

    def __call__(self, inputs: Arrays) -> Arrays:
        values = dict(inputs)
        for index, nodes in enumerate(self._sections):
            if nodes[0].name in self._python_ops:
                for node in nodes:
                    values |= self._call_python(node, values)
                continue
            if index not in self._sessions:
                self._sessions[index] = self._session(index, values)
            values |= self._sessions[index](values)
        return {tensor.name: _value(tensor, values) for tensor in self._graph.outputs}

    def _call_python(self, node: gs.Node, values: Arrays) -> Arrays:
        operands = [_value(each, values) for each in node.inputs]
        try:
            results = self._python_ops[node.name](operands)
            named = dict(zip((each.name for each in node.outputs), results, strict=True))
        except Exception as error:
            message = f"the Python op behind `{node.name}` fails: {usercode.describe(error)}"
            raise RunFailed(message) from error
        sizes = {name: values[of].shape[axis] for name, (of, axis) in self._dimensions.items()}
        keeps_range = _peak(results) <= _MOST_GAIN * max(_peak(operands), 1)
        self.calls[node.name].append(
            _Call(sizes, [(r.dtype, r.shape) for r in results], keeps_range)
        )
        return named

    def _session(self, index: int, values: Arrays) -> Session:
        """Load one section of the graph. `values` gives dtypes, which a plugin need not declare."""
        nodes, graph = self._sections[index], self._graph
        read = {t.name: t for node in nodes for t in walk.operands(node) if t.name in values}
        for name, tensor in read.items():
            tensor.dtype, tensor.shape = values[name].dtype, None
        later = (node for section in self._sections[index + 1 :] for node in section)
        needed = {t.name for node in later for t in walk.operands(node)}
        needed |= {tensor.name for tensor in graph.outputs}
        outputs = [tensor for node in nodes for tensor in node.outputs if tensor.name in needed]
        section = gs.Graph(nodes, list(read.values()), outputs, opset=graph.opset)
        section.import_domains = graph.import_domains
        try:
            return Session(emulated(section))
        except CannotLoad as error:
            raise RunFailed(f"the graph is invalid: {error}") from error


def _peak(arrays: list[Array]) -> float:
    floats = (each for each in arrays if each is not None and each.dtype.kind == "f")
    return max((float(np.abs(each).max(initial=0)) for each in floats), default=0)


def _value(tensor: gs.Tensor, values: Arrays) -> Any:
    """Return the values of a tensor, or None for an optional input that is left out."""
    return tensor.values if isinstance(tensor, gs.Constant) else values.get(tensor.name)
