"""Compiles single statements and expressions of a function, for the interpreter to run.

A tensor cannot overload `and`, `not`, `a if test else b` or `int(x)`. So these become calls of the
methods of `Operators`. The code keeps its file and its lines, for tracebacks and origins.
"""

from __future__ import annotations

import ast
import copy
from types import CodeType
from typing import Any

from trtbuild.frontends.torch.control_flow.python.source import Definition
from trtbuild.frontends.torch.control_flow.python.stand_ins import STAND_INS
from trtbuild.frontends.torch.control_flow.sites import OPERATORS

VALUE = "<value>"
"""The variable from which the code of `Compiler.assignment` reads."""
_ITEMS = "<items>"


class Compiler:
    """Compiles the nodes of one function on demand, and caches the code."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._compiled: dict[tuple[ast.AST, str], CodeType] = {}

    def statement(self, node: ast.stmt) -> CodeType:
        return self._once(node, "exec", lambda r, n: ast.Module([r.visit(n)], []))

    def expression(self, node: ast.expr) -> CodeType:
        return self._once(node, "eval", lambda r, n: ast.Expression(r.visit(n)))

    def test(self, node: ast.expr) -> CodeType:
        """Compile an expression of which only the truth matters."""
        return self._once(node, "eval test", lambda r, n: ast.Expression(r.test(n)))

    def assignment(self, target: ast.expr) -> CodeType:
        def assign(rewriter: _Rewriter, node: ast.expr) -> ast.Module:
            statement = ast.Assign([rewriter.visit(node)], ast.Name(VALUE, ast.Load()))
            return ast.Module([ast.copy_location(statement, node)], [])

        return self._once(target, "exec", assign)

    def signature(self, node: ast.FunctionDef) -> CodeType:
        """Compile an expression that gives a function with the same parameters and defaults."""

        def empty(rewriter: _Rewriter, function: ast.FunctionDef) -> ast.Expression:
            for each in ast.walk(function.args):
                if isinstance(each, ast.arg):
                    each.annotation = None
            made = ast.Lambda(rewriter.visit(function.args), ast.Constant(None))
            return ast.Expression(ast.copy_location(made, function))

        return self._once(node, "eval", empty)

    def _once(self, node: ast.AST, mode: str, rewrite: Any) -> CodeType:
        if (node, mode) not in self._compiled:
            tree = rewrite(_Rewriter(self._definition), copy.deepcopy(node))
            file, name = self._definition.file, self._definition.name
            code = compile(ast.fix_missing_locations(tree), file, mode.split()[0])
            self._compiled[node, mode] = code.replace(co_name=name)
        return self._compiled[node, mode]


class _Rewriter(ast.NodeTransformer):
    """Replaces each operator that a tensor cannot overload with a call to `Operators`."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression so that it gives a `Condition`."""
        match node:
            case ast.BoolOp(op, values):
                operands = (_lazy(self.test(each)) for each in values)
                return _call("all_of" if isinstance(op, ast.And) else "any_of", node, *operands)
            case ast.UnaryOp(ast.Not(), operand):
                return _call("negate", node, self.test(operand))
        return _call("truth", node, self.visit(node))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self.test(node) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        *others, result = (self.visit(each) for each in node.values)
        for each in reversed(others):
            result = _call(f"{type(node.op).__name__.lower()}_", each, each, _lazy(result))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        sides = (_lazy(self.visit(each)) for each in (node.body, node.orelse))
        return _call("choose", node, self.test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        names = [ast.Constant(type(op).__name__) for op in node.ops]
        operands = [_lazy(self.visit(each)) for each in node.comparators]
        lists = (ast.List(list(each), ast.Load()) for each in (names, operands))
        return _call("compare", node, self.visit(node.left), *lists)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        """Assign through a call, since the expression may have been moved into a lambda."""
        return _call("assign", node, ast.Constant(node.target.id), self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        old = ast.Name(node.target.id, ast.Load())
        update = _call("update", node, old, ast.Constant(type(node.op).__name__), node.value)
        return ast.copy_location(ast.Assign([node.target], update), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Drop the annotation, which Python does not evaluate inside a function."""
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        plain = ast.Assign([self.visit(node.target)], self.visit(node.value))
        return ast.copy_location(plain, node)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        self.generic_visit(node)
        first = node.generators[0]
        items, first.iter = first.iter, ast.Name(_ITEMS, ast.Load())
        return _call("comprehend", node, items, _lazy(node, _ITEMS))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        return self.visit_ListComp(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self._definition.owner.lstrip("_")
        if owner and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{owner}{node.attr}"  # Python mangles names only inside a class.
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        self.generic_visit(node)
        if name == "super" and not node.args:
            parameters = self._definition.node.args
            first = [*parameters.posonlyargs, *parameters.args][0].arg
            node.args = [ast.Name(each, ast.Load()) for each in ("__class__", first)]
        elif name in STAND_INS:
            node.func = _call("stand_in", node, ast.Constant(name), node.func)
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "item" and not node.args:
            return _call("item", node, node.func.value)
        return node


def _call(method: str, at: ast.expr | ast.stmt, *arguments: ast.expr) -> ast.expr:
    """Return a call of a method of `Operators`, whose first argument is the position of `at`."""
    position = ast.Constant((at.lineno, at.col_offset))  # type: ignore[arg-type]
    function = ast.Attribute(ast.Name(OPERATORS, ast.Load()), method, ast.Load())
    call = ast.copy_location(ast.Call(function, [position, *arguments], []), at)
    # Python puts a method call on the last line of the method's name.
    function.lineno = function.end_lineno = at.lineno
    function.col_offset = function.end_col_offset = at.col_offset
    return call


def _lazy(body: ast.expr, *parameters: str) -> ast.expr:
    arguments = ast.arguments([], [ast.arg(each) for each in parameters], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, body), body)
