"""Finds the first intermediate tensor of a torch model that its export gets wrong.

The exporters rename and fuse ops, so a torch tensor is matched to a graph tensor by its values. The
search starts at the output with the largest error. It steps back to any operand that has no match
either, and stops at the op whose operands all match.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trtbuild import logs
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.metrics import relative_error
from trtbuild.data import Array, Arrays
from trtbuild.diagnosis import export_causes
from trtbuild.diagnosis.report import Blocker
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter
from trtbuild.frontends.torch.explain.call_watcher import (
    CallObserver,
    Float32Sums,
    RoundingPerturber,
    TorchCall,
)
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.records.graph import Origin

_MOST_ELEMENTS = 1 << 27  # This limits the total over all tensors, each of which is stored twice.
_CLOSE = 1e-3


@dataclass(frozen=True, eq=False)
class _Step:
    """Records the result of one torch call, and the earlier calls that produced its operands."""

    op: str
    origin: Origin
    values: Array
    operands: list[_Step]


@dataclass(frozen=True)
class _Run:
    steps: list[_Step]
    outputs: list[_Step]
    """The step that produced each of the model's outputs."""


def first_mismatch(
    adapter: Adapter, tensors: tuple[Any, ...], export: Export, inputs: Arrays
) -> Blocker | None:
    try:
        run = _run(adapter, tensors)
        by_size = _graph_tensors(export, inputs)
    except (MemoryError, CannotLoad, RunFailed):
        return None

    def error(step: _Step) -> float:
        """Return the relative error between a torch call's result and the closest ONNX tensor."""
        arrays = (step.values, *by_size[step.values.size])
        flat = (np.nan_to_num(each.ravel(), posinf=1e30, neginf=-1e30) for each in arrays)
        expected = next(flat)
        return min((relative_error(other, expected) for other in flat), default=np.inf)

    trail: list[_Step] = []
    candidates = sorted(run.outputs, key=error, reverse=True)
    while step := next((each for each in candidates if error(each) > _CLOSE), None):
        trail.append(step)
        candidates = step.operands
    if not trail:
        return None
    first = trail[-1]
    if _attention_differs_when_traced(adapter, tensors, run.outputs):
        return Blocker(
            "attention",
            "transformers drops a mask that has no padding unless it is traced, and this model's "
            "attention differs without it",
            "add `args: {attn_implementation: eager}` under `model`, which always uses the mask",
            first.origin,
        )
    if first.op == "interpolate" and not by_size[first.values.size]:
        return Blocker(first.op, *export_causes.ROUNDED_SIZE, first.origin)
    # A step that was fused into its consumer has no match, so the consumer is a suspect too.
    suspects = trail[-2:]
    if drifting := _drifting_sum(adapter, tensors, run, suspects):
        return drifting
    return _unstable_step(adapter, tensors, run, suspects) or Blocker(
        first.op,
        f"its result, of shape {list(first.values.shape)}, is the first mismatch: the "
        f"{export.exporter} exporter's graph computes its operands correctly, but not the result",
        "write this step with other functions",
        first.origin,
    )


def _unstable_step(
    adapter: Adapter, tensors: tuple[Any, ...], run: _Run, suspects: list[_Step]
) -> Blocker | None:
    """Check whether a mismatch is due to the model amplifying rounding errors, not to the export.

    The torch model is run again with tiny noise added. Returns a `Blocker` for the first call in
    `suspects` whose result changes markedly, or None.
    """
    try:
        with RoundingPerturber() as perturber:
            again = _run(adapter, tuple(map(perturber.perturbed, tensors)))
    except Exception:  # A model may require inputs that are whole numbers, or within a range.
        return None
    if not (moved := _first_moved(run, again, suspects)):
        return None
    step, change = moved
    return Blocker(
        step.op,
        f"the model amplifies rounding: torch's own result moves by {change:.2g} here "
        "when its inputs and matmul results change by a millionth",
        "load trained weights, and give `data` or each input's true `range`; or keep only "
        "the `outputs` that do not depend on this step",
        step.origin,
    )


def _drifting_sum(
    adapter: Adapter, tensors: tuple[Any, ...], run: _Run, suspects: list[_Step]
) -> Blocker | None:
    """Check whether a mismatch comes from accumulating a long `cumsum` in float32."""
    if not any(step.op == "cumsum" for step in run.steps):
        return None
    with Float32Sums():
        again = _run(adapter, tensors)
    if not (moved := _first_moved(run, again, suspects)):
        return None
    step, change = moved
    upstream = [step]
    for each in upstream:  # The list grows, so the nearest operands come first.
        upstream += [operand for operand in each.operands if operand not in upstream]
    total = next((each for each in upstream if each.op == "cumsum"), step)
    return Blocker(
        total.op,
        "torch accumulates this sum in float64 on a CPU, and an ONNX graph in float32. When torch "
        f"uses float32 too, its own result of `{step.op}` moves by {change:.2g}",
        "accept that with a higher `verify.tolerance`; or keep the sum small, as by summing a "
        "phase frame by frame and taking it modulo 1",
        total.origin,
    )


def _first_moved(run: _Run, again: _Run, suspects: list[_Step]) -> tuple[_Step, float] | None:
    """Return the first of `suspects` whose result differs between two runs, and by how much."""
    for step, other in zip(run.steps, again.steps, strict=False):
        if (step.op, step.values.shape) != (other.op, other.values.shape):
            break
        if step in suspects and (change := relative_error(other.values, step.values)) > _CLOSE:
            return step, change
    return None


def _attention_differs_when_traced(
    adapter: Adapter, tensors: tuple[Any, ...], outputs: list[_Step]
) -> bool:
    if not private.uses_fused_attention(adapter.wrapped_model):
        return False
    with adapter.in_initial_state(), logs.python_silenced():
        results = torch.jit.trace(adapter, tensors, check_trace=False)(*tensors)
    pairs = zip(private.tree_leaves(results), outputs, strict=False)
    return any(relative_error(each.numpy(force=True), step.values) > _CLOSE for each, step in pairs)


def _run(adapter: Adapter, tensors: tuple[Any, ...]) -> _Run:
    """Run the model and record every intermediate tensor. Each run uses the same random numbers."""
    steps: list[_Step] = []
    made: dict[int, tuple[Any, _Step]] = {}  # Keeping each tensor alive stops its id being reused.
    elements = 0

    def observe(call: TorchCall) -> None:
        nonlocal elements
        operands = [made[id(each)][1] for each in call.arguments if id(each) in made]
        results = call.arguments[:1] if call.name == "__setitem__" else call.result
        for result in filter(torch.is_tensor, private.tree_leaves(results)):
            if (elements := elements + result.numel()) > _MOST_ELEMENTS:
                raise MemoryError
            real = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
            values = real.to(torch.float64, copy=True).numpy()
            steps.append(_Step(call.name, call.origin(), values, operands))
            made[id(result)] = result, steps[-1]

    with adapter.in_initial_state(), torch.random.fork_rng([]), CallObserver(adapter, observe):
        outputs = adapter.named_outputs(*tensors).values()
    return _Run(steps, [made[id(tensor)][1] for tensor in outputs if id(tensor) in made])


def _graph_tensors(export: Export, inputs: Arrays) -> dict[int, list[Array]]:
    """Run the exported graph, and return all of its tensors, grouped by number of elements."""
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
