"""Lists the built-in passes in the order in which they run."""

from __future__ import annotations

from trtbuild.passes import (
    bindings,
    cleanup,
    dtypes,
    enforce_steps,
    fold_weights,
    int32,
    opsets,
    patches,
    simplify,
    speed,
)
from trtbuild.passes.framework import Pass
from trtbuild.passes.workarounds import control_flow, recurrent_casts, single_pixel, tf32

FIRST = (
    Pass("raise_opset", "Moves a graph of an older opset to opset 17", opsets.raise_opset),
    Pass(
        "fold_weights",
        "Folds transposes, casts and batch normalization into the weights",
        fold_weights.fold,
    ),
    Pass("simplify", "Folds constants and removes no-op nodes, with onnxsim", simplify.simplify),
)
"""The passes that run before the recipe's custom passes (`passes.extra`)."""

PASSES = (
    *FIRST,
    *patches.PASSES,
    Pass(
        "control_flow",
        "Turns an If into Where, and hides a Loop's constant count: RTX gets both wrong at "
        "dynamic sizes",
        control_flow.avoid,
        needed_by=lambda target: target.flavor == "rtx",
    ),
    Pass(
        "outer_products",
        "Turns a MatMul with an inner size of 1 into a Mul, since TF32 would round its operands",
        tf32.replace_outer_products,
    ),
    Pass("bindings", "Gives inputs and outputs the dtypes in `bindings`", bindings.retype),
    Pass(
        "dtypes",
        "Computes float64 in float32, and 8-bit, 16-bit and unsigned integers in int32 or int64",
        dtypes.replace_unsupported,
    ),
    Pass("int32", "Narrows INT64 tensors where ONNX allows it and the values fit", int32.narrow),
    Pass(
        "single_pixel",
        "Widens a convolution whose output can shrink to one pixel, after which RTX gives NaN",
        single_pixel.avoid,
        needed_by=lambda target: target.flavor == "rtx",
    ),
    *speed.PASSES,
    Pass(
        "widened_steps",
        "Separates an fp32 GRU, LSTM or RNN from a preceding 16-bit cast, which fails the build",
        recurrent_casts.avoid,
        needed_by=lambda target: target.has("strong_typing"),
        after_precision=True,
    ),
    Pass(
        "split_products",
        "With `builder.tf32` off, splits each fp32 matmul or convolution into three, since RTX "
        "rounds to TF32 regardless",
        tf32.split_matmuls,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "enforce_steps",
        "Makes the graph reject a size that is off a profile's `step`, which TensorRT would take",
        enforce_steps.enforce,
        after_precision=True,
    ),
    Pass(
        "lower_opset",
        "Moves the graph down to the newest opset that the target reads",
        opsets.lower_opset,
        after_precision=True,
    ),
    Pass(
        "cleanup",
        "Removes identities, repeated nodes and casts that change nothing",
        cleanup.clean,
        after_precision=True,
    ),
)
