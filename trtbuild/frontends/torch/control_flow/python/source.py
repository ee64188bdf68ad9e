"""Finds the syntax tree of a function, and answers questions about its statements."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

Function = ast.FunctionDef | ast.Lambda
_LOOPS = (ast.For, ast.While)
_STEPS = {ast.Add: 1, ast.Sub: -1}
_BOUNDS = {ast.Lt: (1, 0), ast.LtE: (1, 1), ast.Gt: (-1, 0), ast.GtE: (-1, -1)}


@dataclass(frozen=True)
class Definition:
    """Holds the syntax tree of a `def` or a `lambda`."""

    file: str
    node: Function
    owner: str
    """The name of the class that it is in, if any."""

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @property
    def title(self) -> str:
        return f"{self.owner}.{self.name}" if self.owner else self.name

    def holds(self, file: str, line: int) -> bool:
        return file == self.file and self.node.lineno <= line <= (self.node.end_lineno or 0)


def definition_of(code: CodeType) -> Definition | None:
    """Return the source that `code` was compiled from, or None if it is missing or ambiguous."""
    linecache.checkcache(file := code.co_filename)
    found = [
        each
        for each in _definitions(file, "".join(linecache.getlines(file)))
        if each.name == code.co_name and _first_line(each.node) == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


@lru_cache(maxsize=16)
def _definitions(file: str, text: str) -> list[Definition]:
    def inside(parent: ast.AST, owner: str) -> Iterator[Definition]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, Function):
                yield Definition(file, node, owner)
            yield from inside(node, node.name if isinstance(node, ast.ClassDef) else owner)

    return list(inside(ast.parse(text), ""))


def _first_line(node: Function) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def walk(nodes: Iterable[ast.AST], skipping: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """Yield the nodes and all that is in them, except in nested functions and in `skipping`."""
    for node in nodes:
        yield node
        if not isinstance(node, (ast.FunctionDef, ast.Lambda, ast.ClassDef, *skipping)):
            yield from walk(ast.iter_child_nodes(node), skipping)


def may_end_early(loop: ast.For | ast.While) -> bool:
    """Return whether the loop has a `break` of its own, or a `return`."""
    has_break = any(isinstance(each, ast.Break) for each in walk(loop.body, _LOOPS))
    return has_break or any(isinstance(each, ast.Return) for each in walk(loop.body))


@dataclass(frozen=True)
class Counting:
    """Describes a `while` that counts like a `for`, as in `while t < length: ...; t += 1`."""

    counter: str
    bound: ast.expr
    past_bound: int
    """What to add to the bound, to get the `stop` of the equivalent `range`."""
    step: int


def counting(loop: ast.While) -> Counting | None:
    """Return how the loop counts, if its number of trips follows from its first line."""
    match loop.test:
        case ast.Compare(ast.Name(counter), [op], [bound]) if type(op) in _BOUNDS:
            direction, past_bound = _BOUNDS[type(op)]
        case _:
            return None
    stored = [
        each.id
        for each in walk(loop.body)
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    ]
    bound_changes = any(isinstance(n, ast.Name) and n.id in stored for n in ast.walk(bound))
    may_skip = any(isinstance(each, ast.Continue) for each in walk(loop.body, _LOOPS))
    if bound_changes or may_skip or stored.count(counter) != 1:
        return None
    for statement in loop.body:
        if (step := _increment(statement, counter)) * direction > 0:
            return Counting(counter, bound, past_bound, step)
    return None


def _increment(statement: ast.stmt, counter: str) -> int:
    """Return the constant that the statement adds to the variable `counter`, or else 0."""
    match statement:
        case ast.AugAssign(ast.Name(name), op, ast.Constant(int(by))) if name == counter:
            return _STEPS.get(type(op), 0) * by
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(read), op, ast.Constant(int(by)))):
            return _STEPS.get(type(op), 0) * by if name == read == counter else 0
    return 0
