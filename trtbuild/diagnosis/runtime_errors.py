"""Rewords onnxruntime's error about a node, and finds the model's source line for that node."""

from __future__ import annotations

import re

from trtbuild.diagnosis.report import Blocker
from trtbuild.graph.origins import Origins

_AT_A_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: (.*)")
_NAMED_NODE = re.compile(r"\bat (\w+) `(.*?)`, (.*)")
# onnxruntime starts a message with its own source line, C++ signature and failed condition.
_INTERNALS = re.compile(r"^\S+\.(h|cc):\d+ (.* was false\. ?|.*?\)( const)?( \[with .*?\])? )")


def plain(message: str) -> str:
    """Return an error message without onnxruntime's C++ source locations and signatures."""
    return _AT_A_NODE.sub(
        lambda found: f"at {found[1]} `{found[2]}`, {_INTERNALS.sub('', found[3])}", message
    )


def failing_node(message: str, where: str, origins: Origins) -> Blocker | None:
    """Report the node at which an exported graph fails to run, or None if `message` names none.

    `message` is onnxruntime's error. `where` describes the input shape at which the graph fails
    although the source model runs.
    """
    found = _NAMED_NODE.search(plain(message))
    if not found or found[2] not in origins:
        return None
    return Blocker(
        found[1],
        f"the model runs at {where}, but its exported graph fails at this step",
        "look for a size, a factor or a cached tensor that this step's operands take from Python, "
        "since a trace stores it as a constant; or give each dimension one size",
        origins[found[2]],
        evidence=found[3],
    )
