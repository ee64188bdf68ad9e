"""Constant folding and removal of idle nodes, by onnxsim."""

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
from trtbuild.passes.framework import Context

# The rules of onnxsim that are identities in real arithmetic. A rule that a later release adds does
# not run until it is listed here. Left out are those that suit only onnxruntime, and these:
# - eliminate_if_with_const_cond kills the process on nested Ifs, which `branches` resolves;
# - fuse_consecutive_reduce gives the wrong rank where only one of the two keeps its axes;
# - fuse_pad_into_pool changes the last window under `ceil_mode`;
# - fuse_preceding_mul_into_conv forgets that the product may broadcast one channel to several.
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
_UNLISTED = "fuse_matmul_add_bias_into_gemm_batched"  # it runs, though onnxsim does not list it


def simplify(graph: gs.Graph, context: Context) -> None:
    skeleton, skipped = Skeleton.of(graph), sorted(_all_rules() - _exact_rules(graph))
    try:
        model = _run(skeleton.model, skipped_optimizers=skipped, tensor_size_threshold="1MB")
    except Exception as error:  # it raises whatever ONNX or onnxruntime raised
        context.declined["the whole graph"] = f"onnxsim fails ({first_line(error)})"
        return
    overwrite(graph, Skeleton(model, skeleton.weights).to_graph())
    shapes.infer(graph)


def _exact_rules(graph: gs.Graph) -> set[str]:
    rules = set(_IDENTITIES)
    if random_ops.nodes(graph):  # two draws would become one
        rules.remove("eliminate_common_subexpression")
    if any(node.op == "Pad" and walk.optional(node, 3) for node in walk.nodes(graph)):
        rules.remove("fuse_pad_into_conv")  # it ignores `axes`
    return rules


@cache
def _all_rules() -> set[str]:
    """onnxsim registers its own rules when it first runs."""
    header = '<ir_version: 8, opset_import: ["": 17]>'
    _run(onnx.parser.parse_model(header + "g (float x) => (float y) {y = Neg(x)}"))
    return {*load_onnxsim().onnxsim_cpp2py_export._list_optimizers(), _UNLISTED}


def _run(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    """onnxsim folds constants in onnxruntime, with that library's own optimizers turned off."""
    onnxsim = load_onnxsim()
    if "certify" in signature(onnxsim.simplify).parameters:  # Python 3.10's last release lacks it
        options["certify"] = False  # the passes stage has its own check
    with logs.native_code_silenced():
        return onnxsim.simplify(model, **options)[0]


def load_onnxsim() -> Any:
    """onnxsim imports torch where it can, for extras that are not used here. That takes seconds."""
    if "torch" in sys.modules:
        return importlib.import_module("onnxsim")
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to say "not installed"
    try:
        return importlib.import_module("onnxsim")
    finally:
        del sys.modules["torch"]
