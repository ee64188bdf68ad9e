"""Folds constants and removes no-op nodes, using onnxsim."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from inspect import signature
from typing import Any

import onnx.parser
import onnx_graphsurgeon as gs

from trtbuild import logs
from trtbuild.errors import first_line
from trtbuild.graph import random_ops, walk
from trtbuild.graph.io.skeleton import Skeleton, overwrite
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import WHOLE_GRAPH, Context

# The onnxsim optimizers that are mathematically exact. One that a later onnxsim release adds stays
# off until it is listed here. Those that help only onnxruntime are left out, and so are these:
# - eliminate_if_with_const_cond crashes on nested Ifs (the `branches` pass does that job);
# - fuse_consecutive_reduce gives the wrong rank if only one of the two reductions has `keepdims`;
# - fuse_pad_into_pool changes the last window under `ceil_mode`;
# - fuse_preceding_mul_into_conv is wrong if the Mul broadcasts one channel to several.
_IDENTITIES = frozenset(
    """eliminate_common_subexpression eliminate_consecutive_idempotent_ops eliminate_deadend
    eliminate_duplicate_initializer eliminate_identity
    eliminate_loop_with_const_trip_count eliminate_nop_cast eliminate_nop_concat
    eliminate_nop_dropout eliminate_nop_expand eliminate_nop_flatten eliminate_nop_monotone_argmax
    eliminate_nop_pad eliminate_nop_reduce eliminate_nop_reshape eliminate_nop_softmax
    eliminate_nop_split eliminate_nop_transpose eliminate_nop_with_unit
    eliminate_optional_get_element eliminate_optional_has_element
    eliminate_reshape_family_on_constant eliminate_sequence_at_construct
    eliminate_sequence_length_construct eliminate_shape_op eliminate_slice_after_shape
    eliminate_unused_initializer extract_constant_to_initializer fuse_add_bias_into_conv
    fuse_bn_into_conv fuse_concat_into_reshape fuse_consecutive_concats
    fuse_consecutive_log_softmax fuse_consecutive_mul fuse_consecutive_reduce_unsqueeze
    fuse_consecutive_reshapes fuse_consecutive_slices fuse_consecutive_squeeze_unsqueeze
    fuse_consecutive_squeezes fuse_consecutive_transposes fuse_consecutive_unsqueezes fuse_gelu
    fuse_layer_norm fuse_lp_normalization fuse_matmul_add_bias_into_gemm fuse_mul_into_conv
    fuse_pad_into_conv fuse_reshape_family fuse_rms_norm fuse_transpose_into_gemm
    rewrite_arg_reduce_select_last_index rewrite_bool_where rewrite_where""".split()
)
_UNLISTED = "fuse_matmul_add_bias_into_gemm_batched"  # onnxsim runs this without listing it.


def simplify(graph: gs.Graph, context: Context) -> None:
    skeleton, skipped = Skeleton.of(graph), sorted(_all_rules() - _exact_rules(graph))
    try:
        model = _run(skeleton.model, skipped_optimizers=skipped, tensor_size_threshold="1MB")
    except Exception as error:  # onnxsim passes on any exception from ONNX or onnxruntime.
        context.declined[WHOLE_GRAPH] = f"onnxsim fails ({first_line(error)})"
        return
    overwrite(graph, Skeleton(model, skeleton.weights).to_graph())
    shapes.infer(graph)


def _exact_rules(graph: gs.Graph) -> set[str]:
    rules = set(_IDENTITIES)
    if random_ops.nodes(graph):  # Two identical random ops must not be merged into one.
        rules.remove("eliminate_common_subexpression")
    if any(node.op == "Pad" and walk.optional(node, 3) for node in walk.nodes(graph)):
        rules.remove("fuse_pad_into_conv")  # That optimizer ignores Pad's `axes` input.
    if any(map(walk.bodies, graph.nodes)):
        rules.remove("eliminate_nop_with_unit")  # It never converges on a subgraph's output.
    return rules


@cache
def _all_rules() -> set[str]:
    """Return the names of all onnxsim optimizers. onnxsim registers some only on its first run."""
    header = '<ir_version: 8, opset_import: ["": 17]>'
    _run(onnx.parser.parse_model(header + "g (float x) => (float y) {y = Neg(x)}"))
    return {*load_onnxsim().onnxsim_cpp2py_export._list_optimizers(), _UNLISTED}


def _run(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    """Simplify a model with onnxsim, hiding the output of its native code."""
    onnxsim = load_onnxsim()
    # The last onnxsim release for Python 3.10 has no `certify` option.
    if "certify" in signature(onnxsim.simplify).parameters:
        options["certify"] = False  # trtbuild checks the result of the passes itself.
    with logs.native_code_silenced():
        return onnxsim.simplify(model, **options)[0]


def load_onnxsim() -> Any:
    """Import onnxsim without letting it import torch, which takes seconds and is not needed."""
    if "torch" in sys.modules:
        return importlib.import_module("onnxsim")
    sys.modules["torch"] = None  # type: ignore[assignment]  # None makes `import torch` fail.
    try:
        return importlib.import_module("onnxsim")
    finally:
        del sys.modules["torch"]
