"""Models whose Python branches or loops on tensors. Each takes `x: float32[batch, length, 4]`."""

import textwrap

import numpy as np
import torch

from support import modules

INPUTS = {"x": {"shape": ["batch", "length", 4]}}
PROFILES = [{"batch": [1, 2, 4], "length": [1, 4, 12]}]

_NET = """\
def flipped_if_negative(x):
    if x.sum() < 0:
        return -x
    return x.sin()


def is_large(x):
    return bool(x.abs().mean() > 2)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        if x.mean() > 0.1:
            x = self.layer(x).relu_()
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.one, self.two, self.halt = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.gates = nn.Sequential(Gate(), Gate())
        self.cell = nn.GRUCell(4, 4)
        self.register_buffer("total", torch.zeros(1))
        self.calls = 0

    def forward(self, x):
"""


def source(body):
    """The source of a `Net` with a few layers, and this forward()."""
    return _NET + textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8) + "\n"


def recipe(project, body, **keys):
    return modules.recipe(project, source(body), **{"inputs": INPUTS, "profiles": PROFILES} | keys)


def build(project, body, **keys):
    return project.result("build", recipe(project, body, **keys))


def unseen_inputs():
    random = np.random.default_rng(1)
    for scale, shift in [(1, 0), (0.1, 0), (0.01, 0.55), (3, 0), (1, 4), (1, -4), (1, 0.5)]:
        for shape in [(1, 1, 4), (3, 7, 4), (4, 12, 4)]:
            yield (random.standard_normal(shape) * scale + shift).astype(np.float32)


def assert_right(project, run, tolerance):
    scope = {}
    exec((project.folder / "net.py").read_text(encoding="utf-8"), scope)
    for x in unseen_inputs():
        with torch.no_grad():
            expected = scope["Net"]()(torch.tensor(x))
        expected = expected if isinstance(expected, tuple) else [expected]
        for actual, wanted in zip(run({"x": x}).values(), expected, strict=True):
            limit = tolerance * (float(wanted.abs().max()) + 0.01)
            np.testing.assert_allclose(actual, wanted.numpy(), rtol=0, atol=limit)


