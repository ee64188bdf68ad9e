"""Runs the statements of a function, and hands its branches and loops to the trace."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch

from trtbuild.frontends.torch.control_flow.python import source, stand_ins
from trtbuild.frontends.torch.control_flow.python.compiling import VALUE, Compiler
from trtbuild.frontends.torch.control_flow.python.operators import Operators
from trtbuild.frontends.torch.control_flow.python.scope import Scope
from trtbuild.frontends.torch.control_flow.python.source import Definition
from trtbuild.frontends.torch.control_flow.sites import (
    NEEDS_A_VALUE,
    OPERATORS,
    SIDE_EFFECT,
    Site,
    Unconvertible,
)
from trtbuild.frontends.torch.control_flow.tracing import loops, sequences, values
from trtbuild.frontends.torch.control_flow.tracing.loops import Loop
from trtbuild.frontends.torch.control_flow.tracing.paths import (
    ARGUMENTS,
    RESULT,
    Jump,
    Outcome,
    Paths,
    Raised,
)
from trtbuild.frontends.torch.control_flow.tracing.side_effects import Watch
from trtbuild.frontends.torch.control_flow.tracing.tracer import SIDE_EFFECT_FIX, Condition, Tracer
from trtbuild.frontends.torch.explain.escapes import only_raises_or_logs

_MOST_RECURSIONS = 8
_UNSUPPORTED = (ast.Yield, ast.YieldFrom, ast.Await, ast.Match)


class Function:
    """Stands in for a Python function during one trace."""

    def __init__(self, definition: Definition, tracer: Tracer) -> None:
        self.definition, self.tracer, self.compiler = definition, tracer, _compiler(definition)
        node = definition.node
        self.body: list[ast.stmt] = (
            [ast.copy_location(ast.Return(node.body), node.body)]
            if isinstance(node, ast.Lambda)
            else node.body
        )
        nodes = list(source.walk(self.body))
        declarations = (each for each in nodes if isinstance(each, ast.Global | ast.Nonlocal))
        self.shared = frozenset(name for each in declarations for name in each.names)
        self.names = {each.id for each in nodes if isinstance(each, ast.Name)}
        self._depths: list[int] = []
        for each in nodes:
            if isinstance(each, _UNSUPPORTED):
                raise Unconvertible(
                    self.site(each, type(each).__name__.lower()),
                    "this function branches or loops on a tensor, and trtbuild cannot convert a "
                    "generator, a coroutine or a `match`",
                    "move the branch or the loop into a plain function of its own",
                )

    def bound(self, signature: inspect.Signature, outer: MutableMapping[str, Any]) -> Any:
        """Return a callable that interprets the function. `outer` has its closure and globals."""

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            self._depths.append(self.tracer.depth)
            try:
                self._refuse_recursion()
                return _Call(self, outer, arguments.arguments).run()
            finally:
                self._depths.pop()

        return call

    def site(self, node: Any, keyword: str) -> Site:
        return Site(self.definition.file, node.lineno, keyword, self.definition.title)

    def _refuse_recursion(self) -> None:
        if len(set(self._depths)) > _MOST_RECURSIONS:
            raise Unconvertible(
                self.site(self.definition.node, "recursion"),
                "this function calls itself until a tensor meets a condition, and a plan cannot",
                "write it as a `while` loop",
            )


@lru_cache(maxsize=256)
def _compiler(definition: Definition) -> Compiler:
    return Compiler(definition)


class _Call:
    """Interprets one call of a `Function`."""

    def __init__(
        self, function: Function, outer: MutableMapping[str, Any], arguments: dict[str, Any]
    ) -> None:
        self._function, self._tracer, self._compiler = function, function.tracer, function.compiler
        self._scope = scope = Scope(outer, function.shared)
        self._paths = Paths(self._tracer, scope)
        self._operators = Operators(self._paths, function.site(function.definition.node, "def"))
        self._depth, self._watch = self._tracer.depth, Watch(dict, {})
        mutable = [each for each in arguments.values() if isinstance(each, list | dict)]
        scope.update(arguments, **{OPERATORS: self._operators, ARGUMENTS: mutable})

    def run(self) -> Any:
        last = ast.copy_location(ast.Return(None), self._function.body[-1])
        self._block([*self._function.body, last])
        for each in values.leaves(values.snapshot(result := self._scope[RESULT])):
            if isinstance(each, values.Unusable):
                raise each.error
        return result

    def _block(self, statements: Sequence[ast.stmt]) -> Outcome:
        return self._paths.in_turn(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> Outcome:
        match node:
            case ast.If():
                return self._if(node)
            case ast.For():
                return self._with_else(node, self._for(node))
            case ast.While():
                return self._with_else(node, self._while(node))
            case ast.Return(value):
                self._scope[RESULT] = value and self._value(node, value)
                return Jump.RETURN
            case ast.Break() | ast.Continue():
                return Jump[type(node).__name__.upper()]
            case ast.With():
                return self._with(node)
            case ast.Try():
                return self._try(node)
            case ast.FunctionDef():
                self._define(node)
            case ast.Raise() if self._tracer.depth:
                raise Raised(self._function.site(node, "raise"))
            case ast.Assert(test):
                if (holds := self._test(node, test)) is False:
                    self._run(node, self._compiler.statement(node))
                elif torch.is_tensor(holds):
                    self._tracer.assertions.add(self._function.site(node, "assert"))
            case ast.Global() | ast.Nonlocal():
                pass
            case _:
                self._run(node, self._compiler.statement(node))
        return Jump.NEXT

    def _run(self, statement: ast.stmt, code: Any) -> Any:
        """Run compiled code, and refuse it if it has a side effect inside a branch or a loop."""
        self._operators.statement = site = self._function.site(statement, SIDE_EFFECT)
        result = eval(code, self._scope)
        if self._tracer.depth > self._depth and (changed := self._watch.change()):
            raise Unconvertible(
                site,
                f"this line changes `{changed}` inside a branch or a loop on a tensor. That is a "
                "side effect, which a plan cannot have",
                SIDE_EFFECT_FIX,
            )
        return result

    def _value(self, statement: ast.stmt, node: ast.expr) -> Any:
        return self._run(statement, self._compiler.expression(node))

    def _test(self, statement: ast.stmt, node: ast.expr) -> Condition:
        return self._run(statement, self._compiler.test(node))

    def _assign(self, statement: ast.stmt, target: ast.expr, value: Any) -> None:
        self._scope[VALUE] = value
        self._run(statement, self._compiler.assignment(target))
        del self._scope[VALUE]

    def _watch_objects(self) -> None:
        """Start to watch for side effects, unless an outer branch or loop has done so already."""
        if self._tracer.depth == self._depth and torch.compiler.is_exporting():
            self._watch = Watch(
                partial(self._scope.outer_values, self._function.names), self._paths.save().items
            )

    def _if(self, node: ast.If) -> Outcome:
        site, condition = self._function.site(node, "if"), self._test(node, node.test)
        if not isinstance(condition, bool):
            if only_raises_or_logs(node):
                if torch.is_tensor(condition):
                    raises = (each for each in source.walk([node]) if isinstance(each, ast.Raise))
                    self._tracer.assertions |= {self._function.site(n, "raise") for n in raises}
                return Jump.NEXT
            self._watch_objects()
        self._tracer.note_branch(site, condition)
        sides = (partial(self._block, each) for each in (node.body, node.orelse))
        return self._paths.branch(site, condition, *sides)

    def _for(self, node: ast.For) -> Outcome:
        def trip(item: Any) -> Outcome:
            self._assign(node, node.target, item)
            return self._block(node.body)

        return self._over(node, self._value(node, node.iter), trip)

    def _while(self, node: ast.While) -> Outcome:
        if (counting := source.counting(node)) and (
            items := self._counted(node, counting)
        ) is not None:

            def trip(counter: Any) -> Outcome:
                self._scope[counting.counter] = counter
                return self._block(node.body)

            return self._over(node, items, trip)
        site, test = self._function.site(node, "while"), partial(self._test, node, node.test)
        loop = Loop(site, lambda _: self._block(node.body), test=test)

        def trips() -> Iterator[Outcome]:
            self._tracer.note_trips(site, 0, is_new=True)
            for count in itertools.count(1):
                if (condition := test()) is False:
                    return
                self._tracer.note_trips(site, count)
                outcome = self._certain_trip(node, loop, None) if condition is True else None
                if outcome is None:
                    yield self._as_a_loop_or_unrolled(loop, condition)
                    return
                yield outcome

        return self._paths.in_turn(trips())

    def _as_a_loop_or_unrolled(self, loop: Loop, condition: Condition) -> Outcome:
        """Convert a `while` to a Loop. If that fails, unroll it, provided that it ends soon."""
        self._watch_objects()
        result = loops.attempt(self._paths, loop, condition)
        if not isinstance(result, Unconvertible):
            return result
        if torch.is_tensor(condition) and result.site.keyword != NEEDS_A_VALUE:
            raise result
        return loops.unroll(self._paths, loop, condition, result)

    def _counted(self, node: ast.While, counting: source.Counting) -> Any:
        """Return the values that a `while` counts through, if only sizes decide them."""
        start, bound = self._scope[counting.counter], self._value(node, counting.bound)
        if not all(isinstance(each, int | torch.SymInt) for each in (start, bound)):
            return None
        bounds = start, bound + counting.past_bound, counting.step
        steps = stand_ins.call("range", bounds, {})
        return range(*bounds) if steps is NotImplemented else steps

    def _over(
        self, node: ast.For | ast.While, items: Any, trip: Callable[[Any], Outcome]
    ) -> Outcome:
        """Run a loop over items. It becomes a Loop if its number of trips is not fixed."""
        site = self._function.site(node, type(node).__name__.lower())
        loop = Loop(site, trip, sequences.steps_of(items))
        if sequences.is_dynamic(items):
            self._watch_objects()
            return loops.trace(self._paths, loop)

        def trips() -> Iterator[Outcome]:
            steps = loop.steps
            self._tracer.note_trips(site, 0, is_new=True)
            for number, item in enumerate(items):
                self._tracer.note_trips(site, number + 1)
                if steps is None:
                    yield self._paths.redirected(trip(item), Jump.CONTINUE, Jump.NEXT)
                elif (outcome := self._certain_trip(node, loop, item)) is not None:
                    yield outcome
                elif (outcome := self._rest_as_a_loop(loop, steps.after(number))) is not None:
                    yield outcome
                    return
                else:
                    steps = None
                    yield self._paths.redirected(trip(item), Jump.CONTINUE, Jump.NEXT)

        return self._paths.in_turn(trips())

    def _certain_trip(self, node: ast.For | ast.While, loop: Loop, item: Any) -> Outcome | None:
        """Run one trip. If it turns out that it may be the last, undo it and return None."""
        paths = self._paths
        if not source.may_end_early(node):
            return paths.redirected(loop.trip(item), Jump.CONTINUE, Jump.NEXT)
        before = paths.save()
        with self._tracer.region(loop.site, None) as region:
            outcome = paths.redirected(loop.trip(item), Jump.CONTINUE, Jump.NEXT)
        if isinstance(outcome, Jump) or Jump.NEXT not in outcome:
            return outcome
        self._tracer.undo(region)
        paths.load(before)
        return None

    def _rest_as_a_loop(self, loop: Loop, steps: sequences.Steps) -> Outcome | None:
        """Convert the remaining trips of a fixed count, or return None to have them unrolled."""
        self._watch_objects()
        result = loops.attempt(self._paths, Loop(loop.site, loop.trip, steps))
        if isinstance(result, Unconvertible) and steps.count > loops.MOST_UNROLLED:
            raise result
        return None if isinstance(result, Unconvertible) else result

    def _with_else(self, node: ast.For | ast.While, outcome: Outcome) -> Outcome:
        """Finish a loop: run its `else` unless it was left early, and go on from its `break`."""
        if not node.orelse:
            return self._paths.redirected(outcome, Jump.BREAK, Jump.NEXT)
        outcome = self._paths.redirected(outcome, Jump.BREAK, Jump.PAST_ELSE)
        outcomes = itertools.chain([outcome], map(self._statement, node.orelse))
        return self._paths.redirected(self._paths.in_turn(outcomes), Jump.PAST_ELSE, Jump.NEXT)

    def _with(self, node: ast.With) -> Outcome:
        with ExitStack() as contexts:
            for item in node.items:
                value = contexts.enter_context(self._value(node, item.context_expr))
                if item.optional_vars:
                    self._assign(node, item.optional_vars, value)
            return self._block(node.body)
        return Jump.NEXT  # A context has swallowed an exception.

    def _try(self, node: ast.Try) -> Outcome:
        try:
            try:
                outcome = self._block(node.body)
            except Exception as error:
                for handler in node.handlers:
                    if not handler.type or isinstance(error, self._value(node, handler.type)):
                        self._scope.update({handler.name: error} if handler.name else {})
                        return self._block(handler.body)
                raise
            return self._paths.in_turn(
                itertools.chain([outcome], map(self._statement, node.orelse))
            )
        finally:
            self._block(node.finalbody)

    def _define(self, node: ast.FunctionDef) -> None:
        """Define a nested function, which is interpreted too."""
        outer = self._function.definition
        function = Function(Definition(outer.file, node, outer.owner), self._tracer)
        signature = inspect.signature(self._run(node, self._compiler.signature(node)))
        result = function.bound(signature, self._scope)
        for decorator in reversed(node.decorator_list):
            result = self._value(node, decorator)(result)
        self._scope[node.name] = result
