"""Splits a graph with data-dependent shapes into several graphs that run one after another.

Each cut comes after a tensor whose value sets the shape of later tensors, such as a predicted
length.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import random_ops, walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops

_READ_ONLY_SHAPES = ("Shape", "Size")


@dataclass(frozen=True)
class Cut:
    """The input and output tensor names of one graph of a model that is split into several.

    Each input is either an input of the full model or an output of an earlier graph.
    """

    inputs: list[str]
    outputs: list[str]


def name_sizes(graph: gs.Graph, dimensions: Mapping[str, str]) -> None:
    """Expose each size that the graph computes from data as a named int64 scalar tensor.

    `dimensions` maps the tensor that holds a size to a dimension name, such as "length". A new
    scalar with that name is inserted between the tensor's producer and its consumers.
    """
    tensors = {tensor.name: tensor for tensor in walk.tensors(graph)}
    for name, dimension in dimensions.items():
        old, op = tensors[name], Ops(graph, f"{dimension}/size")
        size = gs.Variable(dimension, np.int64, [])
        computed = gs.Variable(f"{name}/computed", old.dtype, old.shape)
        walk.replace_output(old, computed)
        op.replace(size, op.cast(op.Reshape(computed, np.zeros(0, np.int64)), np.int64))
        op.replace(
            old, op.cast(op.Reshape(size, np.ones(len(old.shape or ()), np.int64)), old.dtype)
        )
    walk.tidy(graph)


def cuts_at(graph: gs.Graph, sizes: Sequence[str]) -> list[Cut]:
    """Plan how to split the graph into consecutive subgraphs, after each tensor in `sizes`.

    Return the input and output names of each subgraph. Each node goes into the earliest subgraph
    that can run it. A node that depends only on shapes and constants is recomputed in every
    subgraph that needs it.
    """
    made_in: dict[str, int] = dict.fromkeys((tensor.name for tensor in graph.inputs), -1)
    ready_in = dict.fromkeys(made_in, 0)
    for node in graph.nodes:
        operands = [tensor.name for tensor in walk.operands(node)]
        part = max((ready_in.get(name, 0) for name in operands), default=0)
        reads_data = node.op not in _READ_ONLY_SHAPES and any(
            n in made_in and n not in sizes for n in operands
        )
        for name in (tensor.name for tensor in node.outputs):
            ready_in[name] = part + 1 if name in sizes else part
            if reads_data or random_ops.draws(node):
                made_in[name] = part
    count = max(ready_in.values()) + 1
    tensors = {tensor.name: tensor for tensor in walk.tensors(graph)}
    cuts = [Cut([], []) for _ in range(count)]
    for tensor in graph.outputs:
        part = made_in.get(tensor.name, ready_in.get(tensor.name, 0))
        cuts[max(part, 0)].outputs.append(tensor.name)
    for part in reversed(range(count)):
        earlier = {name for name, made in made_in.items() if made < part}
        read = _boundary((tensors[name] for name in cuts[part].outputs), earlier)
        cuts[part].inputs.extend(name for name in made_in if name in read)
        for name in (each for each in cuts[part].inputs if made_in[each] >= 0):
            cuts[made_in[name]].outputs.extend({name} - set(cuts[made_in[name]].outputs))
    return cuts


def part_of(graph: gs.Graph, cut: Cut) -> gs.Graph:
    """Return a copy of the subgraph between a cut's inputs and its outputs."""
    part = skeleton.copy(graph)
    tensors = {tensor.name: tensor for tensor in walk.tensors(part)}
    for tensor in (tensors[name] for name in cut.inputs):
        if tensor.inputs:
            walk.replace_output(tensor, gs.Variable(f"{tensor.name}/earlier", tensor.dtype))
    part.inputs, part.outputs = ([tensors[n] for n in names] for names in (cut.inputs, cut.outputs))
    walk.tidy(part)
    return part


def size_sources(operands: Iterable[gs.Tensor]) -> list[gs.Tensor]:
    """Find the data-dependent integer scalars that the shape tensors `operands` are built from.

    An example is the sum of the predicted durations in a text-to-speech model, which sets the
    length of the audio.
    """
    found, pending, seen = [], list(operands), set()
    while pending:
        producer = walk.producer(tensor := pending.pop())
        if producer and producer.op not in _READ_ONLY_SHAPES and tensor.name not in seen:
            seen.add(tensor.name)
            read = [each for each in producer.inputs if each.name and isinstance(each, gs.Variable)]
            if (
                _is_one_integer(tensor)
                and not all(map(_is_one_integer, read))
                and _is_data(producer)
            ):
                found.append(tensor)
            else:
                pending += read
    return found


def _is_one_integer(tensor: gs.Tensor) -> bool:
    is_single = tensor.shape is not None and all(size == 1 for size in tensor.shape)
    return is_single and not walk.is_float(tensor)


def _is_data(node: gs.Node) -> bool:
    """Return whether the node reads tensor data, as opposed to picking a size out of a shape."""
    return not any(walk.producer(tensor, *_READ_ONLY_SHAPES) for tensor in node.inputs)


def _boundary(starts: Iterable[gs.Tensor], stops: set[str]) -> set[str]:
    """Return the tensor names in `stops` that are reached by walking backwards from `starts`.

    The walk does not continue past a tensor in `stops`.
    """
    return {t.name for t in walk.upstream(starts, stop=lambda t: t.name in stops)} & stops
