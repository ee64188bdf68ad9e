"""Finds the functions whose control flow blocks an export, and exports with those converted."""

from __future__ import annotations

import gc
import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from traceback import walk_tb
from types import CodeType, FunctionType
from typing import Any

import torch

from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import ModelError, first_line
from trtbuild.frontends.source import ControlFlow, Export, ExportBlocked, NotNeeded, Visit
from trtbuild.frontends.torch.control_flow import folding, sites
from trtbuild.frontends.torch.control_flow.observer import Observer
from trtbuild.frontends.torch.control_flow.python.interpreter import Function
from trtbuild.frontends.torch.control_flow.python.scope import Enclosing
from trtbuild.frontends.torch.control_flow.python.source import Definition, definition_of
from trtbuild.frontends.torch.control_flow.sites import OPERATORS, Blocked, Site, Unconvertible
from trtbuild.frontends.torch.control_flow.tracing.paths import Raised
from trtbuild.frontends.torch.control_flow.tracing.sizes import DynamicSizes
from trtbuild.frontends.torch.control_flow.tracing.tracer import Tracer
from trtbuild.frontends.torch.explain import escapes
from trtbuild.frontends.torch.explain.call_watcher import TorchCall
from trtbuild.frontends.torch.guards import size_decisions
from trtbuild.frontends.torch.loading import patching
from trtbuild.frontends.torch.replacing import ReplacingAdapter
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec


class _Stop(BaseException):
    """Carries an error past torch's exporter, which would try again with another tracer."""

    def __init__(self, error: ModelError) -> None:
        super().__init__()
        self.error = error


