"""Runs a graph on the CPU with onnxruntime."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from trtbuild import background, machine
from trtbuild.data import Arrays
from trtbuild.errors import first_line
from trtbuild.graph import walk
from trtbuild.graph.io.skeleton import Skeleton, external

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A build must not send data anywhere.

import onnxruntime as ort

# The first two optimizers of onnxruntime break a Pad that has `axes`. In some releases, the third
# folds a Pad of zeros into a MaxPool, whose own padding is -inf.
_FAULTY_OPTIMIZERS = ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider", "Pad_Fusion"]
_RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))  # Python 3.10 gets at most 1.23.
_MAX_OPTIMIZED_NODES = 10_000  # onnxruntime's optimizers take quadratic time.
# Weights that total more bytes than this are fed as inputs: onnxruntime copies initializers.
_MOST_COPIED = 1 << 30


class CannotLoad(Exception):
    """Raised when neither onnxruntime nor ONNX's reference evaluator can load a graph."""


class RunFailed(Exception):
    """Raised when a graph loads but fails on the given inputs."""


class Session:
    """Runs a graph with onnxruntime or, failing that, with ONNX's slow reference evaluator."""

    def __init__(self, graph: gs.Graph) -> None:
        self.dtypes = {tensor.name: walk.dtype_of(tensor) for tensor in graph.inputs}
        self.outputs = [tensor.name for tensor in graph.outputs]
        self.runtime = "onnxruntime"
        self._fed_weights: Arrays = {}
        skeleton = Skeleton.of(graph)
        try:
            if faulty := next(filter(_is_wrong_in_onnxruntime, walk.nodes(graph)), None):
                raise CannotLoad(f"onnxruntime does not follow ONNX for this {faulty.op}")
            self._session = self._onnxruntime(skeleton)
        except Exception as error:  # onnxruntime's exceptions share no base class.
            self._session, self.runtime = _reference(skeleton, error), "onnx.reference"
            self._fed_weights = {}

    def __call__(self, inputs: Arrays) -> Arrays:
        feeds = {name: np.asarray(inputs[name], dtype) for name, dtype in self.dtypes.items()}
        try:
            results = self._run(feeds | self._fed_weights)
        except Exception as error:
            raise RunFailed(_short_message(error)) from error
        return {name: np.asarray(v) for name, v in zip(self.outputs, results, strict=True)}

    def _run(self, feeds: Arrays) -> Any:
        if self.runtime != "onnxruntime":
            return self._session.run(self.outputs, feeds)
        options = ort.RunOptions()
        # The arena saves page faults within a run. Without this, it would never free its memory.
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        with background.interruptible(lambda: setattr(options, "terminate", True)):
            results = self._session.run(self.outputs, feeds, options)
        # An output that stayed in the arena would keep a whole block of it alive.
        return [np.array(each) for each in results]

    def _onnxruntime(self, skeleton: Skeleton) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if (cores := machine.cores()) != os.cpu_count():  # The default ignores a container's limit.
            options.intra_op_num_threads = cores
        options.enable_mem_pattern = False  # A memory pattern never frees its memory.
        # Run the nodes in the graph's order.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # Keep Q/DQ unfused, since the CPU's int8 kernels saturate their sums.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Without VNNI, an x86 CPU also saturates the sums of ops such as MatMulInteger.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if len(skeleton.model.graph.node) > _MAX_OPTIMIZED_NODES:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        borrowed = {name: v for name, v in skeleton.weights.items() if v.dtype.isbuiltin == 1}
        if sum(values.nbytes for values in borrowed.values()) > _MOST_COPIED:
            self._fed_weights, borrowed = borrowed, {}
        self._borrowed = [
            ort.OrtValue.ortvalue_from_numpy(np.require(v, None, "C")) for v in borrowed.values()
        ]
        if borrowed:
            options.add_external_initializers(list(borrowed), self._borrowed)
        initializers = [
            external(name, v, location="lent")
            if name in borrowed
            else numpy_helper.from_array(v, name)
            for name, v in skeleton.weights.items()
            if name not in self._fed_weights
        ]
        model = skeleton.with_initializers(initializers, self._fed_weights)
        return ort.InferenceSession(
            model.SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=_FAULTY_OPTIMIZERS,
        )


@cache
def onnxruntime_ops() -> frozenset[tuple[str, str]]:
    """Return the name and the domain of every op that onnxruntime has a schema for."""
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return frozenset((each.name, each.domain) for each in schemas)


def _is_wrong_in_onnxruntime(node: gs.Node) -> bool:
    """Return whether onnxruntime loads this node but then fails or computes a wrong result."""
    match node.op:
        case "Col2Im":
            return _RELEASE < (1, 28)
        case op if op.startswith("Reduce") and _RELEASE < (1, 24):
            return bool(node.attrs.get("noop_with_empty_axes")) and walk.optional(node, 1) is None
        case "AveragePool":
            return max(node.attrs.get("dilations", [1])) > 1
        case "Attention":
            is_always_wrong = len(node.outputs) > 3 or walk.optional(node, 6) is not None
            return is_always_wrong or (_RELEASE < (1, 28) and _has_attention_options(node))
        case "MaxUnpool":
            return len(node.attrs["kernel_shape"]) > 3
        case "ConvInteger":
            return (zero := walk.constant(walk.optional(node, 3))) is not None and zero.size > 1
    return False


def _has_attention_options(attention: gs.Node) -> bool:
    """Return whether an Attention uses softcap, a KV cache or grouped-query attention."""
    query, key = (tensor.shape for tensor in attention.inputs[:2])
    if "q_num_heads" in attention.attrs:
        shares_keys = attention.attrs["q_num_heads"] != attention.attrs["kv_num_heads"]
    else:
        shares_keys = bool(query and key) and query[1] != key[1]
    return shares_keys or bool(attention.attrs.get("softcap")) or len(attention.inputs) > 4


def _reference(skeleton: Skeleton, refusal: Exception) -> Any:
    from onnx.reference import ReferenceEvaluator

    from trtbuild.accuracy.cpu.reference_ops import AveragePool

    try:
        return ReferenceEvaluator(skeleton.whole(), new_ops=[AveragePool])
    except Exception:
        raise CannotLoad(_short_message(refusal)) from refusal


def _short_message(error: Exception) -> str:
    return first_line(error).split(" : ")[-1].replace("Non-zero status code returned while ", "")
