"""Defines `Swap`, which answers the calls to one torch module with its plans."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from trtbuild.errors import AccuracyError, ModelError, RecipeError
from trtbuild.frontends.torch import weights_checksum
from trtbuild.frontends.torch.calling.containers import leaves
from trtbuild.frontends.torch.loading.interception import Forward
from trtbuild.programs.calls import Call, CallReader, NeedsTorch, wait_for_the_gpu
from trtbuild.programs.rehearsal import rehearse
from trtbuild.programs.swapping.changes import ChangeWatch
from trtbuild.programs.swapping.comparing import Comparison
from trtbuild.programs.swapping.plan import RESULT_FORM, OtherGraph, Plan
from trtbuild.programs.swapping.results import NoGradient, ResultForm


class NoPlanTakes(RecipeError):
    """Raised for a call that none of a module's plans was built for."""


@dataclass
class Usage:
    """Counts the calls that one plan has answered."""

    calls: int = 0
    checked: int = 0
    """How many of the calls also ran in torch, and were compared."""
    worst_error: float = 0
    seconds: list[tuple[float, float]] = field(default_factory=list)
    """The time of the plan and of torch, for each call that was timed."""


class Swap:
    """Runs a module's calls on its plans, and checks that the plans still match the module.

    The first call with each plan, dtype and device also runs in torch, and the results are
    compared. So does the first call after the program has changed the module. torch's result also
    shows in which containers to return the plan's outputs. `make_room` frees GPU memory, and is
    called after torch has run and before the plan is loaded.
    """

    def __init__(
        self,
        name: str,
        module: Any,
        forward: Forward,
        plans: list[Plan],
        *,
        check: bool = False,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        self.name, self.module, self.plans, self._make_room = name, module, plans, make_room
        self.usage = defaultdict[Plan, Usage](Usage)
        self.forward, self._reader, self._checks_every_call = forward, CallReader(forward), check
        self._comparisons = {plan: Comparison(plan) for plan in plans}
        self._forms: dict[Hashable, ResultForm] = {}
        self._watch = ChangeWatch(module)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, plan, inputs = self._routed(args, kwargs)
        kinds = tuple((each.dtype, each.device) for each in call.tensors.values())
        autocast = torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")
        key = plan, kinds, autocast, call.constants.get(RESULT_FORM)
        form = self._forms.get(key) or self._forms.get((key, call.shapes))
        outputs = plan(inputs) if form and not self._checks_every_call else None
        if self._watch.has_changed():  # The GPU is working on the call meanwhile.
            self._start_over()
            form = None
        if form is None or outputs is None:
            form, outputs = self._checked(call, plan, inputs)
            self._forms[(key, call.shapes) if form.depends_on_shapes else key] = form
        self.usage[plan].calls += 1
        tensors = form.tensors(outputs)
        if torch.is_grad_enabled() and (sources := self._gradient_sources(call)):
            tensors = NoGradient.on(tensors, self.name, sources)
        return form.filled(tensors)

    def follow(self, forward: Forward) -> None:
        """Stand in for `forward` from now on, if the program has replaced the module's method."""
        if forward != self.forward:
            self.forward, self._reader = forward, CallReader(forward)
            self._forms.clear()

    def in_torch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that no plan takes in torch."""
        if self._watch.has_changed():
            self._start_over()
        try:
            return self.forward(*args, **kwargs)
        finally:
            self._watch = ChangeWatch(self.module)  # The call may have filled a cache.

    def _routed(self, args: Any, kwargs: dict[str, Any]) -> tuple[Call, Plan, dict[str, Any]]:
        """Return a call, the first plan that takes it, and the inputs for that plan."""
        try:
            call = self._reader.read(args, kwargs)
        except NeedsTorch as obstacle:
            raise NoPlanTakes(
                f"no plan takes this call: {self.name} {obstacle}",
                fix="pass tensors and plain values, or leave the module in torch",
            ) from None
        refusals = []
        for plan in self.plans:
            try:
                return call, plan, plan.inputs_for(call, self._reader.defaults)
            except RecipeError as refusal:
                refusals.append((plan, refusal))
        plan, nearest = min(refusals, key=lambda each: isinstance(each[1], OtherGraph))
        raise NoPlanTakes(
            f"no plan takes this call to {self.name}: for {plan.path}, {nearest.what}",
            fix=nearest.fix,
        )

    def _start_over(self) -> None:
        """Raise if the weights have changed. Otherwise compare the next calls with torch again."""
        if self._watch.has_other_weights():
            checksum = weights_checksum.of(self.module)
            if any(checksum not in plan.checksums for plan in self.plans):
                raise RecipeError(
                    f"the program has changed the weights of {self.name}, and its plan still has "
                    "the old ones",
                    fix="change the weights before the module's first call, or leave it in torch",
                )
        self._forms.clear()
        self._watch = ChangeWatch(self.module)

    def _checked(
        self, call: Call, plan: Plan, inputs: dict[str, Any]
    ) -> tuple[ResultForm, dict[str, Any]]:
        """Make the call in torch too, and return its result's form, and the plan's outputs."""
        try:
            result = rehearse(self.module, self.forward, call)
        except NeedsTorch as obstacle:
            raise ModelError(f"no plan can stand in for {self.name}: it {obstacle}") from None
        self._make_room()
        form, usage, outputs = ResultForm(result, plan), self.usage[plan], plan(inputs)
        actual = {form.names[path]: each for path, each in form.tensors(outputs).items()}
        expected = {form.names[path]: each for path, each in leaves(result) if path in form.names}
        error, problem = self._comparisons[plan].judge(self.module, inputs, actual, expected)
        usage.checked, usage.worst_error = usage.checked + 1, max(usage.worst_error, error)
        if problem:
            raise AccuracyError(
                f"{plan.path} does not compute what {self.name} does on this call: {problem}",
                fix="if the module's code or settings have changed, build again. Otherwise record "
                "this call too, so that the build is checked on it",
            )
        if self._checks_every_call:
            with torch.no_grad():
                in_torch = partial(call.pass_to, self.forward)
                usage.seconds.append((_seconds(partial(plan, inputs)), _seconds(in_torch)))
        self._watch = ChangeWatch(self.module)  # The call may have filled a cache.
        return form, outputs

    def _gradient_sources(self, call: Call) -> list[Any]:
        """Return the inputs, and one parameter, that torch's result would have gradients for."""
        parameter = next((each for each in self.module.parameters() if each.requires_grad), None)
        inputs = [each for each in call.tensors.values() if each.requires_grad]
        return inputs if parameter is None else [*inputs, parameter]


def _seconds(work: Callable[[], Any]) -> float:
    wait_for_the_gpu()
    started = time.perf_counter()
    work()
    wait_for_the_gpu()
    return time.perf_counter() - started
