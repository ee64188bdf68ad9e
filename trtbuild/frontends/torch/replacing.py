"""Calls a model with `model.replace` in effect, and finds a replacement that is wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trtbuild.data import Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.frontends.torch.calling import gpu
from trtbuild.frontends.torch.calling.adapter import Adapter, Invocation
from trtbuild.frontends.torch.loading.replacements import Replacement, Replacements
from trtbuild.records.graph import Origin
from trtbuild.tracking import usercode


class ReplacingAdapter(Adapter):
    """An `Adapter` that calls the original model, except inside a `replacing` block.

    The swap lasts only as long as the model's own call, so the exporters' code never sees it.
    """

    def __init__(self, module: Any, invocation: Invocation, replacements: Replacements) -> None:
        super().__init__(module, invocation)
        # The lambda hides the replacements from the exporters, which walk every attribute.
        self.replacements, self._active = lambda: replacements, lambda: Replacements()
        self._around: Callable[..., AbstractContextManager[Any]] = lambda *tensors: nullcontext()

    @contextmanager
    def replacing(self, only: Sequence[Replacement] = ()) -> Iterator[None]:
        """Put all of the recipe's replacements in effect inside the block, or `only` these."""
        before, self._active = self._active, lambda: Replacements(only or self.replacements())
        try:
            yield
        finally:
            self._active = before

    @contextmanager
    def calling_inside(self, context: Callable[..., AbstractContextManager[Any]]) -> Iterator[None]:
        """Within the block, make each call of the model run inside `context(*inputs)`."""
        before, self._around = self._around, context
        try:
            yield
        finally:
            self._around = before

    def call(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        call = super().call  # On Python 3.11, dynamo fails on a `super()` inside this `with`.
        with self._active().applied(self.wrapped_model), self._around(*tensors):
            return call(tensors)


def faulty(adapter: ReplacingAdapter, run: Callable[[], Arrays]) -> list[Blocker]:
    """Report each `model.replace` entry that makes the model raise, or changes its outputs.

    `run` calls the adapter in torch, on one set of inputs.
    """
    if not (replacements := adapter.replacements()):
        return []
    with adapter.in_initial_state():
        expected = run()

    def fault(active: Sequence[Replacement]) -> str:
        try:
            with adapter.in_initial_state(), adapter.replacing(active):
                actual = run()
        except Exception as error:  # The replacement is the user's code, and may raise anything.
            return f"with this replacement the model raises {usercode.describe(error)}"
        if actual.keys() == expected.keys() and gpu.agrees(actual, expected):
            return ""
        return "with this replacement the model gives other outputs than the original, in torch too"

    if not (together := fault(replacements)):
        return []
    alone = {each: cause for each in replacements if (cause := fault([each]))}
    return [
        Blocker(
            f"the replacement of `{each.name}`",
            cause,
            "make it take the same arguments as the original, and compute the same result",
            Origin(line=each.line),
            is_replaceable=False,
        )
        for each, cause in (alone or dict.fromkeys(replacements, together)).items()
    ]


def attributed(blocker: Blocker, replacements: Replacements) -> Blocker:
    """If an export problem lies inside a `model.replace` function, add its name to the report."""
    inside = next((each for each in replacements if each.holds(blocker.origin.line)), None)
    if inside is None:
        return blocker
    cause = f"in the replacement of `{inside.name}`, {blocker.cause}"
    return dataclasses.replace(blocker, cause=cause, is_replaceable=False)
