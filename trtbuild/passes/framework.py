"""Defines `Pass`, and the `@rule` decorator for building a pass out of single-node rewrites."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx_graphsurgeon as gs

from trtbuild.errors import listed
from trtbuild.graph import opset, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.origins import Origins
from trtbuild.graph.sizes import shapes
from trtbuild.passes.profile_sizes import ProfileSizes
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.generation import CACHE
from trtbuild.records.graph import TensorSpec
from trtbuild.targets.target import Target

_MAX_ROUNDS = 64
WHOLE_GRAPH = "the whole graph"
OLDEST_OPSET = 17
"""Graphs are upgraded to at least this opset first, so a rule may emit any of its ops."""
MAX_ELEMENTS = 1 << 27
"""The most elements that a rewrite's new tensor may have at the max shape (512 MiB of float32)."""


@dataclass
class Context:
    """Holds what a graph pass needs to know, and records what the pass did.

    A pass reads the target TensorRT release, the model's inputs and the optimization profiles. It
    writes the rewrites that it made to `changes`, and why it skipped a node to `declined`.
    """

    target: Target
    inputs: Sequence[TensorSpec] = ()
    profiles: Sequence[Profile] = ()
    bindings: Mapping[str, str] = field(default_factory=dict)
    origins: Origins = field(default_factory=dict)
    builder: Builder = field(default_factory=Builder)
    """The builder options of the recipe that affect the graph, such as `tf32`."""
    precision: Precision = Precision.FP32
    """The precision that the graph will be lowered to."""
    changes: Counter[str] = field(default_factory=Counter)
    declined: dict[str, str] = field(default_factory=dict)
    """Why each node was not rewritten, keyed by node name or by WHOLE_GRAPH."""
    only: Collection[str] | None = None
    """If set, rules apply only to these nodes, and to the nodes that replace them."""
    rewritten: set[str] = field(default_factory=set)
    """The names of the nodes that a rule has replaced."""
    sizes: ProfileSizes = field(init=False)
    """The graph's shapes across the profiles. `rewriting` refreshes them for each round."""

    @property
    def has_kv_cache(self) -> bool:
        return any(spec.kind == CACHE for spec in self.inputs)

    def may_rewrite(self, node: gs.Node) -> bool:
        return self.only is None or any(stems_from(node.name, name) for name in self.only)

    def decline(self, node: gs.Node, reason: str) -> None:
        self.declined[node.name] = reason

    def shape(self, tensor: gs.Tensor) -> list[Any]:
        """Return a tensor's shape, with an int for each size that the profiles keep constant.

        The result is also written to `tensor.shape`, so a rule may call this or `rank` just to let
        `Formula` see the shape. Raise `Decline` if the rank is unknown.
        """
        if not walk.is_static(tensor.shape):
            self.sizes.fill_in_static_sizes(tensor)
        if tensor.shape is None:
            raise Decline(
                f"the rank of the input `{tensor.name}` is not known to be the same throughout "
                "the profiles"
            )
        return list(tensor.shape)

    def rank(self, tensor: gs.Tensor) -> int:
        return len(self.shape(tensor) if tensor.shape is None else tensor.shape)

    def largest(self, tensor: gs.Tensor) -> tuple[int, ...]:
        """Return a tensor's largest shape over all optimization profiles.

        Raise `Decline`, which skips the current rewrite, if the shape depends on tensor values.
        """
        shape = tensor.shape if walk.is_static(tensor.shape) else self.sizes.largest(tensor)
        if shape is None:
            raise Decline("a size depends on data, so the rewrite's memory use cannot be bounded")
        return tuple(shape)


