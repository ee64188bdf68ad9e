"""Checks an ONNX graph against the known limits of a TensorRT release, without running TensorRT."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import session_for_tensors
from trtbuild.accuracy.cpu.session import CannotLoad
from trtbuild.data import Arrays
from trtbuild.diagnosis import causes
from trtbuild.diagnosis.report import Blocker, report
from trtbuild.errors import ModelError
from trtbuild.graph import target_limits, walk
from trtbuild.graph.origins import Origins
from trtbuild.records.graph import Origin, PassReport
from trtbuild.targets.target import Target, installed_release

_INTEGER_ARITHMETIC = frozenset(
    "Abs Add Cast CumSum Div Mod Mul Neg Pow ReduceProd ReduceSum Sub".split()
)


def check_for_target(
    graph: gs.Graph,
    target: Target,
    origins: Origins,
    passes: Sequence[PassReport] = (),
    samples: Iterable[Arrays] = (),
    *,
    has_plugins: bool = False,
) -> None:
    """Raise one ModelError listing every node that the TensorRT release rejects or gets wrong."""
    # An installed parser reports more, and a release newer than our table may accept more.
    parser_decides = target.is_newer_than_the_table or bool(
        target.has("cpu_builds") and installed_release(target.flavor)
    )
    found = []
    for node in walk.nodes(graph):
        if not (parser_decides or has_plugins) and _lacks_importer(node, target):
            found.append((node, causes.unimplemented(node.op, target)))
        found += [
            (node, causes.of_form(row, node.op, target, passes))
            for row in target_limits.faults(node, target)
            if row.wrong or not parser_decides
        ]
    if not target.has("int64"):
        found += [(n, causes.past_int32(value, target)) for n, value in _overflows(graph, samples)]
    if found:
        blockers = (Blocker(n.op, *why, origins.get(n.name, Origin()), n.name) for n, why in found)
        raise ModelError(report(f"{target} cannot build this model", blockers), key=("model",))


def _lacks_importer(node: gs.Node, target: Target) -> bool:
    """Return whether the node is a standard ONNX op that the target's parser does not support.

    An op outside the ONNX standard does not count, since it may be one of NVIDIA's plugins.
    """
    return not node.domain and onnx.defs.has(node.op) and not target.imports(node.op)


def _overflows(graph: gs.Graph, samples: Iterable[Arrays]) -> Iterator[tuple[gs.Node, int]]:
    """Yield the first node whose int64 values overflow int32 on a sample, with one such value."""
    watched = [
        (node, tensor.name)
        for node in graph.nodes
        if node.op in _INTEGER_ARITHMETIC
        for tensor in (*node.inputs, *node.outputs)
        if isinstance(tensor, gs.Variable) and walk.is_dtype(tensor, np.int64)
    ]
    inputs = {tensor.name for tensor in graph.inputs}
    watched = [(node, name) for node, name in watched if name not in inputs]
    if not watched:
        return
    with suppress(CannotLoad):  # The accuracy check reports a graph that cannot be loaded.
        for values in map(session_for_tensors(graph, (name for _, name in watched)), samples):
            for node, name in watched:
                if (lost := values[name][values[name] != values[name].astype(np.int32)]).size:
                    yield node, int(lost[0])
                    return
