"""Runs onnxscript's optimizer with only the rules that cannot change a model's results.

The following default rules can change results, so they are left out:

- `x + 0`, `x - 0`, `x * 1` and `x / 1` take 1e-8 for 0 and 1.00001 for 1.
  The pass `simplify` has exact forms of these.
- Two Clips, or a Clip and a Relu, are merged even where their ranges do not meet.
- Min and Max become a Clip that forgets the rank of their bounds.
- Two Slices become a Split that puts the middle element of an odd length on the wrong side.
- A ScatterND of every row becomes its updates even where it has a reduction.
- Reshapes around a MatMul are dropped whenever the shapes fit, whichever elements they moved.
- Repeated nodes are merged even where they are random ops. `simplify` merges the others.
"""

from __future__ import annotations

from typing import Any

from onnx_ir.passes import PassManager, Sequential
from onnx_ir.passes import common as passes
from onnxscript import rewriter
from onnxscript.rewriter.rules import common as rules

from trtbuild.frontends.torch import private
from trtbuild.graph import random_ops

_IDENTITIES = """
    cast_constant_of_shape cast_constant_of_shape_without_value collapse_slice collapse_slice2
    materialize_reshape_shape successive_relu no_op_cast no_op_expand flatten_to_reshape
    reshape_reshape no_op_transpose transpose_transpose unsqueeze_unsqueeze squeeze_reshape_1d
    no_op_dynamic_scatter_nd fuse_pad_into_conv fuse_batchnorm_into_conv
    fuse_batchnorm_into_conv_transpose fuse_batchnorm_into_gemm remove_optional_bias_from_conv
    remove_optional_bias_from_conv_transpose remove_optional_bias_from_gemm""".split()


class _Folding(private.FoldConstantsPass):
    def process_node(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        """Skip Abs nodes.

        The constant folder assumes that any sum of sizes is positive, so it would drop the Abs of
        `n - 3`.
        """
        if node.op_type == "Abs" and node.inputs[0].const_value is None:
            return None
        return super().process_node(node, *args, **kwargs)


def optimize(model: Any) -> None:
    """Optimize an `onnx_ir.Model` in place."""
    # An older onnxscript lacks some of the rules.
    chosen = [rule for name in _IDENTITIES if (rule := getattr(rules, f"{name}_rule", None))]
    folding = _Folding(
        shape_inference=True,
        input_size_limit=1 << 13,
        output_size_limit=1 << 18,
        should_fold=lambda node: False if node.op_type in (*random_ops.OPS, "Dropout") else None,
    )
    rounds = [folding, rewriter.RewritePass(chosen), passes.RemoveUnusedNodesPass()]
    Sequential(
        passes.InlinePass(),
        PassManager(rounds, steps=2, early_stop=True),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
