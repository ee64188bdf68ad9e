"""Records the branches that a model's Python takes on its sizes while torch.export traces it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any
from unittest import mock

import sympy
import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter
from trtbuild.frontends.torch.explain import escapes
from trtbuild.frontends.torch.explain.call_watcher import (
    CONVERSIONS,
    CallObserver,
    TorchCall,
    ValueReplayer,
    WithContext,
    module_paths,
)
from trtbuild.frontends.torch.exporting.shape_cache import caching_shapes
from trtbuild.frontends.torch.exporting.translations.recurrent import translating_layers
from trtbuild.frontends.torch.guards import assumptions, conditions, size_keys
from trtbuild.frontends.torch.guards.conditions import Condition
from trtbuild.profiles.optimization import Sizes
from trtbuild.records.graph import Origin, TensorSpec

_CONVERSIONS = {
    torch.SymBool: ("__bool__", "__int__"),
    torch.SymInt: ("__int__", "__index__"),
    torch.SymFloat: ("__bool__", "__float__"),
}
_listener: ContextVar[Callable[[Any, TorchCall], None]] = ContextVar("listener")


@contextmanager
def reported_to(listener: Callable[[Any, TorchCall], None]) -> Iterator[None]:
    """Call `listener` with each dynamic size that the model turns into a Python value."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@dataclass(frozen=True)
class SizeDecision:
    """Describes one place where Python needed the concrete value of a dynamic size."""

    condition: Condition
    origin: Origin
    kind: str
    """`branch` for an `if`, `number` for a conversion to a number, or `check` for an assertion."""


@dataclass
class SizeTrace:
    """Holds what one trace by torch.export revealed about the model's use of its sizes."""

    inputs: Sequence[TensorSpec]
    is_complete: bool = False
    """Whether the trace reached the end of forward()."""
    frozen_by: dict[str, tuple[str, Origin]] = field(default_factory=dict)
    """For each frozen size, the call after which torch treated it as a constant."""
    conversions: set[Origin] = field(default_factory=set)
    """The lines that read a tensor's contents into Python, which no size condition describes."""
    _sizes: list[tuple[str, Any]] = field(default_factory=list)
    _decisions: list[SizeDecision] = field(default_factory=list)
    _assumed: list[Condition] = field(default_factory=list)

    def start(self, tensors: Sequence[Any]) -> None:
        """Match the symbolic sizes of the traced input tensors to the recipe's dimension names."""
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            pairs = zip(spec.shape, tensor.shape, strict=True)
            self._sizes += [(name, size) for name, size in pairs if isinstance(name, str)]

    def start_from(self, graph: Any) -> None:
        """Match the symbolic input sizes of an fx graph to the recipe's dimension names."""
        placeholders = graph.find_nodes(op="placeholder")[-len(self.inputs) :]
        self.start([node.meta["val"] for node in placeholders])

    def dimensions(self, value: Any) -> list[str]:
        """Return the names of the dimensions that a symbolic size depends on."""
        named = self.with_recipe_names(value.node.expr) if isinstance(value, torch.SymInt) else None
        return [] if named is None else conditions.dimensions(named, ())

    def decisions(self) -> list[SizeDecision]:
        """Return each place where the model needed a concrete size, once per distinct condition.

        The conditions use the recipe's dimension names, as in `sequence > 512`.
        """
        first = {each.condition: each for each in reversed(self._decisions)}
        return [
            SizeDecision(condition, each.origin, each.kind)
            for each in reversed(first.values())
            if (condition := self.with_recipe_names(each.condition)) is not None
        ]

    def guards(self) -> list[Condition]:
        """Return every assumption about the sizes that torch, its kernels or trtbuild made.

        The ONNX graph checks none of these.
        """
        for _, size in self._sizes:
            if isinstance(size, torch.SymInt):
                environment = size.node.shape_env
                asserted = chain(*environment.deferred_runtime_asserts.values())
                guards = (each.expr for each in (*environment.guards, *asserted))
                found = dict.fromkeys([*guards, *self._assumed])
                return [
                    named for each in found if (named := self.with_recipe_names(each)) is not None
                ]
        return []

    def constants(self) -> dict[str, int]:
        """Return the dynamic sizes that torch has frozen, with their values."""
        values = ((n, s.node.expr if isinstance(s, torch.SymInt) else s) for n, s in self._sizes)
        return {name: int(value) for name, value in values if sympy.sympify(value).is_number}

    def positive(self) -> set[str]:
        """Return the names of the dimensions that sympy assumes to be positive.

        For these, torch records no guard when the model tests `n > 0`.
        """
        return {name for each, name in self._symbols().items() if each.is_positive}

    @contextmanager
    def recording(self, adapter: Adapter) -> Iterator[None]:
        """Record each place where the model turns a dynamic size into a Python bool or number.

        The trace keeps only the value that it saw there, so other sizes must be checked.
        """
        modules = module_paths(adapter)

        def recorded(convert: Any) -> Any:
            def conversion(value: Any) -> Any:
                expression, frame = value.node.expr, sys._getframe(1)
                while frame.f_back and frame.f_code.co_filename == torch.__file__:
                    frame = frame.f_back
                call = TorchCall("", [], None, frame, modules)
                if call.is_from_torch or not expression.free_symbols:
                    return convert(value)
                if listener := _listener.get(None):
                    listener(value, call)
                result = convert(value)
                self._decisions.append(_decision(value, expression, replace(call, result=result)))
                return result

            return conversion

        with ExitStack() as patches:
            patches.enter_context(assumptions.collected_in(self._assumed))
            patches.enter_context(size_keys.allowed(self._assumed.extend))
            for kind, names in _CONVERSIONS.items():
                for name in names:
                    patches.enter_context(mock.patch.object(kind, name, recorded(vars(kind)[name])))
            yield

    def _symbols(self) -> dict[Any, str]:
        return {
            getattr(size.node, private.ORIGINAL_SYMBOL): name
            for name, size in self._sizes
            if isinstance(size, torch.SymInt)
        }

    def with_recipe_names(self, condition: Condition) -> Condition | None:
        """Replace torch's size symbols in `condition`, such as `s0`, with names such as `batch`.

        Returns None if it has a symbol that is not an input dimension, such as a data-dependent
        size.
        """
        symbols = {each: conditions.symbol(name) for each, name in self._symbols().items()}
        return condition.xreplace(symbols) if condition.free_symbols <= symbols.keys() else None


