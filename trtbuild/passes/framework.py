"""What a pass is, and how rules that rewrite single nodes become one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_graphsurgeon as gs

from trtbuild.graph import shapes, walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import Origins, describe
from trtbuild.recipe.model import Profile
from trtbuild.records.graph import TensorSpec
from trtbuild.target import Target

_MOST_ROUNDS = 16


@dataclass
class Context:
    """What a pass may know besides the graph, and where it says what it did."""

    target: Target
    inputs: Sequence[TensorSpec] = ()
    profiles: Sequence[Profile] = ()
    bindings: Mapping[str, str] = field(default_factory=dict)
    origins: Origins = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)
    declined: dict[str, str] = field(default_factory=dict)
    """The reason, by what was left alone."""

    def decline(self, node: gs.Node, reason: str) -> None:
        self.declined[describe(node, self.origins)] = reason


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[gs.Graph, Context], object]
    needed_by: Callable[[Target], bool] = lambda target: True
    after_precision: bool = False


class Decline(Exception):
    """A rule matched, but cannot keep the function or would cost too much. Says why."""


Replacement: TypeAlias = gs.Tensor | Sequence[gs.Tensor | None] | None
Rewrite = Callable[[gs.Node, Ops, Context], Replacement]


@dataclass(frozen=True)
class Rule:
    ops: tuple[str, ...]
    rewrite: Rewrite


def rule(*ops: str) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function that returns a node's new outputs, or None where it is fine."""
    return lambda rewrite: Rule(ops, rewrite)


def rewriting(*rules: Rule) -> Callable[[gs.Graph, Context], None]:
    """The body of a pass that applies rules everywhere, until none matches."""
    by_op: dict[str, list[Rule]] = defaultdict(list)
    for each in rules:
        for op in each.ops:
            by_op[op].append(each)

    def run(graph: gs.Graph, context: Context) -> None:
        for _ in range(_MOST_ROUNDS):
            found = [(s, n) for s in walk.graphs(graph) for n in s.nodes if n.op in by_op]
            if not found:
                return
            applied = [_apply(by_op[node.op], scope, node, context) for scope, node in found]
            walk.tidy(graph)
            if not any(applied):
                return
            shapes.infer(graph)

    return run


def _apply(rules: list[Rule], scope: gs.Graph, node: gs.Node, context: Context) -> bool:
    for each in rules if node.outputs else ():
        op, name = Ops(scope, node.name), each.rewrite.__name__
        try:
            result: Any = each.rewrite(node, op, context)
        except Decline as reason:
            context.decline(node, str(reason))
            continue
        if result is not None:
            results = [result] if isinstance(result, gs.Tensor) else list(result)
            for index, (old, new) in enumerate(zip(list(node.outputs), results, strict=False)):
                if old.name and new is not None:
                    repeated = any(new is other for other in results[index + 1 :])
                    op.replace(old, op.Identity(new) if repeated else new)
            context.changes[name.strip("_").replace("_", " ")] += 1
            return True
    return False
