"""Optional rewrites that make a plan faster.

Most are enabled only for the TensorRT releases on which they were measured to help. On any release,
`--tune` times single layers with and without each per-layer pass.
"""

from functools import partial

from trtbuild.passes.framework import Pass, is_rtx
from trtbuild.passes.speed import (
    channel_counts,
    channels_last,
    fuse_attention,
    gelu,
    kv_cache,
    long_kernels,
    rotary_tables,
    select_early,
    slice_masks,
    stem,
    subpixel,
    upsampling,
)

_layer_form = partial(Pass, needed_by=is_rtx, after_precision=True, is_per_layer=True)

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
    _layer_form("fast_gelu", gelu.approximate, approximates=True),
    _layer_form("deepen_stem", stem.deepen),
    _layer_form("fast_upsampling", upsampling.speed_up, approximates=True),
    _layer_form("channel_counts", channel_counts.fit),
    _layer_form("subpixels", subpixel.shuffle, approximates=True),
    _layer_form("long_kernels", long_kernels.multiply),
    Pass("channels_last", channels_last.keep_channels_last, needed_by=is_rtx, after_precision=True),
    Pass("share_weights", kv_cache.share_weights, needed_by=is_rtx, after_precision=True),
    Pass(
        "cache_in_place",
        kv_cache.write_in_place,
        needed_by=lambda target: target.imports("TensorScatter"),
        after_precision=True,
    ),
)