class _Done(BaseException):
    """Raised to skip the work that torch.export does after it has run the model."""


def trace(
    adapter: Adapter, inputs: Sequence[TensorSpec], example: Sequence[Any], sizes: Sizes
) -> SizeTrace:
    """Trace the model with torch.export at `sizes`, and record where it branches on a size.

    Traced tensors hold no data, so calls such as `.item()` get their values from a real run on
    `example`.
    """
    result, replaying = SizeTrace(inputs), ValueReplayer()

    def observe(call: TorchCall) -> None:
        if call.name in CONVERSIONS:
            result.conversions.add(call.origin())
        for name in result.constants().keys() - result.frozen_by.keys():
            result.frozen_by[name] = call.name, call.origin()

    @contextmanager
    def watching(*tensors: Any) -> Iterator[None]:
        result.start(tensors)
        with replaying, CallObserver(adapter, observe):
            yield
        result.is_complete = True
        raise _Done

    if example:
        with adapter.in_initial_state():
            WithContext(adapter, lambda *_: replaying)(*(tensor.clone() for tensor in example))
    replaying.is_first_run = False
    tensors = tuple(torch.empty(s.shape_at(sizes), dtype=getattr(torch, s.dtype)) for s in inputs)
    auto = torch.export.Dim.AUTO
    axes = tuple({i: auto for i, size in enumerate(s.shape) if type(size) is str} for s in inputs)
    with (
        suppress(_Done, Exception),  # The decisions before a failure are still useful.
        adapter.in_initial_state(),
        translating_layers(adapter),
        private.export_config.patch(backed_size_oblivious=True),  # Sizes of 0 and 1 stay symbolic.
        result.recording(adapter),
        caching_shapes(),
    ):
        torch.export.export(
            WithContext(adapter, watching), tensors, dynamic_shapes=(axes,), strict=False
        )
    return result


def _decision(value: Any, expression: Any, call: TorchCall) -> SizeDecision:
    if isinstance(value, torch.SymBool):
        kind, condition = "branch", expression if call.result else sympy.Not(expression)
    elif isinstance(call.result, bool):
        kind, condition = "branch", (sympy.Ne if call.result else sympy.Eq)(expression, 0)
    else:
        kind, condition = "number", sympy.Eq(expression, call.result, evaluate=False)
    return SizeDecision(
        condition, call.origin(), "check" if escapes.only_checks(call.caller) else kind
    )
