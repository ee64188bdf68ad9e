"""The exact profiles of the buckets, and the bucket that a call is padded up to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.engine.runtime.bucket_picker import BucketPicker
from trtbuild.pipeline.optimize.bucket_timing import narrowed, winners
from trtbuild.profiles.buckets import MOST_CHOSEN, list_buckets
from trtbuild.profiles.optimization import corner, holds, plan_profiles
from trtbuild.recipe.schema.model import Span
from trtbuild.records.buckets import Bucket, Padding
from trtbuild.records.graph import TensorSpec

IDS = TensorSpec(name="ids", dtype="int64", shape=("batch", "length"))


@st.composite
def spans(draw):
    step = draw(st.sampled_from([1, 1, 8, 7]))
    low, opt, high = sorted(draw(st.lists(st.integers(1, 300), min_size=3, max_size=3)))
    return Span(min=low * step, opt=opt * step, max=high * step, step=step)


profiles = st.fixed_dictionaries({"batch": spans(), "length": spans()})


def profile(**ranges):
    return {name: Span.model_validate(sizes) for name, sizes in ranges.items()}


@given(profiles, st.sets(st.sampled_from(["batch", "length"])))
def test_chosen_bucket_sizes_are_few_valid_and_come_after_the_released_profiles(dimensions, padded):
    buckets = list_buckets("auto", [dimensions], padded)
    assert len(buckets) <= MOST_CHOSEN
    assert all(holds(dimensions, each.sizes) for each in buckets)
    assert all(each.pads_from.keys() <= padded for each in buckets)
    released = plan_profiles([dimensions], specialize=True)
    planned = plan_profiles([dimensions], buckets, specialize=True)
    assert [p.dimensions for p in planned[: len(released)]] == [p.dimensions for p in released]


@given(profiles, st.data())
def test_a_call_grows_to_the_smallest_bucket_that_holds_it(dimensions, data):
    buckets = list_buckets("auto", [dimensions], dimensions)
    rule = Padding(dimensions=tuple(dimensions), output_axes={"y": ("batch", None, "length")})
    planned = plan_profiles([dimensions], buckets, specialize=True)
    valid = (range(span.min, span.max + 1, span.step) for span in map(dimensions.get, IDS.shape))
    call = tuple(data.draw(st.sampled_from(sizes)) for sizes in valid)
    fit = BucketPicker([IDS], planned, rule).fit({"ids": call})
    bucket_shapes = [IDS.shape_at(each.sizes) for each in buckets]
    holding = [shape for shape in bucket_shapes if shape[0] >= call[0] and shape[1] >= call[1]]
    grown = fit.shapes.get("ids", call)
    assert grown == min(holding, default=call)
    rows, _, length = fit.cuts.get("y", [slice(None)] * 3)
    assert (len(range(grown[0])[rows]), len(range(grown[1])[length])) == call


def test_a_batch_gets_bucket_sizes_half_an_octave_apart():
    buckets = list_buckets("auto", [profile(batch=[1, 8, 32])], ["batch"])
    assert [each.sizes["batch"] for each in buckets] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]


def test_a_dimension_with_no_bucket_sizes_must_be_at_opt():
    dimensions = profile(batch=[1, 4, 8], length=[8, 64, 128])
    buckets = list_buckets({"batch": (2, 8)}, [dimensions], ["batch"])
    assert [each.sizes for each in buckets] == [
        corner(dimensions, "opt") | {"batch": n} for n in (2, 8)
    ]
    planned = plan_profiles([dimensions], buckets, specialize=False)
    picker = BucketPicker([IDS], planned, Padding(dimensions=("batch",)))
    assert picker.fit({"ids": (3, 64)}).shapes == {"ids": (8, 64)}
    assert picker.fit({"ids": (3, 63)}).shapes == {}


@pytest.mark.parametrize(("own_ms", "lowest"), [(0.5, 9), (1.5, 13), (1.95, 16), (2.1, None)])
def test_a_bucket_keeps_only_the_calls_that_it_speeds_up(own_ms, lowest):
    kept = narrowed(Bucket(sizes={"batch": 16}, pads_from={"batch": 9}), own_ms, 1.0, 2.0)
    assert (kept and kept.pads_from["batch"]) == lowest


def test_calls_just_below_opt_are_padded_up_to_its_exact_profile():
    buckets = [Bucket(sizes={"batch": n}, pads_from={"batch": n - 3}) for n in (12, 16, 20)]
    times = [(0.8, 1.2), (1.0, 1.0), (1.4, 2.0)]  # both plans have the exact profile of 16
    assert winners(buckets, times, [{"batch": 16}])[1] == buckets[1]


@pytest.mark.parametrize(("longest", "batches"), [(64, [1, 2, 3, 4, 8]), (99, [])])
def test_the_warm_up_takes_each_shape_of_a_small_range_that_is_not_padded(longest, batches):
    dimensions = {"batch": Span.model_validate([1, 2, 8])}
    dimensions[IDS.shape[1]] = Span.model_validate([64, 64, longest])
    bucket = Bucket(sizes=corner(dimensions, "opt") | {"batch": 8}, pads_from={"batch": 5})
    planned = plan_profiles([dimensions], [bucket], specialize=False)
    shapes = BucketPicker([IDS], planned, Padding(dimensions=("batch",))).unpadded_shapes()
    assert [each["ids"][0] for each in shapes] == batches
