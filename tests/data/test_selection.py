import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.data.fitting import Sample
from trtbuild.data.selection import select


def samples(count, loud=None):
    for index in range(count):
        values = np.float32([index % 7, 1000 if index == loud else 1])
        yield Sample(str(index), {"x": values}, {})


@given(st.integers(1, 64))
def test_a_small_set_is_taken_whole(count):
    chosen, read = select(samples(count), 64)
    assert (sorted(chosen), read) == (list(range(count)), count)


@given(st.integers(65, 600), st.data())
def test_a_large_set_gives_its_extremes_and_an_even_spread(count, data):
    loud = data.draw(st.integers(0, count - 1))
    chosen, read = select(samples(count, loud), 64)
    assert (len(chosen), read) == (64, count) and loud in chosen
    assert np.diff([0, *sorted(chosen), count]).max() <= 3 * count / 64 + 1
