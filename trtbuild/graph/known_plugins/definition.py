"""Defines `Definition`, which says how to compute one TensorRT plugin with standard ONNX ops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtbuild.errors import listed
from trtbuild.graph.formula import Formula


class Unsupported(Exception):
    """Raised when a known plugin's node has attributes or inputs that trtbuild cannot handle."""


@dataclass(frozen=True)
class Definition:
    """Says how to compute a plugin with standard ONNX ops."""

    build: Callable[[gs.Node, Formula], Sequence[gs.Tensor]]
    """Adds the standard nodes for one plugin node, and returns their outputs."""
    inputs: Collection[int]
    """The numbers of inputs that the plugin accepts."""
    outputs: int = 1
    """The most outputs that the plugin has."""
    attributes: Sequence[str] = ()
    """The attributes that a node must have."""
    validate: Callable[[gs.Node], object] = lambda node: None
    """Raises `Unsupported` for attribute values that `build` cannot handle."""
    opset: Callable[[gs.Node], int] = lambda node: 17
    """Returns the oldest opset that has all the ops that `build` adds for a node."""
    needs_fp32: bool = False
    """Whether `build` adds arithmetic on coordinates, for which 16 bits are too few."""
    feature: str | None = None
    """The feature of the TensorRT releases that ship this plugin, as `targets` names it."""

    def require_covered(self, node: gs.Node) -> None:
        if len(node.inputs) not in self.inputs or len(node.outputs) > self.outputs:
            raise Unsupported(
                f"the node has {len(node.inputs)} input(s) and {len(node.outputs)} output(s), "
                f"which the plugin {node.op} does not accept"
            )
        if missing := [f"`{name}`" for name in self.attributes if name not in node.attrs]:
            raise Unsupported(f"the {node.op} node lacks the attribute(s) {listed(missing)}")
        self.validate(node)
