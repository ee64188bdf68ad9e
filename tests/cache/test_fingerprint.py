import copy
import functools
import threading

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.cache.fingerprint import Fingerprint

VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def hashed(value):
    return str(Fingerprint(value))


@given(VALUES, VALUES)
def test_values_hash_alike_only_if_they_are_equal(one, other):
    assert hashed(one) == hashed(copy.deepcopy(one))
    assert one == other or hashed(one) != hashed(other)


def defined(gain=1, default=1, step="+", enclosed=1):
    scope = {"__name__": "mine", "GAIN": np.float32([gain]), "UNUSED": object()}
    exec(
        f"""
def outer(k):
    class Scale:
        @property
        def value(self, d={default}): return [GAIN {step} k {step} d for _ in "."]
    return Scale()""",
        scope,
    )
    return functools.partial(print, scope["outer"](enclosed))


def test_code_globals_defaults_and_closures_all_count():
    changes = [{}, {"gain": 2}, {"default": 2}, {"step": "-"}, {"enclosed": 2}]
    assert len({hashed(defined(**change)) for change in changes}) == len(changes)
    assert hashed(defined()) == hashed(defined())


def test_cycles_deep_nesting_and_what_cannot_be_pickled():
    def awkward(leaf):
        chain = [leaf, threading.Lock()]
        chain.append(chain)
        return functools.reduce(lambda inner, _: [inner], range(5000), chain)

    assert hashed(awkward(1)) == hashed(awkward(1)) != hashed(awkward(2))
