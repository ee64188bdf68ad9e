"""Large outputs are compared chunk by chunk, with the same result as at once."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.accuracy.comparators.base import raw_error
from trtbuild.accuracy.tensors.float_errors import FloatErrors
from trtbuild.accuracy.tensors.quantities import QuantityLayout
from trtbuild.accuracy.tensors.segments import Segment
from trtbuild.data import arrays
from trtbuild.recipe.precision import Precision


def measures(actual, expected):
    whole = np.zeros((), np.intp)
    layout = QuantityLayout.of([Segment()], [(expected, whole)], [expected])
    errors = FloatErrors(actual, expected, layout, whole, Precision.FP16, 0.01)
    slices = [each.error for each in errors.worst_slices()]
    return [*errors.errors, errors.spread_error, *slices, raw_error(actual, expected)]


@given(st.lists(st.integers(1, 12), max_size=4), st.sampled_from([0, 30]), st.booleans())
def test_the_chunk_size_changes_no_measure(shape, offset, has_mask_values):
    rng = np.random.default_rng(len(shape))
    expected = offset + rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 1, shape[-1:])
    expected = np.where(has_mask_values & (rng.random(shape) < 0.3), -1e9, expected)
    actual = np.asarray(expected * (1 + 0.01 * rng.standard_normal(shape)))
    at_once = measures(actual, expected)
    with mock.patch.object(arrays, "_CHUNK_ELEMENTS", 5):
        np.testing.assert_allclose(measures(actual, expected), at_once, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -7])
@pytest.mark.parametrize("place", [0, 50, 99])
def test_the_largest_magnitude_misses_no_value(dtype, value, place):
    values = np.ones(100, dtype)
    values[place] = value
    np.testing.assert_equal(arrays.largest_magnitude(values), abs(value))