# Each is the ops that the model's control flow becomes, and the body of its forward().
CONVERTED = {
    "if_with_layers": ("If", """
        if x.mean() > 0:
            y = self.one(x)
        else:
            y = self.two(x).tanh()
        return y + x"""),
    "elif_chain": ("Where Where Where", """
        level = x.mean().item()
        if level > 3:
            scale = 0.1
        elif level > 0:
            scale = 2
        elif level > -3:
            scale = level
        else:
            scale = -1
        return x * scale"""),
    "nested_early_returns": ("If If If", """
        if x.mean() > 0:
            if x.max() > 5:
                return x / 5
            x = self.one(x)
        if (x < -4).any():
            return x.clamp(min=-4)
        return self.two(x)"""),
    "boolean_operators": ("Where Where", """
        is_flat = not x.abs().max() > 0.5
        if is_flat or (x.min() < -1 and not is_large(x)):
            x = x + 1
        return x.cos() if 0.5 < x.mean() < 0.6 else x"""),
    "submodules_and_helpers": ("Where If", """
        return flipped_if_negative(self.gates(x))"""),
    "in_place_in_a_branch": ("Where", """
        y = x * 2
        first = y[:, 0]
        if x.sum() > 0:
            y += 1
            first.mul_(3)
        else:
            y[..., 1] = 0
        return y"""),
    "early_exits": ("If", """
        for layer in self.layers:
            x = layer(x)
            scores = self.one(x).softmax(-1)
            if scores.max() > 0.6:
                return scores
        return self.two(x)"""),
    "while_on_data": ("Loop", """
        while x.abs().sum() < 100:
            x = x * 1.5 + 0.1
        return x"""),
    "while_with_counters": ("Loop", """
        steps, rate, error = 0, 1.0, math.inf
        while steps < 20 and error > 0.01:
            new = x / 2 + self.one(x).tanh() * rate
            error = (new - x).abs().max().item()
            x, rate = new, rate * 0.5
            steps += 1
        return x + steps"""),
    "while_in_a_branch": ("If Loop", """
        if x.sum() > 1:
            while x.sum() < 50:
                x = x * 2
        return x"""),
    "return_from_an_endless_loop": ("Loop Where", """
        while True:
            x = x / 2
            if x.abs().max() < 0.3:
                return x * 3"""),
    "adaptive_computation": ("Loop Where", """
        halted, result = torch.zeros_like(x[..., :1]), 0
        for step in range(8):
            x = self.one(x).tanh() + x / 2
            share = self.halt(x).sigmoid() / 2
            result = result + share * x
            halted += share
            if (halted > 1).all():
                break
        return result / (step + 1)"""),
    "break_continue_and_else": ("Loop If Where", """
        total = torch.zeros_like(x[:, 0])
        for t in range(x.shape[1]):
            if x[:, t].mean() < 0:
                continue
            total = total + x[:, t]
            if total.max() > 3:
                break
        else:
            total = -total
        return total"""),
    "scan": ("Loop", """
        state, seen = torch.zeros_like(x[:, 0]), []
        for t in range(x.size(1)):
            state = self.cell(x[:, t], state)
            seen.append(state)
        return torch.stack(seen, dim=1), seen[-1] * 2"""),
    "reversed_scan": ("Loop Loop", """
        state, seen = 0, []
        for t in reversed(range(x.shape[1])):
            state = state * 0.5 + x[:, t]
            seen.insert(0, state.unsqueeze(1))
        y, back = torch.cat(seen, 1), []
        for t in range(y.shape[1] - 1, -1, -1):
            back.append(y[:, t : t + 1] * t)
        return torch.cat(back[::-1], dim=1)"""),
    "rows_of_a_tensor": ("Loop Loop", """
        rows = [self.one(row).sum(0) for row in x]
        best = None
        for i, (row, other) in enumerate(zip(x, rows)):
            row = row + other * i
            best = row if best is None else torch.maximum(best, row)
        return best"""),
    "writes_by_index": ("Loop", """
        out, state = torch.zeros_like(x), torch.zeros(len(x), 4)
        for t in range(x.shape[1]):
            state = torch.tanh(state + x[:, t])
            out[:, t] = state
        return out"""),
    "recurrence_through_the_output": ("Loop", """
        out = x.clone()
        for t in range(1, x.shape[1]):
            out[:, t] += 0.5 * out[:, t - 1]
        return out"""),
    "last_item_of_the_list": ("Loop", """
        seen = [x[:, 0]]
        for frame in x[:, 1:].unbind(1):
            seen.append(self.two(seen[-1]).tanh() + frame)
        return torch.stack(seen, 1)"""),
    "growing_by_cat": ("Loop", """
        out, back, state = torch.empty(0), x[:, :1], 0
        for t in range(x.shape[1]):
            state = state * 0.5 + x[:, t : t + 1]
            out = torch.cat([out, state, -state], dim=1)
            back = torch.cat((state * 2, back), -2)
        return out, back"""),
    "growing_from_the_first_trip": ("Loop", """
        for t in range(x.shape[1]):
            y = self.one(x[:, t]).unsqueeze(1)
            if t == 0:
                out = y
            else:
                out = torch.cat([out, y], 1)
        return out"""),
    "chosen_layer": ("If", """
        layer, activation = (self.one, F.relu) if x.sum() > 0 else (self.two, torch.tanh)
        return activation(layer(x))"""),
    "doubling_while": ("If", """
        step = 1
        while step < x.shape[1]:
            x = x + F.pad(x, (0, 0, step, 0))[:, : x.shape[1]]
            step *= 2
        return x"""),
    "counting_while": ("Loop If", """
        t, seen = 0, []
        while t < x.shape[1]:
            seen.append(x[:, t] if t % 2 == 0 else -x[:, t])
            t += 1
        return torch.stack(seen) / t"""),
    "nested_loops": ("Loop Loop", """
        states, seen = [torch.zeros(4) for _ in self.layers], []
        for sample in x:
            for frame in sample:
                for depth, layer in enumerate(self.layers):
                    frame = states[depth] = torch.tanh(layer(frame) + states[depth])
                seen.append(frame)
        return torch.stack(seen).view(x.shape)"""),
    "writes_through_a_view": ("Loop Loop", """
        out = torch.zeros_like(x)
        for b in range(x.size(0)):
            for t in range(x.size(1)):
                out[b][t] = x[b, t] * t
        return out"""),
    "writes_in_a_branch": ("Where Loop Where", """
        out = torch.ones_like(x)
        if x.sum() > 0:
            for t in reversed(range(x.size(1))):
                out[:, t, :2] = x[:, t, 2:]
                if t > 1:
                    out[:, t] += 1
        return out"""),
    "while_over_modules": ("If", """
        i = 0
        while i < len(self.layers) and x.abs().mean() > 0.45:
            x = self.layers[i](x)
            i += 1
        return x"""),
    "count_from_data": ("Loop", """
        for i in range(int(x.abs().mean() * 3) % 5):
            x = x + i
        return x"""),
    "index_that_is_valid_on_one_side": ("If", """
        k = x[0, 0].argmax()
        return x[..., k + 1] if k < 3 else x[..., 0]"""),
    "size_test_behind_a_data_test": ("Where", """
        if x.mean() < -2 and x.shape[1] > 2:
            x = x * 3
        return x"""),
    "chain_of_sizes": ("If If", """
        if x.shape[1] > 4:
            x = F.avg_pool1d(x.transpose(1, 2), 2).transpose(1, 2)
        elif x.shape[1] == 1:
            x = x.repeat(1, 3, 1)
        return self.one(x)"""),
    "if_on_a_size": ("If", """
        if x.shape[1] > 6:
            x = self.one(x)
        return x.sum(1)"""),
    "if_on_a_size_with_two_shapes": ("If", """
        if x.shape[1] % 3 != 0:
            x = F.pad(x, (0, 0, 0, 3 - x.shape[1] % 3), value=1)
        return x.reshape(len(x), -1, 12).sum(1)"""),
    "table_resized_unless_it_fits": ("If", """
        table, scale = self.one.weight[None], 1.0
        if x.shape[1] != 4:
            table = F.interpolate(table.mT, x.shape[1], mode="linear").mT + 1
            scale = 2.0
        return x * scale + table"""),
}  # fmt: skip

OF_EACH_KIND = """elif_chain early_exits while_in_a_branch adaptive_computation scan writes_by_index
    if_on_a_size_with_two_shapes""".split()
