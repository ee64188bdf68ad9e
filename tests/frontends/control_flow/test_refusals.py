"""What a plan cannot hold is refused at its line, with the reason."""

import pytest

from support import flows, modules

# Each is the code on the line that is blamed, what the error says, and the body of forward().
REFUSED = {
    "unlike_shapes": ("if x.sum()", "float32[batch, length, 2] on one side of this `if` and", """
        if x.sum() > 0:
            x = x[..., :2]
        return x"""),
    "unlike_ranks_by_size": ("if x.shape[1]", "the same rank", """
        if x.shape[1] > 5:
            x = x.mean(1)
        return self.one(x).sum()"""),
    "tensor_or_none": ("if x.max()", "and None on the other", """
        bias = None
        if x.max() > 1:
            bias = x[0, 0]
        return F.linear(x, self.one.weight, bias)"""),
    "attribute": ("self.calls += 1", "changes `self.calls`", """
        if x.sum() > 0:
            self.calls += 1
            x = x * 2
        return x"""),
    "attribute_in_a_callee": ("x = count(x)", "side effect", """
        count = lambda x: setattr(self.one, "seen", x) or x
        while x.sum() > 1:
            x = count(x) / 2
        return x"""),
    "attribute_in_a_loop": ("self.state = self", "changes `self.state`", """
        self.state = x[:, 0]
        for frame in x.unbind(1):
            self.state = self.state * 0.5 + frame
        return self.state"""),
    "text_chosen_by_data": ("if x.sum()", "only between tensors or numbers", """
        mode = "tanh" if x.sum() > 0 else "none"
        return F.gelu(x, approximate=mode)"""),
    "growing_tensor_that_is_read": ("for t in", "before a trip of this loop and", """
        out = x[:, :1]
        for t in range(x.shape[1]):
            out = torch.cat([out, out.mean(1, keepdim=True) + t], 1)
        return out"""),
    "size_from_the_counter": ("torch.ones(t)", "to set a shape", """
        for t in range(x.shape[1]):
            x = x + torch.ones(t).sum()
        return x"""),
    "global": ("LAST = 1", "changes `LAST`", """
        global LAST
        LAST = 0
        if x.sum() > 0:
            LAST = 1
        return x + LAST"""),
    "buffer": ("self.total.add_", "side effect", """
        for row in x:
            self.total.add_(0)
            x = x * 2
        return x"""),
    "list_of_unknown_length": ("while x.abs()", "length depends on data", """
        seen = [x]
        while x.abs().sum() < 100:
            x = x * 2 + 1
            seen.append(x)
        return torch.stack(seen).sum(0)"""),
    "growing_tensor": ("while x.abs()", "before a trip of this loop and", """
        while x.abs().sum() < 100:
            x = torch.cat([x, x + 1], 1)
        return x.sum(1)"""),
    "growing_slice": (": t + 1]", "changes from trip to trip", """
        seen = [x[:, : t + 1].mean(1) for t in range(x.shape[1])]
        return torch.stack(seen, 1)"""),
    "short_last_chunk": ("t : t + 2", "a `step` of 2", """
        seen = [x[:, t : t + 2].mean(1) for t in range(0, x.shape[1], 2)]
        return torch.stack(seen, 1)"""),
    "module_picked_by_data": ("self.layers[int", "such as to pick a module", """
        return self.layers[int(x.sum() > 0)](x)"""),
    "recursion": ("def halved", "calls itself", """
        def halved(x):
            return halved(x / 2) if x.abs().max() > 1 else x

        return halved(x)"""),
    "side_that_fails": ("if x.max()", "tracing it fails with AttributeError", """
        if x.max() > 1e30:
            x = self.missing(x)
        return x"""),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_at_its_line(project, name):
    code, words, body = REFUSED[name]
    error = project.error("export", flows.recipe(project, body), exits=3)
    lines = flows.source(body).splitlines()
    number = max(n for n, line in enumerate(lines, 1) if code in line) + modules.HEADER.count("\n")
    assert ": 1 blocker" in error
    assert f"net.py:{number}:" in error
    assert words in error
    assert "replace: {net.Net.forward" in error