@dataclass(frozen=True)
class Pass:
    """A named graph rewrite.

    `needed_by` says which TensorRT releases need the pass. `after_precision` makes it run after the
    graph is converted to the recipe's precision, such as fp16, rather than before.
    """

    name: str
    run: Callable[[gs.Graph, Context], object]
    needed_by: Callable[[Target], bool] = lambda target: True
    after_precision: bool = False
    approximates: bool = False
    """True if the pass trades accuracy for speed. It is dropped if an accuracy check fails."""
    is_per_layer: bool = False
    """True if the pass rewrites each layer on its own, so that `passes.only` can choose them."""
    run_exactly: Callable[[gs.Graph, Context], object] | None = None
    """A more accurate rewrite to run instead of `run` after an accuracy check has failed."""

    def giving_way(self) -> Pass:
        """Return the version of this pass to use after an accuracy check has failed.

        A pass that trades accuracy for speed is replaced by its `run_exactly` rewrite or, if it has
        none, does nothing. Any other pass is returned unchanged.
        """

        def decline(graph: gs.Graph, context: Context) -> None:
            context.declined[WHOLE_GRAPH] = "the model fails its accuracy checks with this pass"

        return replace(self, run=self.run_exactly or decline) if self.approximates else self


def stems_from(name: str, original: str) -> bool:
    """Return whether `name` is the node `original`, or one that a rule has added in its place."""
    return f"{name}/".startswith(f"{original}/")


def is_rtx(target: Target) -> bool:
    return target.flavor == "rtx"


class Decline(Exception):
    """Raised by a rule that matches a node but cannot rewrite it correctly or cheaply enough.

    The message is the reason, which is shown to the user.
    """


def require_affordable(elements: int, bound: int = MAX_ELEMENTS) -> None:
    if elements > bound:
        raise Decline(
            f"the rewrite needs a tensor of {elements:,} elements at the largest input shape, "
            f"but the bound is {bound:,}"
        )


def require_constant(tensor: gs.Tensor | None, what: str) -> list[Any]:
    """Return a constant tensor's values as a flat list, or raise `Decline` if it is not constant.

    `what` names the tensor in the message, for example "axis".
    """
    if (values := walk.integers(tensor)) is None:
        raise Decline(f"the node's {what} is not a constant")
    return values


def upgrade_opset(graph: gs.Graph, context: Context, version: int) -> bool:
    """Convert the graph to at least this opset. If that fails, record why and return False."""
    try:
        opset.convert(graph, max(graph.opset, version))
    except opset.OpsetError as error:
        context.declined[WHOLE_GRAPH] = f"converting to opset {version} failed ({error})"
        return False
    shapes.infer(graph)
    return True


Replacement: TypeAlias = gs.Tensor | Sequence[gs.Tensor | None] | None
Rewrite = Callable[[gs.Node, Formula, Context], Replacement]


@dataclass(frozen=True)
class Rule:
    ops: tuple[str, ...]
    rewrite: Rewrite


def rule(*ops: str) -> Callable[[Rewrite], Rule]:
    """Turn a function into a rewrite rule for nodes of these op types.

    The function returns the node's new outputs, or None to leave the node as it is. An op outside
    the standard domain is named like `com.microsoft.QLinearAdd`.
    """
    return lambda rewrite: Rule(ops, rewrite)


def rewriting(*rules: Rule) -> Callable[[gs.Graph, Context], None]:
    """Return a pass function that applies these rules to every node, until none matches."""
    by_op: dict[str, list[Rule]] = defaultdict(list)
    for each in rules:
        for op in each.ops:
            by_op[op].append(each)

    def run(graph: gs.Graph, context: Context) -> None:
        for _ in range(_MAX_ROUNDS):
            found = [(s, n) for s in walk.graphs(graph) for n in s.nodes if _kind(n) in by_op]
            if not found:
                return
            context.sizes = ProfileSizes(graph, context.inputs, context.profiles)
            before = sum(1 for _ in walk.nodes(graph))
            applied = [_apply(by_op[_kind(node)], scope, node, context) for scope, node in found]
            if any(applied) or sum(1 for _ in walk.nodes(graph)) > before:
                walk.tidy(graph)
            if not any(applied):
                return
            shapes.infer(graph)
        looping = listed(context.changes)
        raise RuntimeError(f"the rules still match after {_MAX_ROUNDS} rounds: {looping}")

    return run


def _kind(node: gs.Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _apply(rules: list[Rule], scope: gs.Graph, node: gs.Node, context: Context) -> bool:
    # A node has no outputs if an earlier rewrite has already replaced it.
    if not node.outputs or not context.may_rewrite(node):
        return False
    for each in rules:
        op, name = Formula(scope, node.name), each.rewrite.__name__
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
            context.declined.pop(node.name, None)
            context.rewritten.add(node.name)
            return True
    return False
