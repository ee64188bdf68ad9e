"""Constant folding and removal of idle nodes, by onnxsim."""

from __future__ import annotations

import importlib
import sys
from inspect import signature
from typing import Any

import onnx_graphsurgeon as gs

from trtbuild import logs
from trtbuild.errors import first_line
from trtbuild.graph import shapes
from trtbuild.graph.skeleton import Skeleton, overwrite
from trtbuild.passes.framework import Context

# These suit onnxruntime: they bring in its own ops, or flatten the products that TensorRT fuses.
_NOT_FOR_TENSORRT = [
    "fuse_attention",
    "fuse_gqa",
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_qkv",
    "fuse_rope",
]


def simplify(graph: gs.Graph, context: Context) -> None:
    onnxsim = load_onnxsim()
    skeleton = Skeleton.of(graph)
    # The passes stage has its own check. Python 3.10's last onnxsim makes none.
    options = {"certify": False} if "certify" in signature(onnxsim.simplify).parameters else {}
    try:
        with logs.native_code_silenced():
            model, _ = onnxsim.simplify(
                skeleton.model,
                skipped_optimizers=_NOT_FOR_TENSORRT,
                tensor_size_threshold="1MB",
                **options,
            )
    except Exception as error:  # it raises whatever ONNX or onnxruntime raised
        context.declined["the whole graph"] = f"onnxsim fails ({first_line(error)})"
        return
    overwrite(graph, Skeleton(model, skeleton.weights).to_graph())
    shapes.infer(graph)


def load_onnxsim() -> Any:
    """onnxsim imports torch where it can, for extras that are not used here. That takes seconds."""
    if "torch" in sys.modules:
        return importlib.import_module("onnxsim")
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to say "not installed"
    try:
        return importlib.import_module("onnxsim")
    finally:
        del sys.modules["torch"]
