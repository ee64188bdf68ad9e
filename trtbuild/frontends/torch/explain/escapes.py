"""Finds the lines where a model turns a tensor's data or size into a plain Python value.

Such a conversion, as in `x.item()` or `if x.sum() > 0`, is called an escape here. A trace records
the value as a constant, so the graph is wrong for other inputs.

TorchScript's tracer represents sizes as tensors too. So every escape is a torch call that can be
intercepted, and the traced graph shows which inputs the value came from.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from trtbuild.diagnosis.export_causes import DATA, SIZE
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import listed
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter
from trtbuild.frontends.torch.explain.call_watcher import (
    CONVERSIONS,
    CallObserver,
    TorchCall,
    WithContext,
)
from trtbuild.frontends.torch.exporting import custom_ops
from trtbuild.frontends.torch.guards import symbolic_builtins
from trtbuild.records.graph import Origin, TensorSpec

_INDEX = "an index, a count or a string"
_RANGE = "range()"
_SPELLINGS = {
    "__bool__": ("branch", "if"),
    "__int__": ("number", "int()"),
    "__float__": ("number", "float() or math.*"),
    "__index__": ("number", _INDEX),
    "__array__": ("number", "numpy"),
    "__contains__": ("branch", "in"),
    **{name: ("branch", f"torch.{name}") for name in ("allclose", "equal", "is_nonzero")},
}
_SPLITS = ("__iter__", "unbind", "split", "chunk", "tensor_split")
_READS_ONLY_THE_SHAPE = re.compile(r"aten::(size|numel|\w+_like|new_\w+)")
_READS_ONLY_ITS_FIRST = re.compile(r"aten::\w+_as")
_SHAPED_BY_DATA = re.compile(r"aten::(nonzero\w*|argwhere|masked_select|_?unique\w*)")
_DRAWS_NOISE = re.compile(r"aten::(rand\w*|bernoulli_?|multinomial|normal_?|uniform_)")
_ONLY_REPORTS = re.compile(r"print|(\w+\.)*(warn\w*|debug|info|error|log_\w+)")


@dataclass(frozen=True)
class EscapeSite:
    """Identifies a line of the model that turns a tensor or a size into a Python value."""

    kind: str
    op: str
    origin: Origin


@dataclass
class Escape:
    """Records the Python values that one line read from tensors, and the inputs they depend on."""

    values: list[Any] = field(default_factory=list)
    data: set[str] = field(default_factory=set)
    """The names of the inputs whose contents the value depends on."""
    follows_sizes: bool = False
    """Whether the value depends on the shape of an input, or on a shape tensor."""
    bounds: set[int] = field(default_factory=set)
    """The numbers that a size is compared with."""
    has_stand_in: bool = False
    """Whether the dynamo exporter may keep the size dynamic, as in `int(n)` or `str(x.shape)`."""


Escapes = dict[EscapeSite, Escape]


def watch(adapter: Adapter, inputs: Sequence[TensorSpec], example: tuple[Any, ...]) -> Escapes:
    """Trace the model with TorchScript, and find each line that converts a tensor to Python."""
    escapes: Escapes = defaultdict(Escape)
    # This maps each traced input to its name, or to None if it is a shape tensor.
    contents: dict[int, str | None] = {}

    def observe(call: TorchCall) -> None:
        if not (found := _escape(call)) or only_checks(call.caller):
            return
        if custom_ops.is_inside_symbolic(call.caller):  # The graph will not hold this code.
            return
        kind, op, value = found
        escape = escapes[EscapeSite(kind, op, call.origin())]
        escape.values.append(value)
        escape.has_stand_in = op == _INDEX or symbolic_builtins.is_converting()
        if kind == "padding":
            escape.data.add("lengths")
        elif kind != "rank" and not _tests_is_tracing(call.caller):
            by_content = call.name in CONVERSIONS
            for tensor in filter(torch.is_tensor, call.arguments[: None if by_content else 1]):
                _trace_back(private.traced_value(tensor), by_content, contents, escape)
            if _unbinds_columns(call):
                escape.data.clear()

    def watching(*tensors: Any) -> CallObserver:
        for spec, tensor in zip(inputs, tensors, strict=True):
            contents[private.traced_value(tensor).unique()] = None if spec.values else spec.name
        return CallObserver(adapter, observe)

    with adapter.in_initial_state():
        copies = tuple(tensor.clone() for tensor in example)
        torch.jit.trace(WithContext(adapter, watching), copies, check_trace=False)
    # `len()` also calls `__index__`, which must not be reported a second time.
    lengths = {site.origin for site in escapes if site.op == "len()"}
    repeated = {site for site in escapes if site.op in (_INDEX, _RANGE) and site.origin in lengths}
    return {site: escape for site, escape in escapes.items() if site not in repeated}


def on_data(escapes: Escapes, *, padding: bool = True) -> list[Blocker]:
    """Report the tensor-to-Python conversions, such as `.item()`, that depend on input data.

    Each one prevents a correct export, and is returned as a `Blocker` with its line and a fix.
    """
    return [
        _blocker(site, DATA[site.kind], escape.data)
        for site, escape in escapes.items()
        if escape.data and (padding or site.kind != "padding")
    ]


def on_sizes(
    escapes: Escapes, resized: Iterable[tuple[str, Escapes]], deciding: Container[Origin]
) -> list[Blocker]:
    """Report the tensor-to-Python conversions whose value changes with a dynamic dimension.

    `resized` pairs a dimension's name with the conversions seen in a run that changed only that
    dimension. An `int()` or `float()` that `symbolic_builtins` keeps dynamic is harmless, unless
    its line is in `deciding`: the lines that need a concrete size.
    """
    dimensions = defaultdict(set)
    for dimension, others in resized:
        for site, escape in escapes.items():
            pairs = zip(escape.values, others.get(site, Escape()).values, strict=False)
            is_followed = escape.has_stand_in and site.origin not in deciding
            if not (escape.data or is_followed) and any(one != other for one, other in pairs):
                dimensions[site].add(dimension)
    return [size_blocker(s, dimensions[s]) for s in escapes if s in dimensions]


def is_control_flow(site: EscapeSite, escape: Escape) -> bool:
    """Return whether converting the function's control flow would remove this escape."""
    is_scalar = site.kind == "number" and site.op not in ("numpy", ".numpy()", ".tolist()")
    return site.kind in ("branch", "loop") or (is_scalar and bool(escape.data))


