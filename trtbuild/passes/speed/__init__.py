"""Optional rewrites that make a plan faster.

Each is enabled only for the TensorRT releases on which it was measured to help.
"""

from trtbuild.passes.framework import Pass, is_rtx
from trtbuild.passes.speed import (
    channel_counts,
    channels_last,
    fuse_attention,
    gelu,
    global_pooling,
    kv_cache,
    long_kernels,
    rotary_tables,
    select_early,
    slice_masks,
    stem,
    subpixel,
    upsampling,
)

PASSES = (
    Pass("slice_masks", slice_masks.simplify, after_precision=True),
    Pass("tabulate_positions", rotary_tables.tabulate, needed_by=is_rtx, after_precision=True),
    Pass(
        "fuse_attention",
        fuse_attention.fuse,
        needed_by=lambda target: target.has("attention"),
        approximates=True,
        run_exactly=fuse_attention.normalize,
        after_precision=True,
    ),
    Pass("select_early", select_early.hoist, after_precision=True),
    Pass("fast_gelu", gelu.approximate, needed_by=is_rtx, approximates=True, after_precision=True),
    Pass("deepen_stem", stem.deepen, needed_by=is_rtx, after_precision=True),
    Pass(
        "fast_upsampling",
        upsampling.speed_up,
        needed_by=is_rtx,
        approximates=True,
        after_precision=True,
    ),
    Pass("channel_counts", channel_counts.fit, needed_by=is_rtx, after_precision=True),
    Pass("subpixels", subpixel.shuffle, needed_by=is_rtx, approximates=True, after_precision=True),
    Pass("long_kernels", long_kernels.multiply, needed_by=is_rtx, after_precision=True),
    Pass("global_pooling", global_pooling.split, needed_by=is_rtx, after_precision=True),
    Pass("channels_last", channels_last.keep_channels_last, needed_by=is_rtx, after_precision=True),
    Pass("share_weights", kv_cache.share_weights, needed_by=is_rtx, after_precision=True),
    Pass(
        "cache_in_place",
        kv_cache.write_in_place,
        needed_by=lambda target: target.imports("TensorScatter"),
        after_precision=True,
    ),
)
