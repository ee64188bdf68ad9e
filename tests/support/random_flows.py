"""Generates small programs of nested branches and loops, for the forward() of `support.flows`."""

import random
import textwrap

_DEEPEST = 3


def generate(seed):
    """A body in which `a` and `b` are [batch, 4], `out` is like `x`, and `n` is a Python number."""
    body = _Writer(random.Random(seed)).block(depth=0, indices=(), in_loop=False, length=3)
    start = "a, b, n, out = x[:, 0] * 1, x.mean(1), 0, torch.zeros_like(x)\n"
    return f"{start}{body}return a - b + n, out\n"


class _Writer:
    def __init__(self, source):
        self.pick, self.random = source.choice, source

    def block(self, depth, indices, in_loop, length=None):
        count = length or self.pick([1, 1, 2])
        return "".join(self.statement(depth, indices, in_loop) for _ in range(count))

    def statement(self, depth, indices, in_loop):
        nested = [self.branch, self.branch, self.jump, self.over_the_axis, self.repeat]
        is_nested = self.random.random() < 0.75 * (1 - depth / _DEEPEST)
        return (self.pick(nested) if is_nested else self.assignment)(depth, indices, in_loop)

    def assignment(self, depth, indices, in_loop):
        one, other = self.random.sample("ab", 2)
        choices = [
            f"{one} = self.one({other}).tanh()",
            f"{one} = {one} * 0.5 + {other}.sin()",
            f"{one} += 0.25",
            f"{one}[:, 1] = {other}[:, 0].cos()",
            f"{one}, {other} = {other}, {one}",
            f"{one} = {one} / 2 if {self.test(indices)} else {other} - 0.5",
            "n += 1",
        ]
        for t in indices:
            choices += [f"{one} = {one} * 0.5 + x[:, {t}]", f"out[:, {t}] = {one}"] * 2
            choices += [f"out[:, {t}] += out[:, {t} - 1] / 2"]
        return self.pick(choices) + "\n"

    def test(self, indices, parts=2):
        name, level = self.pick("ab"), round(self.random.uniform(-0.5, 0.5), 3) + 0.00037
        choices = [
            f"{name}.mean() > {level}",
            f"{name}[0, 0].item() < {level}",
            f"({name} > {level + 1}).any()",
            f"x.shape[1] > {self.pick([2, 5])}",
            "n % 2 == 1",
            *(f"{t} % 3 == 1" for t in indices),
        ]
        if parts > 1 and self.random.random() < 0.3:
            joint = self.pick(["and", "or", "and not"])
            return f"{self.test(indices, 1)} {joint} {self.test(indices, 1)}"
        return self.pick(choices)

    def suite(self, head, depth, indices, in_loop, tail=""):
        return f"{head}:\n" + textwrap.indent(
            self.block(depth + 1, indices, in_loop) + tail, "    "
        )

    def branch(self, depth, indices, in_loop):
        heads = [f"if {self.test(indices)}", f"elif {self.test(indices)}", "else"]
        heads = self.pick([heads[:1], heads[::2], heads])
        return "".join(self.suite(head, depth, indices, in_loop) for head in heads)

    def jump(self, depth, indices, in_loop):
        jump = self.pick(["return a + n, out * 2", *["break", "continue"] * 2 * in_loop])
        return self.suite(f"if {self.test(indices)}", depth, indices, in_loop, jump + "\n")

    def over_the_axis(self, depth, indices, in_loop):
        items = self.pick(
            ["range(x.shape[1])", "reversed(range(x.shape[1]))", "range(1, x.size(1))"]
        )
        return self.suite(f"for t{depth} in {items}", depth, (*indices, f"t{depth}"), True)

    def repeat(self, depth, indices, in_loop):
        if self.random.random() < 0.5:
            return self.suite("for _ in range(3)", depth, indices, True)
        head = f"while k{depth} < 4 and a.abs().mean() > 0.2137"
        first, rest = self.suite(head, depth, indices, True).split("\n", 1)
        return f"k{depth} = 0\n{first}\n    k{depth} += 1\n{rest}"