def branch_thresholds(escapes: Escapes) -> set[int]:
    """Return the sizes at which an `if` in the model may switch branches.

    These are n and n + 1 for each constant n in a condition, so `if length > 512` gives 512 and
    513.
    """
    bounds = {n for site, each in escapes.items() if site.kind == "branch" for n in each.bounds}
    return {n + past for n in bounds for past in (0, 1)}


def size_blocker(site: EscapeSite, dimensions: Iterable[str]) -> Blocker:
    return _blocker(site, SIZE[site.kind], dimensions)


def _blocker(site: EscapeSite, advice: tuple[str, str], names: Iterable[str]) -> Blocker:
    quoted = listed(f"`{name}`" for name in sorted(names))
    cause, fix = (text.format(names=quoted) for text in advice)
    return Blocker(site.op, cause, fix, site.origin)


def _escape(call: TorchCall) -> tuple[str, str, Any] | None:
    """Classify a torch call that turns a tensor into a Python value. Return None for other calls.

    The result is (kind, name to show the user, value), such as `("branch", "if", "True")`.
    """
    pads = call.name == private.pad_packed_sequence.__name__
    if pads and call.caller.f_locals.get("total_length") is None:
        return "padding", "pad_packed_sequence", None
    if call.is_from_torch or not call.arguments or not torch.is_tensor(call.arguments[0]):
        return None
    if call.name == "__index__" and _starts_a_loop(call.caller, over="range("):
        return "loop", _RANGE, repr(call.result)
    if call.name in CONVERSIONS:
        return *_SPELLINGS.get(call.name, ("number", f".{call.name}()")), repr(call.result)
    if call.name == "__len__":
        return "number", "len()", int(call.result)
    if call.name in _SPLITS and isinstance(call.result, tuple | list):
        return "loop" if _starts_a_loop(call.caller) else "list", call.name, len(call.result)
    if call.name in ("squeeze", "squeeze_"):
        return "rank", "squeeze", call.result.dim()
    return None


def _starts_a_loop(frame: FrameType, over: str = "") -> bool:
    """Return whether the line at `frame` starts a `for` whose iterable contains the text `over`."""
    return any(over in ast.unparse(each) for each in _loop_items(frame))


