"""Extracts some nodes of a graph as a standalone model, to reproduce a failure in isolation.

The new model's inputs get the shapes that those tensors have in the full graph.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.cache.digests import of_value
from trtbuild.data import Arrays
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.records.graph import TensorSpec

_MAX_AXES = 8
_BINDABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")


@dataclass(frozen=True)
class Subgraph:
    graph: gs.Graph
    inputs: tuple[TensorSpec, ...]
    profiles: Sequence[Profile] | None
    """None if some input size is unknown. The subgraph can then be parsed, but not built."""


def save_reproducer(
    subgraph: Subgraph, folder: Path, stem: str, inputs: Sequence[Arrays] = ()
) -> Path:
    """Save a subgraph as an ONNX file whose metadata has its min, opt and max input shapes.

    `inputs` holds any sets of input arrays that reproduce the bug. They are saved beside it, in a
    .npz file that only its owner can read. The key `0/x` is the input `x` of the first set.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{of_value([str(node) for node in subgraph.graph.nodes])[:8]}.onnx"
    shapes = {
        f"profile {index} {which}": json.dumps(
            {spec.name: spec.shape_at(corner(profile, which)) for spec in subgraph.inputs}
        )
        for index, profile in enumerate(subgraph.profiles or ())
        for which in ("min", "opt", "max")
    }
    files.save(subgraph.graph, path, shapes)
    if inputs:
        arrays: Any = {f"{i}/{n}": v for i, call in enumerate(inputs) for n, v in call.items()}
        path.with_suffix(".npz").touch(0o600)  # The inputs may be the user's samples.
        np.savez(path.with_suffix(".npz"), **arrays)
    return path


class SubgraphExtractor:
    """Cuts standalone models out of one graph, each with its own inputs and profiles."""

    def __init__(
        self, graph: gs.Graph, inputs: Sequence[TensorSpec], profiles: Sequence[Profile] | None
    ) -> None:
        self.graph, self.profiles = graph, profiles
        self.inputs = {spec.name: spec for spec in inputs}
        self.producers = {t.name: node for node in graph.nodes for t in node.outputs if t.name}
        self.traces: list[Trace] = []
        """The graph's shapes at the min, opt and max of each profile, in that order."""
        if profiles is None:
            return
        with suppress(ShapeMismatch):
            self.traces = [
                Trace.of(graph, inputs, corner(profile, which))
                for profile in profiles or [{}]
                for which in ("min", "opt", "max")
            ]

    def extract(self, chosen: Sequence[gs.Node], without: Sequence[gs.Node] = ()) -> Subgraph:
        """Return the `chosen` nodes, except those in `without`, as a standalone model.

        If a node reads a tensor that cannot be a model input, such as a shape, the nodes that
        compute that tensor are included too.
        """
        wanted, lost = {id(node) for node in chosen}, {id(node) for node in without}
        for node in self.graph.nodes:
            if any(id(producer) in lost for producer in self._inseparable(node)):
                lost.add(id(node))
        for node in reversed(self.graph.nodes):
            if id(node) in wanted and id(node) not in lost:
                wanted |= set(map(id, self._inseparable(node)))
        nodes = [node for node in self.graph.nodes if id(node) in wanted and id(node) not in lost]
        made = {tensor.name: tensor for node in nodes for tensor in node.outputs if tensor.name}
        read = {tensor.name: tensor for node in nodes for tensor in walk.operands(node)}
        results = {tensor.name for tensor in self.graph.outputs}
        outputs = [
            tensor
            for name, tensor in made.items()
            if name in results or (name not in read and walk.is_dtype(tensor, *_BINDABLE))
        ]
        cuts = [t for name, t in read.items() if name in self.producers and name not in made]
        profiles = [dict(profile) for profile in self.profiles or [{}]]
        inputs = [spec for name, spec in self.inputs.items() if name in read]
        inputs += [self._input(tensor, profiles) for tensor in cuts]
        graph = gs.Graph(
            nodes,
            [gs.Variable(spec.name, spec.dtype, list(spec.shape)) for spec in inputs],
            outputs,
            opset=self.graph.opset,
            import_domains=self.graph.import_domains,
        )
        is_sized = self.profiles is not None and not any(None in spec.shape for spec in inputs)
        return Subgraph(graph, tuple(inputs), profiles if is_sized else None)

    def _inseparable(self, node: gs.Node) -> list[gs.Node]:
        inner = (tensor for tensor in walk.operands(node) if tensor.name in self.producers)
        return [self.producers[tensor.name] for tensor in inner if not self._can_cut(tensor)]

    def _can_cut(self, tensor: gs.Tensor) -> bool:
        if len(tensor.shape or ()) > _MAX_AXES:
            return False
        if not self.traces:  # With no trace, assume that an integer scalar or vector is a shape.
            return (
                tensor.shape is not None
                and walk.is_dtype(tensor, *_BINDABLE)
                and (len(tensor.shape) > 1 or not walk.is_dtype(tensor, "int32", "int64"))
            )
        trace = self.traces[0]
        has_rank = tensor.shape is not None or trace.shape(tensor) is not None
        is_sizes = self.producers[tensor.name].op == "Shape" or (
            (value := trace.value(tensor)) is not None and value.ndim <= 1
        )
        return has_rank and not is_sizes and walk.is_dtype(tensor, *_BINDABLE)

    def _input(self, tensor: gs.Tensor, profiles: list[Profile]) -> TensorSpec:
        """Describe an intermediate tensor of the full graph as an input of the subgraph.

        The min, opt and max of each of its dynamic axes are added to `profiles`.
        """
        spec = TensorSpec(name=tensor.name, dtype=str(walk.dtype_of(tensor)), shape=())
        shapes = [each for trace in self.traces if (each := trace.shape(tensor)) is not None]
        if not shapes or len(shapes) < len(self.traces) or len(set(map(len, shapes))) > 1:
            static = (size if isinstance(size, int) else None for size in tensor.shape or [None])
            return spec.model_copy(update={"shape": tuple(static)})
        shape: list[int | str] = []
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) == 1:
                shape.append(sizes[0])
                continue
            shape.append(name := f"{tensor.name}[{axis}]")
            for index, profile in enumerate(profiles):
                profile[name] = Span.model_validate(sorted(sizes[3 * index :][:3]))
        return spec.model_copy(update={"shape": tuple(shape)})