class Conversion:
    """Converts the control flow of one model, and remembers what it has learned between exports."""

    def __init__(self, adapter: ReplacingAdapter, profiles: Sequence[Profile]) -> None:
        self._adapter, self._profiles = adapter, profiles
        self._functions: dict[CodeType, tuple[Definition, list[FunctionType]]] = {}
        self._tracers: list[Tracer] = []
        self._on_sizes = False
        self._kept: dict[str, Unconvertible] = {}
        """Why each branch on a size that could not be converted is left to Python, by its line."""
        self.has_loop = False
        """Whether the model has a `for` over a dynamic axis, as far as a plain export saw."""
        self.has_size_branches = False
        """Whether the model has an `if` on a size that goes both ways inside the profiles."""
        self._refusal: Unconvertible | None = None

    def export_unless_it_loops(self, export: Callable[[], Export]) -> Export:
        """Call a plain `export`, but raise NotNeeded at a loop over a dynamic axis.

        The export would unroll that loop, which takes long and gives a graph for one length.
        """

        def on_size(value: Any, call: TorchCall) -> None:
            is_a_length = isinstance(value, torch.SymInt) and value.node.expr.is_polynomial()
            if is_a_length and escapes.counts_by_one(call.caller):
                raise _Stop(NotNeeded("the model loops over a dynamic axis"))

        self.has_loop = self.has_size_branches = False
        try:
            with size_decisions.reported_to(on_size):
                return export()
        except _Stop as stop:
            self.has_loop = True
            raise stop.error from None

    def export(
        self, export: Callable[[], Export], inputs: Sequence[TensorSpec], *, on_sizes: bool
    ) -> Export:
        """Call `export` until no function blocks it, converting one more each time.

        Branches on sizes are converted only with `on_sizes`, since most of them have one side that
        is right for every size. Raises NotNeeded if there is nothing to convert.
        """
        self._on_sizes, self._refusal = on_sizes, None
        tracing = partial(self._tracing, inputs, _weights(self._adapter.wrapped_model))
        while True:
            self._tracers = []
            try:
                with self._adapter.calling_inside(tracing):
                    return self._folded(export())
            except _Stop as stop:
                raise stop.error from None
            except (Blocked, Unconvertible) as error:
                if refusal := self._remedy(error):
                    self._refusal = refusal
                    raise ExportBlocked(refusal.cause, [refusal.blocker]) from None

    def blockers(self) -> list[Blocker]:
        """Return what could not be converted, after a failed export."""
        return [each.blocker for each in (*self._kept.values(), self._refusal) if each]

    def is_converted(self, line: str) -> bool:
        """Return whether the function at `file:line` is one that the last export converted."""
        file, _, number = line.rpartition(":")
        return any(each.holds(file, int(number or 0)) for each, _ in self._functions.values())

    def visit(self, run: Callable[[], object]) -> Visit:
        """Return which way the converted branches and loops go while `run` calls the model."""
        observer = Observer()
        with self._adapter.calling_inside(lambda *_: self._interpreting(observer)):
            run()
        return observer.visit

    def _remedy(self, error: Blocked | Unconvertible) -> Unconvertible | None:
        """Change what the next export converts. Return the refusal if nothing is left to try."""
        if isinstance(error, Blocked):
            if self._add_functions(error):
                return None
            error = Unconvertible(
                replace(error.site, keyword=sites.NEEDS_A_VALUE),
                "this line needs the value of a tensor or of a dynamic size in Python, and the "
                "source of its function cannot be found or told apart, so it cannot be converted",
                "define the function with `def`, in a file",
            )
        found = self._tracers[-1].found if self._tracers else {}
        suspects = (error.site, *error.inside, *reversed(found))
        on_sizes = (s for s in suspects if found.get(s) is False and s.keyword == "if")
        site = next((each for each in on_sizes if each.place not in self._kept), None)
        if site is None or not self._on_sizes:
            return error
        self._kept[site.place] = error
        return None

    def _add_functions(self, blocked: Blocked) -> bool:
        """Convert the function at the blocked line, and the functions that it is nested in."""
        count = len(self._functions)
        for code in blocked.stack:
            if code.co_filename != blocked.site.file or code in self._functions:
                continue
            definition = definition_of(code)
            if definition and definition.holds(blocked.site.file, blocked.site.line):
                users = gc.get_referrers(code)
                self._functions[code] = definition, [f for f in users if type(f) is FunctionType]
        return len(self._functions) > count

    @contextmanager
    def _tracing(
        self, inputs: Sequence[TensorSpec], real: dict[str, Any], *tensors: Any
    ) -> Iterator[None]:
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("control flow is converted only by torch.export's non-strict mode")
        model, sizes = self._adapter.wrapped_model, DynamicSizes(inputs, tensors, self._profiles)
        weights = [(each, real[name]) for name, each in _weights(model).items() if name in real]
        tracer = Tracer(sizes, tensors, weights, self._is_kept)
        self._tracers.append(tracer)
        is_export = len(self._tracers) == 1  # Later traces only look for other paths.
        try:
            with size_decisions.reported_to(self._on_size), self._interpreting(tracer):
                yield
        except Raised as raised:
            raise _Stop(
                ModelError(f"every path ends at the `raise` at {raised.site.place}")
            ) from None
        except Exception as error:
            if not is_export:
                raise
            if not self._functions:
                raise _Stop(NotNeeded("the trace fails before any control flow")) from error
            raise _failure(error) from error
        if is_export and (reason := self._why_not_needed(tracer)):
            raise _Stop(NotNeeded(reason))

    def _why_not_needed(self, tracer: Tracer) -> str:
        """Say why the export of this trace is of no use, or return "" if it is."""
        on_data = any(tracer.found.values())
        if not self._on_sizes and on_data and self.has_size_branches:
            # Keeping only one side of a branch on a size would need a check on every data path.
            return "branches on sizes must be converted along with those on data"
        adds_something = not self._on_sizes or any(site.keyword != "for" for site in tracer.found)
        return "" if self._functions and (adds_something or on_data) else "nothing is converted"

    @contextmanager
    def _interpreting(self, tracer: Tracer) -> Iterator[None]:
        with ExitStack() as undo:
            for code, (definition, functions) in self._functions.items():
                interpreted = Function(definition, tracer)
                for function in [each for each in functions if each.__code__ is code]:
                    original = patching.copy_of(function)
                    call = interpreted.bound(inspect.signature(original), Enclosing(original))
                    patching.redirect(function, call, undo)
            with tracer:
                yield

    def _is_kept(self, site: Site) -> bool:
        return not self._on_sizes or site.place in self._kept

    def _on_size(self, value: Any, call: TorchCall) -> None:
        """Stop the trace if the model is about to depend on one value of a dynamic size."""
        sizes, frame = self._tracers[-1].sizes, call.caller
        is_plain = sites.is_in_the_model(frame) and OPERATORS not in frame.f_globals
        if not isinstance(value, torch.SymBool):
            if is_plain and sizes.varies(value) and _calls_range(frame):
                raise Blocked(frame)
        elif not sizes.follows_inputs(value):
            if is_plain:
                raise Blocked(frame)
        elif not isinstance(sizes.decide(value), bool) and not escapes.only_checks(frame):
            self.has_size_branches = True
            if is_plain and self._on_sizes and definition_of(frame.f_code) is not None:
                raise Blocked(frame)

    def _folded(self, export: Export) -> Export:
        tracer = self._tracers[0]
        made = folding.fold(export.graph, export.origins, tracer.marked, tracer.marked_on_sizes)
        converted = [
            ControlFlow(
                site, site.function, site.place, site.keyword, made.get(site, "Where"), on_data
            )
            for site, on_data in sorted(tracer.found.items())
            if site in made or site.keyword == "if"
        ]
        warnings = [
            f"the plan leaves out the `{site.keyword}` at {site.place}: where the model would "
            "raise an error for its data, the plan returns a result"
            for site in sorted(tracer.assertions)
        ]
        return replace(export, control_flow=converted, warnings=[*export.warnings, *warnings])


def _failure(error: Exception) -> BaseException:
    """Return what to raise for a trace that failed outside any branch or loop."""
    lines = [(f, line) for f, line in walk_tb(error.__traceback__) if sites.is_in_the_model(f)]
    what = f"{type(error).__name__}: {first_line(error)}"
    if not lines:
        return _Stop(ModelError(what))
    return Unconvertible(
        Site(lines[-1][0].f_code.co_filename, lines[-1][1], "torch.export"),
        f"converting the model's control flow needs torch.export, which fails here with {what}",
        "write this line with other torch functions, and with shapes that do not depend on data",
    )


def _weights(model: Any) -> dict[str, Any]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _calls_range(frame: Any) -> bool:
    return "range(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
