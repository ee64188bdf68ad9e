"""Optional rewrites that make a plan faster. Each runs only on targets where it measured faster."""

from trtbuild.passes.framework import Pass
from trtbuild.passes.speed import (
    channels_last,
    fuse_attention,
    gelu,
    kv_cache,
    rotary_tables,
    select_early,
    slice_masks,
    stem,
    upsampling,
)

PASSES = (
    Pass(
        "slice_masks",
        "Turns a GatherND that only picks a leading block, as for a padding mask, into a Slice",
        slice_masks.simplify,
        after_precision=True,
    ),
    Pass(
        "tabulate_positions",
        "Precomputes the sines and cosines of a rotary embedding (RoPE) for the longest input",
        rotary_tables.tabulate,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "fuse_attention",
        "Fuses 16-bit attention into one `Attention` node, where TensorRT has a fused kernel",
        fuse_attention.fuse,
        needed_by=lambda target: target.has("attention"),
        after_precision=True,
    ),
    Pass(
        "select_early",
        "Selects the class token before the last per-token layers, not after them",
        select_early.hoist,
        after_precision=True,
    ),
    Pass(
        "fast_gelu",
        "Approximates fp16 GELU with a sigmoid, to within 3e-4, unless a check then fails",
        gelu.approximate,
        needed_by=lambda target: target.flavor == "rtx",
        approximates=True,
        after_precision=True,
    ),
    Pass(
        "deepen_stem",
        "Turns a 16-bit strided convolution of an image into space-to-depth and an unstrided one",
        stem.deepen,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "fast_upsampling",
        "Moves a 1x1 convolution in front of an fp16 upsampling, and computes a bilinear one as "
        "two matmuls",
        upsampling.speed_up,
        needed_by=lambda target: target.flavor == "rtx",
        approximates=True,
        after_precision=True,
    ),
    Pass(
        "channels_last",
        "Keeps 16-bit tensors channels-last (NHWC) between convolutions and transformer layers",
        channels_last.keep_channels_last,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "share_weights",
        "Stores the weights of a `kv_cache` decoder once, for both prefill and decode",
        kv_cache.share_weights,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "wide_sums",
        "Makes the fp16 matmuls of a `kv_cache` decoder accumulate in fp32",
        kv_cache.accumulate_in_fp32,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "cache_in_place",
        "Updates a `kv_cache` in place with TensorScatter, instead of copying it",
        kv_cache.write_in_place,
        needed_by=lambda target: target.imports("TensorScatter"),
        after_precision=True,
    ),
)
