"""Lists the built-in passes in the order in which they run. docs/passes.md describes each."""

from __future__ import annotations

from trtbuild.passes import (
    accumulation,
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
from trtbuild.passes.framework import Pass, is_rtx
from trtbuild.passes.workarounds import (
    control_flow,
    conv_layouts,
    conv_races,
    fused_qkv,
    layer_widths,
    nan_guards,
    narrow_groups,
    recurrent_casts,
    single_pixel,
    tf32,
    wrong_fusions,
)

FIRST = (
    Pass("raise_opset", opsets.raise_opset),
    Pass("fold_weights", fold_weights.fold),
    Pass("simplify", simplify.simplify),
)
"""The passes that run before the recipe's custom passes (`passes.extra`)."""

PASSES = (
    *FIRST,
    *patches.PASSES,
    Pass("control_flow", control_flow.avoid, needed_by=is_rtx),
    Pass("outer_products", tf32.replace_outer_products),
    Pass("bindings", bindings.retype),
    Pass("dtypes", dtypes.replace_unsupported),
    Pass("int32", int32.narrow),
    Pass("single_pixel", single_pixel.avoid, needed_by=is_rtx),
    *speed.PASSES,
    Pass(
        "widened_steps",
        recurrent_casts.avoid,
        needed_by=lambda target: target.has("strong_typing"),
        after_precision=True,
    ),
    Pass(
        "nan_guards",
        nan_guards.avoid,
        needed_by=lambda target: target.has("strong_typing"),
        after_precision=True,
    ),
    Pass("wrong_fusions", wrong_fusions.avoid, needed_by=is_rtx, after_precision=True),
    Pass("conv_layouts", conv_layouts.avoid, needed_by=is_rtx, after_precision=True),
    Pass("narrow_groups", narrow_groups.avoid, needed_by=is_rtx, after_precision=True),
    Pass("fused_qkv", fused_qkv.avoid, needed_by=is_rtx, after_precision=True),
    Pass("split_products", tf32.split_matmuls, needed_by=is_rtx, after_precision=True),
    Pass("conv_races", conv_races.avoid, needed_by=is_rtx, after_precision=True),
    Pass(
        "wide_sums",
        accumulation.widen_sums,
        approximates=True,
        run_exactly=accumulation.widen_all_sums,
        needed_by=lambda target: target.has("strong_typing"),
        after_precision=True,
    ),
    Pass("wide_scales", accumulation.widen_scales, needed_by=is_rtx, after_precision=True),
    Pass("enforce_steps", enforce_steps.enforce, after_precision=True),
    Pass("lower_opset", opsets.lower_opset, after_precision=True),
    Pass("cleanup", cleanup.clean, after_precision=True),
    # This is last, since `cleanup` may give layers one input, and RTX then merges them.
    Pass("layer_widths", layer_widths.avoid, needed_by=is_rtx, after_precision=True),
)
