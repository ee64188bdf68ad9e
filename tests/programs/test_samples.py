"""Samples are bounded in number and size, spread over the run, and include the extremes."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.programs.recording import samples
from trtbuild.programs.recording.samples import Reservoir, SampleFile


def kept_of(lengths, size=1):
    reservoir = Reservoir()
    for index, length in enumerate(lengths):
        scores = dict(samples.scores_of({"x": (length,)}, {}))
        reservoir.offer(scores, size, partial(list, [index]))
    return sorted(index for (index,) in reservoir.kept())


@given(st.lists(st.integers(1, 99), min_size=1, max_size=400))
def test_the_extremes_and_an_even_spread_are_kept(lengths):
    kept = kept_of(lengths)
    assert len(kept) <= samples.MOST_SPREAD + 2
    assert {min(lengths), max(lengths)} <= {lengths[index] for index in kept}
    assert max(np.diff([*kept, len(lengths)])) <= max(len(lengths) / 8, 1)


def test_large_samples_are_fewer():
    assert 2 <= len(kept_of([1] * 100, samples.MOST_SPREAD_BYTES // 4)) <= 4


def test_a_dropped_sample_leaves_no_file(tmp_path):
    reservoir, arrays = Reservoir(), {"file": np.arange(3), "cond.text": np.float32(2)[...]}
    for _ in range(200):
        reservoir.offer({}, 1, partial(SampleFile, tmp_path, arrays))
    assert set(tmp_path.iterdir()) == {each.path for each in reservoir.kept()}
    assert samples.read(reservoir.kept()[0].path).keys() == arrays.keys()
