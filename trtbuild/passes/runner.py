"""Runs the graph rewrite passes that a recipe selects, and reports what each one changed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.errors import RecipeError, first_line, listed, suggest
from trtbuild.graph import origins, walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context, Pass, stems_from
from trtbuild.passes.registry import PASSES
from trtbuild.records.graph import PassReport
from trtbuild.tracking import usercode


def require_known(skip: Sequence[str], only: Collection[str]) -> None:
    names = [each.name for each in PASSES]
    for index, name in enumerate(skip):
        if name not in names:
            raise RecipeError(
                f"there is no pass `{name}`",
                fix=suggest(name, names),
                key=("passes", "skip", index),
            )
    per_layer = [each.name for each in PASSES if each.is_per_layer]
    for name in only:
        if name not in per_layer:
            raise RecipeError(
                f"`{name}` is not a pass that can be applied to single layers",
                fix=suggest(name, per_layer),
                key=("passes", "only", name),
            )


def custom_passes(references: Sequence[str]) -> list[Pass]:
    return [_user_pass(reference, index) for index, reference in enumerate(references)]


def run_passes(
    graph: gs.Graph,
    passes: Sequence[Pass],
    context: Context,
    skip: Sequence[str] = (),
    only: Mapping[str, Collection[str]] | None = None,
) -> list[PassReport]:
    """Run the passes that the target needs. A pass in `only` runs on any target, on those nodes."""
    shapes.infer(graph)
    only = only or {}
    return [
        PassReport(name=each.name, skipped=True)
        if each.name in skip
        else _run(each, graph, replace(context, only=only.get(each.name)))
        for each in progress.track("rewriting the graph", passes)
        if each.needed_by(context.target) or each.name in only
    ]


def _run(each: Pass, graph: gs.Graph, context: Context) -> PassReport:
    context = replace(context, changes=Counter(), declined={}, rewritten=set())
    before = Counter(node.op for node in walk.nodes(graph))
    with origins.carried(graph, context.origins):
        each.run(graph, context)
    for name in context.only or ():
        if not any(stems_from(node, name) for node in context.rewritten):
            context.declined.setdefault(name, "`passes.only` names it, but the pass does not apply")
    after = Counter(node.op for node in walk.nodes(graph))
    changes = [what if n == 1 else f"{what} ({n})" for what, n in context.changes.items()]
    for verb, ops in (("removed", before - after), ("added", after - before)):
        if ops:
            changes.append(f"{verb} {listed((f'{n} {op}' for op, n in ops.most_common()), 8)}")
    by_reason = defaultdict(list)
    nodes = {node.name: node for node in walk.nodes(graph)}
    for name, reason in context.declined.items():
        node = nodes.get(name)
        by_reason[reason].append(origins.describe(node, context.origins) if node else name)
    declined = [f"{reason}: {listed(items, 3)}" for reason, items in by_reason.items()]
    return PassReport(
        name=each.name,
        changes=tuple(changes),
        declined=tuple(declined),
        declined_nodes={name: why for name, why in context.declined.items() if name in nodes},
    )


def _user_pass(reference: str, index: int) -> Pass:
    key, name = ("passes", "extra", index), reference.rpartition(":")[2]

    def run(graph: gs.Graph, context: Context) -> None:
        with (
            usercode.imported(reference, key) as function,
            usercode.blaming_user(f"the pass `{name}`", key),
        ):
            result = function(graph)
        if isinstance(result, gs.Graph):
            skeleton.overwrite(graph, result)
        elif isinstance(result, str):
            context.changes[result] += 1
        walk.tidy(graph)
        try:
            shapes.infer_anew(graph, trusted=graph.outputs)
            if all(onnx.defs.has(node.op) or node.domain for node in walk.nodes(graph)):
                onnx.checker.check_model(skeleton.Skeleton.of(graph).model)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise RecipeError(
                f"the pass `{name}` left an invalid graph: {first_line(error)}", key=key
            ) from error

    return Pass(name, run)
