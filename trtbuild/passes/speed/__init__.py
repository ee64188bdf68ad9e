"""Rewrites that only make a plan faster. Each runs for the targets on which it measured so."""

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
        "Turns a GatherND that only picks a leading block, as of a padding mask, into a Slice",
        slice_masks.simplify,
        after_precision=True,
    ),
    Pass(
        "tabulate_positions",
        "Stores the sines and cosines of a rotary embedding for the longest input, and slices them",
        rotary_tables.tabulate,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "fuse_attention",
        "Makes one `Attention` node of each 16-bit attention that has a fused kernel",
        fuse_attention.fuse,
        needed_by=lambda target: target.has("attention"),
        after_precision=True,
    ),
    Pass(
        "select_early",
        "Picks the one token that a head reads before the last layers, not after them",
        select_early.hoist,
        after_precision=True,
    ),
    Pass(
        "fast_gelu",
        "Computes fp16 GELU with a sigmoid, to within 3e-4, unless the result then misses its "
        "limits",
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
        "two matrix products",
        upsampling.speed_up,
        needed_by=lambda target: target.flavor == "rtx",
        approximates=True,
        after_precision=True,
    ),
    Pass(
        "channels_last",
        "Keeps 16-bit channels last between convolutions and layers that work on tokens",
        channels_last.keep_channels_last,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "share_weights",
        "Stores the weights of a `kv_cache` decoder in the one form that all its profiles use",
        kv_cache.share_weights,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "wide_sums",
        "Has the fp16 products of a `kv_cache` decoder sum in fp32",
        kv_cache.accumulate_in_fp32,
        needed_by=lambda target: target.flavor == "rtx",
        after_precision=True,
    ),
    Pass(
        "cache_in_place",
        "Writes into a `kv_cache` with TensorScatter, which copies nothing",
        kv_cache.write_in_place,
        needed_by=lambda target: target.imports("TensorScatter"),
        after_precision=True,
    ),
)
