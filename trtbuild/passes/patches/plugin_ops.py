"""Replaces well-known plugin nodes with standard ONNX ops, if the target TensorRT lacks them.

`graph/known_plugins` has the definition of each plugin.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import known_plugins, origins, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.known_plugins import Definition, Unsupported
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context, upgrade_opset
from trtbuild.records.graph import Origin


def replace(graph: gs.Graph, context: Context) -> None:
    needed = [found.opset(n) for n in walk.nodes(graph) if (found := _to_replace(n, context))]
    if not needed or (max(needed) > graph.opset and not upgrade_opset(graph, context, max(needed))):
        return
    for scope, node in [(each, node) for each in walk.graphs(graph) for node in each.nodes]:
        if definition := _to_replace(node, context):
            origin = context.origins.get(node.name, Origin())
            origin = origin.model_copy(update={"needs_fp32": definition.needs_fp32})
            with origins.given(scope, context.origins, origin):
                known_plugins.replace(node, Formula(scope, node.name), definition)
            context.changes[f"{node.op} as standard ops"] += 1
    walk.tidy(graph)
    shapes.infer(graph)


def _to_replace(node: gs.Node, context: Context) -> Definition | None:
    """Return how to compute a plugin node with standard ops, or None if it should stay as it is.

    It stays if the target's TensorRT ships the plugin, or if trtbuild cannot implement it.
    """
    try:
        definition = known_plugins.definition_of(node)
    except Unsupported as reason:
        context.decline(node, str(reason))
        return None
    is_shipped = definition and definition.feature and context.target.has(definition.feature)
    return None if is_shipped else definition
