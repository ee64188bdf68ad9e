"""Finds the first tensor of a torch model that its export gets wrong.

The exporters rename and fuse, so tensors are matched by value. The search walks back from a wrong
output for as long as some operand has no twin in the graph either.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trtbuild import logs
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.metrics import relative_error
from trtbuild.accuracy.session import CannotLoad, RunFailed, Session
from trtbuild.data import Array, Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.adapter import Adapter
from trtbuild.frontends.torch.explain.calls import Call, Observing
from trtbuild.graph import skeleton, walk
from trtbuild.records.graph import Origin

_MOST_ELEMENTS = 1 << 27  # of all tensors together, each of which is held twice
_CLOSE = 1e-3


@dataclass(frozen=True)
class _Step:
    op: str
    origin: Origin
    values: Array
    operands: list[_Step]


def first_mismatch(
    adapter: Adapter, tensors: tuple[Any, ...], export: Export, inputs: Arrays
) -> Blocker | None:
    try:
        outputs = _steps(adapter, tensors)
        by_size = _graph_tensors(export, inputs)
    except (MemoryError, CannotLoad, RunFailed):
        return None

    def mismatches(step: _Step) -> bool:
        arrays = (step.values, *by_size[step.values.size])
        twins = (np.nan_to_num(each.ravel(), posinf=1e30, neginf=-1e30) for each in arrays)
        expected = next(twins)
        limit = _CLOSE * np.linalg.norm(expected)
        return not any(np.linalg.norm(twin - expected) <= limit for twin in twins)

    first = None
    while step := next(filter(mismatches, first.operands if first else outputs), None):
        first = step
    if first is None:
        return None
    if _attends_otherwise_when_traced(adapter, tensors, outputs):
        return Blocker(
            "attention",
            "transformers drops a mask that has no padding unless it is traced, and this model's "
            "attention differs without it",
            "add `args: {attn_implementation: eager}` under `model`, which always uses the mask",
            first.origin,
        )
    return Blocker(
        first.op,
        f"its result, of shape {list(first.values.shape)}, is the first mismatch: the "
        f"{export.exporter} exporter's graph holds its operands, and nothing like the result",
        "write this step with other functions",
        first.origin,
    )


def _attends_otherwise_when_traced(
    adapter: Adapter, tensors: tuple[Any, ...], outputs: list[_Step]
) -> bool:
    if not private.uses_fused_attention(adapter.wrapped_model):
        return False
    with adapter.as_it_was_made(), logs.python_silenced():
        results = torch.jit.trace(adapter, tensors, check_trace=False)(*tensors)
    pairs = zip(private.tree_leaves(results), outputs, strict=False)
    return any(relative_error(each.numpy(force=True), step.values) > _CLOSE for each, step in pairs)


def _steps(adapter: Adapter, tensors: tuple[Any, ...]) -> list[_Step]:
    """The step that makes each output."""
    made: dict[int, tuple[Any, _Step]] = {}  # holding each tensor keeps its id its own
    elements = 0

    def observe(call: Call) -> None:
        nonlocal elements
        operands = [made[id(each)][1] for each in call.arguments if id(each) in made]
        results = call.arguments[:1] if call.name == "__setitem__" else call.result
        for result in filter(torch.is_tensor, private.tree_leaves(results)):
            if (elements := elements + result.numel()) > _MOST_ELEMENTS:
                raise MemoryError
            real = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
            values = real.to(torch.float64, copy=True).numpy()
            made[id(result)] = result, _Step(call.name, call.origin(), values, operands)

    with adapter.as_it_was_made(), Observing(adapter, observe):
        outputs = adapter.named_outputs(*tensors).values()
    return [made[id(tensor)][1] for tensor in outputs if id(tensor) in made]


def _graph_tensors(export: Export, inputs: Arrays) -> dict[int, list[Array]]:
    """Every tensor of the graph at these inputs, by its number of elements."""
    graph = emulated(skeleton.copy(export.graph))
    graph.outputs = [
        t for node in graph.nodes for t in node.outputs if walk.dtype_of(t) is not None
    ]
    constants = (walk.constant(tensor) for tensor in walk.tensors(graph))
    by_size = defaultdict(list)
    for values in (*Session(graph)(inputs).values(), *inputs.values(), *constants):
        if values is not None:
            by_size[values.size].append(values)
    return by_size
