"""Runs a stateful model over consecutive calls, feeding its state back in as streaming does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.accuracy.metrics import relative_error
from trtbuild.data import Array, Arrays, state_values
from trtbuild.data.samples import Samples
from trtbuild.errors import AccuracyError, RecipeError, suggest
from trtbuild.graph import cost, walk
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace
from trtbuild.profiles.arithmetic import solve_sizes
from trtbuild.profiles.optimization import Sizes, holds
from trtbuild.profiles.points import Point, check_points, step_point
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec

STEPS = 16
_LONGEST_RUN = 2560  # This is long enough to expose an fp16 counter, which stops at 2048.
_MOST_NODES_RUN, _MOST_FLOPS, _MOST_ELEMENTS = 200_000, 20e9, 1 << 24
_PERTURBATION, _STABLE = 1e-6, 1e-4


def run_steps(
    answer: Callable[[Point, Arrays], Arrays], samples: Samples, profile: Profile
) -> list[Case]:
    """Call a stateful model `STEPS` times from its initial state, and return a test case per call.

    This stops early if the state grows beyond the sizes that `profile` allows.
    """
    inputs, cases = samples.inputs, []
    sizes = _first_sizes(inputs, profile)
    carried = state_values.initial(inputs, sizes)
    for number in range(1, STEPS + 1):
        point, arrays = step_point(number, sizes), samples.judging_at(sizes, number) | carried
        cases.append(Case(point, arrays, answer(point, arrays)))
        sizes = sizes | _next_sizes(inputs, cases[-1], profile)
        carried = state_values.fed_back(inputs, cases[-1].expected)
        if not holds(profile, sizes):
            break
    return cases


def long_run(
    answer: Callable[[Point, Arrays], Arrays],
    steps: Sequence[Case],
    inputs: Sequence[TensorSpec],
    graph: gs.Graph,
) -> Case | None:
    """Keep calling a stateful model after `steps`, to make a test case that exposes slow drift.

    The last input is repeated for as many calls as the CPU budget allows. A second run starts from
    a slightly perturbed state. If the two diverge, the model is chaotic and later calls cannot be
    compared, so the run ends there. Returns the last stable call, or None.
    """
    last = steps[-1]
    if len(steps) < STEPS or steps[-2].point.sizes != last.point.sizes:
        return None
    state_now = state_values.fed_back(inputs, last.expected)
    other = {n: v * (1 + _PERTURBATION) if v.dtype.kind == "f" else v for n, v in state_now.items()}
    longest, found = _affordable_calls(graph, inputs, last), None
    for count in range(1, longest + 1):
        arrays = last.inputs | state_now
        try:
            outputs, others = answer(last.point, arrays), answer(last.point, last.inputs | other)
        except (RunFailed, AccuracyError):
            break
        if count == longest or count % STEPS == 0:
            if not all(_agree(outputs[name], others[name]) for name in outputs):
                break
            point = Point(f"step {STEPS + 1} to {STEPS + count}", 0, last.point.sizes)
            found = Case(point, arrays, outputs)
        state_now = state_values.fed_back(inputs, outputs)
        other = state_values.fed_back(inputs, others)
    return found


def _affordable_calls(graph: gs.Graph, inputs: Sequence[TensorSpec], case: Case) -> int:
    try:
        flops = cost.total_flops(graph, Trace.of(graph, inputs, case.point.sizes))
    except ShapeMismatch:  # The check of the export reports this.
        return 0
    elements = sum(each.size for each in case.expected.values())
    nodes = sum(1 for _ in walk.nodes(graph))
    budgets = (_MOST_NODES_RUN, nodes), (_MOST_FLOPS, flops), (_MOST_ELEMENTS, elements)
    return int(min(_LONGEST_RUN, *(budget / max(each, 1) for budget, each in budgets)))


def _agree(one: Array, other: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return relative_error(other.astype(float), one.astype(float)) <= _STABLE


def _first_sizes(inputs: Sequence[TensorSpec], profile: Profile) -> Sizes:
    """Return small sizes for the first call of a stateful model.

    A dimension that only state inputs have, such as a cache length, starts at its min.
    """
    sizes = min(check_points([profile]), key=lambda p: p.kind != "odd").sizes
    given = {size for spec in inputs if not spec.fed_by for size in spec.shape}
    held = {n for s in inputs if s.fed_by for size in s.shape for n in names_in(size, profile)}
    return sizes | {name: profile[name].min for name in held - given}


def _next_sizes(inputs: Sequence[TensorSpec], case: Case, profile: Profile) -> Sizes:
    sizes: Sizes = {}
    for spec in (each for each in inputs if each.fed_by):
        key = ("state", spec.name)
        if (values := case.expected.get(spec.fed_by or "")) is None:
            raise RecipeError(
                f"the plan has no output `{spec.fed_by}` to feed `{spec.name}`",
                fix=suggest(spec.fed_by or "", case.expected),
                key=key,
            )
        fits = values.dtype == spec.dtype and values.ndim == len(spec.shape)
        if fits:
            sizes |= solve_sizes(zip(spec.shape, values.shape, strict=True), profile)
        if not fits or spec.shape_at(case.point.sizes | sizes) != values.shape:
            raise RecipeError(
                f"the output `{spec.fed_by}` is {values.dtype}{list(values.shape)} at "
                f"{case.point}, so it cannot be fed back into the state input {spec}",
                fix=f"describe `{spec.name}` under `inputs`, with a name for each size that varies",
                key=key,
            )
    return sizes
