"""Calls are read as a recipe would state them, and what a plan could not do is found."""

import collections
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trtbuild.frontends.torch.calling.containers import leaves, mapped
from trtbuild.programs.calls import CallReader, NeedsTorch
from trtbuild.programs.rehearsal import rehearse
from trtbuild.programs.swapping.changes import ChangeWatch

X = torch.ones(2, 4)
Pair = collections.namedtuple("Pair", "one two")


@dataclasses.dataclass(frozen=True)
class Frozen:
    one: object
    two: object


def forward(x, cond=None, gain=1.0, **more): ...


def test_positional_and_keyword_calls_are_one_call():
    reader, cond = CallReader(forward), {"text": X, "sizes": (2, 3)}
    one = reader.read((X, cond, 0.5), {"flag": True})
    other = reader.read((), {"flag": True, "gain": 0.5, "cond": cond, "x": X})
    assert list(one.tensors) == list(other.tensors) == ["x", "cond.text"]
    assert one.constants == other.constants == {"cond.sizes": [2, 3], "gain": 0.5, "flag": True}
    assert reader.read((X,), {}).constants == reader.read((X, None, 1.0), {}).constants


@pytest.mark.parametrize(
    ("cond", "words"),
    [
        (object(), "object as `cond`"),
        ([X, print], "as `cond.1`"),
        ({"a.b": X}, "'a.b'"),
        (X.to(torch.complex64), "kind of tensor"),
        (float("inf"), "float as `cond`"),
    ],
)
def test_an_argument_that_no_recipe_can_state_is_named(cond, words):
    with pytest.raises(NeedsTorch, match=words):
        CallReader(forward).read((X, cond), {})


def nested(inner):
    two = st.tuples(inner, inner)
    kinds = (Pair, Frozen, lambda a, b: collections.UserDict(a=a, b=b), lambda a, b: {0: a, 1: b})
    return st.one_of(two, st.lists(inner), *(two.map(lambda t, k=k: k(*t)) for k in kinds))


@given(st.recursive(st.integers(), nested, max_leaves=8))
def test_containers_are_rebuilt_in_their_own_types(value):
    before = list(leaves(value))
    there = mapped(value, lambda _, each: each + 1)
    assert list(leaves(there)) == [(path, each + 1) for path, each in before]
    assert mapped(there, lambda _, each: each - 1) == value
    assert type(there) is type(value)
    assert list(leaves(value)) == before


class Does(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.what, self.inner, self.table = what, nn.Linear(4, 4), None

    def forward(self, x):
        return self.what(self, x)


def rehearsed(module, x=X):
    return rehearse(module, module.forward, CallReader(module.forward).read((x,), {}))


def stores(self, x):
    self.attention = x + 1
    return x


def caches(self, x):
    self.table = torch.ones(4) if self.table is None else self.table
    return x + self.table


@pytest.mark.parametrize(
    ("what", "words"),
    [
        (lambda _, x: x.add_(1), "changes its argument `x`"),
        (lambda _, x: x + torch.randn(4), "draws random numbers"),
        (stores, "stores a tensor in `attention`"),
        (lambda _, x: (x, int(x.argmax())), "a Python int as `1`"),
        (lambda _, x: {"x": x, "cache": object()}, "object as `cache`"),
        (lambda _, x: None, "no tensor"),
    ],
)
def test_what_a_plan_would_not_do_is_found(what, words):
    with pytest.raises(NeedsTorch, match=words):
        rehearsed(Does(what).eval())
    assert X.eq(1).all()


def test_replacing_a_nan_in_place_changes_the_argument():
    with pytest.raises(NeedsTorch, match="changes its argument `x`"):
        rehearsed(Does(lambda _, x: x.nan_to_num_()).eval(), torch.tensor([1, torch.nan]))


@pytest.mark.parametrize(
    "what", [caches, lambda _, x: (x, len(x), None), lambda _, x: (torch.rand([]), x)[1]]
)
def test_a_cache_a_size_and_an_unused_random_number_are_no_obstacle(what):
    assert next(leaves(rehearsed(Does(what).eval())))[1].shape == X.shape


def test_a_hook_on_a_submodule_is_an_obstacle_unless_it_is_torchs_own():
    module = Does(lambda self, x: self.inner(x)).eval()
    nn.utils.weight_norm(module.inner)
    rehearsed(module)
    module.inner.register_forward_hook(lambda *_: None)
    with pytest.raises(NeedsTorch, match="hook on its submodule `inner`"):
        rehearsed(module)


def test_statistics_in_training_mode_are_left_as_they_are():
    norm = nn.BatchNorm1d(4)
    with pytest.raises(NeedsTorch, match="eval"):
        rehearsed(norm)
    assert not norm.running_mean.any()


@pytest.mark.parametrize(
    ("change", "is_of_weights"),
    [
        (lambda m: m.inner.weight.data.mul_(2), True),
        (lambda m: setattr(m.inner.bias, "data", torch.ones(4)), True),
        (lambda m: m.load_state_dict(m.state_dict()), True),
        (lambda m: setattr(m, "inner", nn.Linear(4, 4)), True),
        (lambda m: m.half(), True),
        (lambda m: m.train(), False),
        (lambda m: setattr(m.inner, "scale", 2), False),
        (lambda m: m.inner.register_forward_hook(print), False),
    ],
)
def test_a_change_to_a_module_is_noticed(change, is_of_weights):
    module = Does(None).eval()
    watch = ChangeWatch(module)
    module.eval().to("cpu").inner.weight.data.sum()
    assert not watch.has_changed()
    change(module)
    assert watch.has_changed()
    assert watch.has_other_weights() == is_of_weights
