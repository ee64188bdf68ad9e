"""Maps each ONNX node to the torch module and the source line that it was exported from.

graphsurgeon and onnxsim drop node metadata, so this map is kept outside the graph, keyed by node
name.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.records.graph import Origin
from trtbuild.tracking import installed

Origins = dict[str, Origin]
_ADAPTER = Path(__file__).parents[1] / "frontends" / "torch" / "calling" / "adapter.py"


def read_origins(graph: onnx.GraphProto) -> Origins:
    """Map each node's name to the torch module and source line that it was exported from.

    Both are read from the metadata and the node names that torch's exporters write.
    """
    origins: Origins = {}
    for node in graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        origins[node.name] = Origin(
            module=_module_path(node.name, notes.get("pkg.torch.onnx.name_scopes")),
            line=source_line(notes.get("pkg.torch.onnx.stack_trace") or node.doc_string),
        )
        for attribute in node.attribute:
            origins |= read_origins(attribute.g)
    return origins


def source_line(stack: str) -> str:
    """Return the `file:line` of the model code in a Python or TorchScript stack trace."""
    frames = re.findall(r'File "(.+?)", line (\d+)', stack)
    frames += reversed(re.findall(r"(?m)^(\S.*?\.py)\((\d+)\)", stack))
    return innermost_line([frame for frame in frames if not frame[0].startswith("code/__torch__")])


def innermost_line(frames: list[tuple[str, str]]) -> str:
    """Return the `file:line` of the innermost stack frame that is in the user's own code.

    If there is none, use the innermost frame outside torch and trtbuild, such as in transformers.
    """
    for index, (file, _) in reversed(list(enumerate(frames))):
        if Path(file) == _ADAPTER:  # Any frames outside the adapter belong to trtbuild's caller.
            frames = frames[index:]
            break
    users = [frame for frame in frames if not installed.is_library(frame[0])]
    others = [frame for frame in frames if not _is_in_torch_or_trtbuild(frame[0])]
    return ":".join((users or others)[-1]) if users or others else ""


def _is_in_torch_or_trtbuild(file: str) -> bool:
    # The environment that holds the packages may itself be named `torch`.
    return bool(re.search(r"[/\\](torch|trtbuild)[/\\]|^<", file.rpartition("-packages")[2]))


def describe(node: gs.Node, origins: Origins) -> str:
    origin = str(origins.get(node.name, ""))
    return f"{node.op} `{node.name}`" + (f" ({origin})" if origin else "")


@contextmanager
def carried(graph: gs.Graph, origins: Origins) -> Iterator[None]:
    """Record a torch module and source line in `origins` for nodes added in the `with` block.

    Each new node inherits them from the node that it replaces, or else from one of its consumers.
    """
    by_tensor = {
        tensor.name: origins[node.name]
        for node in walk.nodes(graph)
        for tensor in node.outputs
        if node.name in origins
    }
    existing = {tensor.name for node in walk.nodes(graph) for tensor in node.outputs}
    yield
    for node in reversed(list(walk.nodes(graph))):
        if node.name not in origins:
            replaced = (by_tensor.get(tensor.name) for tensor in node.outputs)
            fed = (origins.get(user.name) for tensor in node.outputs for user in tensor.outputs)
            if any(tensor.name in existing for tensor in node.outputs):
                # Otherwise an NMS would keep all the layers before it in fp32.
                fed = (each for each in fed if each and not each.needs_fp32)
            if origin := next(filter(None, (*replaced, *fed)), None):
                origins[node.name] = origin


@contextmanager
def given(graph: gs.Graph, origins: Origins, origin: Origin) -> Iterator[None]:
    """Record `origin` (a torch module and source line) for each node added in the `with` block."""
    start = len(graph.nodes)
    yield
    origins |= {node.name: origin for node in graph.nodes[start:]}


def _module_path(node_name: str, scopes: str | None) -> str:
    if scopes:
        try:
            return str(["", *ast.literal_eval(scopes)[:-1]][-1])
        except (ValueError, SyntaxError, TypeError, KeyError):
            return ""
    # TorchScript's exporter names nodes like /encoder/layer.0/dense/MatMul or /stem/stem.0/Conv.
    if not node_name.startswith("/"):
        return ""
    path: list[str] = []
    for part in node_name.split("/")[1:-1]:
        if path and part.startswith(f"{path[-1]}."):
            path.pop()
        path.append(part)
    return ".".join(path)
