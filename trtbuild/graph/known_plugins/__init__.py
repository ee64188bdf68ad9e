"""Implements well-known TensorRT plugins, such as EfficientNMS_TRT, in standard ONNX ops.

The `plugin_ops` pass uses these definitions to build without the plugin. The CPU checks use them as
the reference, since no CPU runtime has these ops.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.known_plugins import mmdeploy, nms
from trtbuild.graph.known_plugins.definition import Definition, Unsupported
from trtbuild.graph.operand_shapes import infer_operands

__all__ = ["Definition", "Unsupported", "definition_of", "is_defined", "replace"]


def definition_of(node: gs.Node) -> Definition | None:
    """Return how to compute a plugin node with standard ops, or None if the plugin is unknown.

    Raise `Unsupported` if the plugin is known, but the node's attributes or inputs are not
    supported.
    """
    found = nms.DEFINITIONS.get(node.op)  # TensorRT ignores the domain, so exporters vary in it.
    if node.domain in mmdeploy.DOMAINS:
        found = found or mmdeploy.DEFINITIONS.get(node.op)
    if found:
        found.require_covered(node)
    return found


def is_defined(node: gs.Node) -> bool:
    try:
        return definition_of(node) is not None
    except Unsupported:
        return False


def replace(node: gs.Node, op: Formula, definition: Definition) -> None:
    """Replace a plugin node with the standard ONNX nodes that `definition` builds."""
    infer_operands(node, op.graph.opset)
    for old, new in zip(list(node.outputs), definition.build(node, op), strict=False):
        if old.name:
            # Exporters trace a dummy in place of the plugin, so a declared shape may be wrong.
            # A declared dtype is kept, since the nodes that follow were written for it.
            old.shape, old.dtype = new.shape or old.shape, walk.dtype_of(old) or new.dtype
            op.replace(old, new if old.dtype is None else op.cast(new, old.dtype))
