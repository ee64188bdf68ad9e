"""Runs the fp32 graph with only one group of nodes in low precision, to measure its error."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.precision.formats import DTYPES
from trtbuild.precision.layers import layers_of
from trtbuild.precision.rewrite import casts
from trtbuild.precision.rewrite.variants import Variants
from trtbuild.precision.search.ranking import Group
from trtbuild.precision.search.switches import Run, SwitchedSession


@dataclass
class Quantizing:
    """Runs the fp32 graph with only one group of layers quantized, to measure its error."""

    variants: Variants

    def __call__(self, group: Group) -> Run:
        return self._session.lowering(group)

    @cached_property
    def _session(self) -> SwitchedSession:
        return SwitchedSession(self.variants.graph, set(self.variants.layers), self._lowered)

    def _lowered(self, graph: gs.Graph) -> gs.Graph:
        # Bias correction goes into the Add after a MatMul. `graph` lacks that Add, so insert one.
        biased = {node.name for node in self.variants.graph.nodes if _is_biased_matmul(node)}
        for layer in layers_of(graph):
            if (node := layer.node).name in biased:
                op, result = Ops(graph, f"{node.name}/bias"), node.outputs[0]
                node.outputs[0] = gs.Variable(f"{result.name}/unbiased", np.float32)
                op.replace(result, op.Add(node.outputs[0], np.float32(0)))
        self.variants.quantize(graph, self.variants.layers)
        return emulated_plan(graph)


@dataclass
class Narrowing:
    """Runs the fp32 graph with only one group of nodes in 16 bits, to measure its error."""

    variants: Variants

    @cached_property
    def masks(self) -> set[str]:
        """The names of the nodes that hold an attention mask value too large for fp16.

        A group of nodes to be measured must not mix these with other nodes.
        """
        return {mask.node.name for mask in self.variants.masks if mask.is_too_large}

    def __call__(self, group: Group) -> Run:
        if group[0] not in self.masks:
            return self._session.lowering(group)
        # Clamping rewrites the attention around a mask, which no switch on one node can do.
        variants = self.variants
        graph = variants.with_masks([mask for mask in variants.masks if mask.node.name in group])
        names = self._users(set(group)) - self._users(self.masks.difference(group))
        casts.lower(graph, dict.fromkeys(names & set(variants.narrow), self._dtype))
        return Session(emulated_plan(graph))

    @property
    def _dtype(self) -> str:
        return DTYPES[self.variants.float_precision]

    @cached_property
    def _session(self) -> SwitchedSession:
        names = set(self.variants.narrow) - self._users(self.masks)
        return SwitchedSession(self.variants.graph, names, self._lowered)

    def _lowered(self, graph: gs.Graph) -> gs.Graph:
        casts.lower(graph, {node.name: self._dtype for node in graph.nodes})
        return emulated_plan(self.variants.with_wide_sums(graph))

    def _users(self, masks: set[str]) -> set[str]:
        return {name for m in self.variants.masks if m.node.name in masks for name in m.users}


def _is_biased_matmul(node: gs.Node) -> bool:
    users = node.outputs[0].outputs if node.op == "MatMul" else []
    is_added = [user.op for user in users] == ["Add"]
    return is_added and any(walk.constant(tensor) is not None for tensor in users[0].inputs)
