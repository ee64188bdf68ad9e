"""The built-in passes, in the order in which they run."""

from __future__ import annotations

from trtbuild.passes import (
    attention_expand,
    bindings,
    cleanup,
    int32,
    simplify,
    speed,
    weights,
)
from trtbuild.passes.framework import Pass

FIRST = (
    Pass(
        "fold_weights",
        "Folds transposes, casts and batch normalization into the weights",
        weights.fold,
    ),
    Pass("simplify", "Folds constants and removes idle nodes, with onnxsim", simplify.simplify),
)
"""A recipe's own passes run after these, and before the rest."""

PASSES = (
    *FIRST,
    Pass(
        "expand_attention",
        "Writes `Attention` nodes out as products, which every target builds at any precision",
        attention_expand.expand,
    ),
    Pass("bindings", "Gives inputs and outputs the dtypes in `bindings`", bindings.retype),
    Pass("int32", "Narrows INT64 tensors where ONNX allows it and the values fit", int32.narrow),
    *speed.PASSES,
    Pass(
        "cleanup",
        "Removes identities, repeated nodes and casts that change nothing",
        cleanup.clean,
        after_precision=True,
    ),
)
