"""Compares a plan's outputs on one call with torch's, by the limits that its build had to meet."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from trtbuild.accuracy.arithmetic import lowered
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import with_facts
from trtbuild.accuracy.output_facts import ModelFacts
from trtbuild.accuracy.verdict import Verdict, check_cases
from trtbuild.data import Arrays
from trtbuild.frontends.torch.calling.arrays import to_torch
from trtbuild.frontends.torch.loading.widening import widened
from trtbuild.graph.io import files
from trtbuild.profiles.points import Point
from trtbuild.programs.calls import autocast_dtypes
from trtbuild.programs.swapping.backends import Tensors
from trtbuild.programs.swapping.plan import Plan
from trtbuild.recipe.precision import Precision

_HALVES = {torch.float16: Precision.FP16, torch.bfloat16: Precision.BF16}
_USUAL_CASES = 8


class Comparison:
    """Judges single calls to one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def judge(
        self, module: Any, inputs: Tensors, actual: Tensors, expected: Tensors
    ) -> tuple[float, str | None]:
        """Return the largest error of the plan's outputs, and what is wrong with them, if any."""
        limits = _limits(self._plan, [*module.parameters(), *inputs.values(), *expected.values()])
        point = Point("sample", 0, self._plan.sizes_of(inputs))
        case, results = Case(point, _arrays(inputs), _arrays(expected)), [_arrays(actual)]
        verdict = check_cases([case], results, limits)
        if _problem(verdict):
            # One call does not show a near tie, or that an output is far below its usual size.
            cases = with_facts(self._facts, [*self._usual_cases, case])
            verdict = check_cases(cases[-1:], results, limits)
        errors = (output.error or 0 for check in verdict.checks for output in check.outputs)
        return max(errors, default=0), _problem(verdict)

    @cached_property
    def _facts(self) -> ModelFacts:
        return ModelFacts(files.load(self._plan.file("onnx")))

    @cached_property
    def _usual_cases(self) -> list[Case]:
        """Return some of the samples that the build was checked on, with the plan's outputs."""
        plan, cases = self._plan, []
        if "samples" not in plan.manifest.files or not os.access(plan.file("samples"), os.R_OK):
            return []
        stored = [each for each in load_cases(plan.file("samples")) if each.point.kind == "sample"]
        for case in stored[:_USUAL_CASES]:
            tensors = {name: to_torch(case.inputs[name]).to(t) for name, t in plan.dtypes.items()}
            cases.append(replace(case, expected=_arrays(plan(tensors))))
        return cases


def _problem(verdict: Verdict) -> str | None:
    # A limit over all samples, such as on the share of top-1 classes, says nothing about one call.
    return next((str(each) for each in verdict.failures if each.index is not None), None)


def _limits(plan: Plan, tensors: list[Any]) -> Limits:
    """Return the build's limits, adjusted for the rounding of torch's own result.

    The build was checked against fp32. If torch computes in 16 bits, each side may be off by that
    precision's tolerance, so they may differ by twice as much.
    """
    limits = plan.limits.with_tf32() if torch.cuda.is_initialized() else plan.limits
    dtypes = {*autocast_dtypes().values(), *(each.dtype for each in tensors)}
    if not (halves := [_HALVES[each] for each in dtypes & _HALVES.keys()]):
        return limits
    assert not isinstance(limits.arithmetic, Precision)
    return replace(limits, arithmetic=lowered(limits.arithmetic, halves)).for_edge_case().scaled(2)


def _arrays(tensors: Tensors) -> Arrays:
    return {name: widened(each).numpy() for name, each in tensors.items()}