def counts_by_one(frame: FrameType) -> bool:
    """Return whether the line at `frame` starts a `for` over a `range` whose step is 1 or -1."""
    calls = (n for each in _loop_items(frame) for n in ast.walk(each) if isinstance(n, ast.Call))
    steps = (each.args[2:] for each in calls if ast.unparse(each.func) == "range")
    return any(not step or ast.unparse(step[0]) in ("1", "-1") for step in steps)


def _loop_items(frame: FrameType) -> list[ast.expr]:
    nodes = (node for statement in _statements_at(frame)[-2:] for node in ast.walk(statement))
    items = (node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension))
    return [each for each in items if _spans(each, frame.f_lineno)]


def _tests_is_tracing(frame: FrameType) -> bool:
    """Return whether the line calls `is_tracing()`, and so was written to be safe to trace."""
    return "is_tracing()" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def _unbinds_columns(call: TorchCall) -> bool:
    """Return whether the call is an `unbind` along the columns, as in `boxes.unbind(1)`.

    That is safe to trace: after filtering, such as `boxes[keep]`, the number of rows depends on the
    data, but the number of columns does not.
    """
    return (
        call.name == "unbind" and call.arguments[1:] in ([1], [-1]) and call.arguments[0].dim() > 1
    )


def _trace_back(
    start: Any, by_content: bool, contents: dict[int, str | None], escape: Escape
) -> None:
    """Find the model inputs that the traced value `start` depends on, and add them to `escape`.

    `by_content` says whether the data of `start` matters, or only its shape. `contents` maps the id
    of each traced input to its name.
    """
    stack, seen = [(start, by_content)], set()
    while stack:
        value, by_content = stack.pop()
        if (value.unique(), by_content) in seen:
            continue
        seen.add((value.unique(), by_content))
        node, operands = value.node(), list(value.node().inputs())
        if by_content and (name := contents.get(value.unique())):
            escape.data.add(name)
        elif value.unique() in contents:
            escape.follows_sizes = True
        elif by_content and _DRAWS_NOISE.fullmatch(node.kind()):
            escape.data.add(node.kind().replace("aten::", "torch."))
        elif by_content and node.kind() == "prim::Constant":
            constant = value.toIValue()
            if torch.is_tensor(constant) and constant.dim() == 0:
                constant = constant.item()
            if type(constant) in (int, float) and abs(constant) < 1 << 31:
                escape.bounds.add(int(constant))
        if _READS_ONLY_THE_SHAPE.fullmatch(node.kind()):
            by_content = False
        elif _SHAPED_BY_DATA.fullmatch(node.kind()):
            by_content = True
        elif node.kind() == "aten::index":
            stack += [(index, True) for index in operands[1].node().inputs() if _is_mask(index)]
        only_first = _READS_ONLY_ITS_FIRST.fullmatch(node.kind())
        stack += [(v, by_content and not (only_first and i)) for i, v in enumerate(operands)]


def _is_mask(value: Any) -> bool:
    return value.type().kind() == "TensorType" and value.type().scalarType() == "Bool"


def only_checks(frame: FrameType) -> bool:
    """Return whether the statement at `frame` can only raise or log, as an assert does."""
    around = _statements_at(frame)
    return bool(around) and only_raises_or_logs(around[-1])


def is_in_a_while(frame: FrameType) -> bool:
    """Return whether the line at `frame`, or one that called it, is inside a `while` loop."""
    frames = (each for each, _ in walk_stack(frame))
    return any(
        isinstance(s, ast.While)
        for each in takewhile(_is_below_the_adapter, frames)
        for s in _statements_at(each)
    )


def _is_below_the_adapter(frame: FrameType) -> bool:
    return not isinstance(frame.f_locals.get("self"), Adapter)


def _statements_at(frame: FrameType) -> list[ast.stmt]:
    """Return the statements that the line at `frame` belongs to, outer ones first."""
    linecache.checkcache(file := frame.f_code.co_filename)
    statements = _statements("".join(linecache.getlines(file)))
    return [each for each in statements if _spans(each, frame.f_lineno)]


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


@lru_cache(maxsize=16)
def _statements(source: str) -> list[ast.stmt]:
    """Return all the statements in Python source code, outer ones first."""
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]


def only_raises_or_logs(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(
            any(isinstance(each, ast.Raise) for each in side) or all(map(only_raises_or_logs, side))
            for side in (statement.body, statement.orelse)
        )
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return bool(_ONLY_REPORTS.fullmatch(ast.unparse(statement.value.func)))
    return isinstance(statement, ast.Assert | ast.Raise | ast.Pass)
