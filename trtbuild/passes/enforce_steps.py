"""Makes the plan reject an input size that the `step` of its optimization profile excludes.

With a `step` of 32, for example, only every 32nd size from min to max is valid. TensorRT accepts
all sizes in that range, but the model was exported, rewritten and verified only for the valid ones.

To enforce this, one output is reshaped to gain an extra axis, which is then squeezed. That axis has
size 1 for valid sizes and 2 otherwise, which makes the Reshape fail. The test uses only shapes, so
TensorRT evaluates it on the CPU before it launches any kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context
from trtbuild.passes.profile_sizes import ProfileSizes
from trtbuild.profiles import steps
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.generation import CACHE

_NAME = "size_must_be_on_the_profile_step"  # TensorRT's error message quotes this layer name.
_RESHAPABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")


def enforce(graph: gs.Graph, context: Context) -> None:
    profiles = context.profiles
    readings = [steps.dimension_sources(context.inputs, profile) for profile in profiles]
    if not any(map(steps.has_gaps, profiles, readings)):
        return
    op = Ops(graph, _NAME)
    # TensorRT checks only the active profile's range, so ranges that differ are tested here too.
    differing = {name for each in profiles for name in each if each[name] != profiles[0][name]}
    distances = [
        reduce(op.Max, _distances(op, profile, found, differing), op.constant([0], np.int64))
        for profile, found in zip(profiles, readings, strict=True)
    ]
    extra_axis = op.Add(reduce(op.Min, distances, op.constant([1], np.int64)), 1)
    _reshape_through(op, _cheapest_output(graph, context), extra_axis)
    walk.tidy(graph)
    context.changes["rejects sizes off the step"] += 1


def _distances(
    op: Ops, profile: Profile, readings: Sequence[steps.DimensionSource], ranged: Collection[str]
) -> Iterator[gs.Tensor]:
    """Yield tensors that measure how far the run-time input sizes are from valid ones.

    All are at most 0 exactly when every size respects the profile's `step`, and every dimension
    named in `ranged` lies between the profile's min and max.
    """
    counts: dict[str, gs.Tensor] = {}
    for each in readings:
        rest = op.Sub(_size(op, each), each.base)
        for name, stride in each.others.items():
            rest = op.Sub(rest, op.Mul(counts[name], stride))
        count = counts[each.dimension] = op.Div(rest, each.stride) if each.stride > 1 else rest
        if each.stride > 1:
            on_step = op.Mul(count, each.stride)
            yield from (op.Sub(rest, on_step), op.Sub(on_step, rest))
        if each.dimension in ranged:
            span = profile[each.dimension]
            yield from (op.Sub(0, count), op.Sub(count, (span.max - span.min) // span.step))


def _size(op: Ops, reading: steps.DimensionSource) -> gs.Tensor:
    tensor = next(each for each in op.graph.inputs if each.name == reading.spec.name)
    if reading.spec.values is None:
        return op.size(tensor, reading.index)
    return op.Gather(op.Reshape(op.cast(tensor, np.int64), [-1]), [reading.index])


def _cheapest_output(graph: gs.Graph, context: Context) -> gs.Variable:
    """Pick the output on which to put the Reshape that fails for an invalid input size.

    A small float output is best. One that may be empty would accept any Reshape, and a KV cache
    would no longer be updated in place.
    """
    profile_sizes = ProfileSizes(graph, context.inputs, context.profiles)
    caches = {spec.fed_by for spec in context.inputs if spec.kind == CACHE}

    def cost(output: gs.Variable) -> tuple[bool, bool, bool, int]:
        sizes = [trace.elements(output) for trace in profile_sizes.at_min_and_max()] or [0]
        is_fixed = output.name in caches or not output.inputs
        return is_fixed, min(sizes) == 0, not walk.is_float(output), max(sizes)

    return min(graph.outputs, key=cost)


def _reshape_through(op: Ops, output: gs.Variable, extra_axis: gs.Tensor) -> None:
    def guarded(tensor: gs.Tensor) -> gs.Variable:
        result = op.Squeeze(
            op.Reshape(tensor, op.Concat(op.Shape(tensor), extra_axis, axis=0)), [-1]
        )
        result.dtype, result.shape = tensor.dtype, tensor.shape
        return result

    producer = walk.producer(output)
    if producer and not walk.is_dtype(output, *_RESHAPABLE):
        # TensorRT cannot reshape 8-bit tensors, so attach the test to the producer's input instead.
        producer.inputs[0] = guarded(producer.inputs[0])
        return
    result = guarded(output)
    if producer:
        result.name, output.name = output.name, f"{output.name}/unchecked"
    op.graph.outputs = [result if each is output else each for each in op.graph.outputs]
