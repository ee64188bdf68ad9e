"""Rewrites that only make a plan faster. Each is here because it measured so."""

from trtbuild.passes.framework import Pass
from trtbuild.passes.speed import attention

PASSES = (
    Pass(
        "fuse_attention",
        "Makes one `Attention` node of each 16-bit attention that has a fused kernel",
        attention.fuse,
        needed_by=lambda target: target.has_attention,
        after_precision=True,
    ),
)
