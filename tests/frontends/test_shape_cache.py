"""A trace with cached shapes is the trace that torch makes by itself."""

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.exporting.shape_cache import caching_shapes


class Views(torch.nn.Module):
    def forward(self, x):
        for _ in range(3):
            y = x.sin()
            x = torch.cat([y[:, 1:], y.transpose(0, 1)[:1].T], 1) + y.view(torch.int32)
        return x


def traced():
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(Views(), (torch.ones(3, 5),), dynamic_shapes=shapes)
    values = [node.meta.get("val") for node in program.graph.nodes]
    tensors = list(filter(torch.is_tensor, values))
    layouts = [str((t.dtype, t.shape, t.stride(), t.storage_offset())) for t in tensors]
    aliases = [[private.is_alias_of(one, other) for other in tensors] for one in tensors]
    return layouts, aliases, {str(each.expr) for each in tensors[0].fake_mode.shape_env.guards}


def test_layouts_aliases_and_guards_are_the_same():
    with caching_shapes():
        cached = traced()
    assert cached == traced()
