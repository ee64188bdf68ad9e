import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.data.fitting import Sample, fit
from trtbuild.records.graph import TensorSpec


def integers(name, *shape, **facts):
    return TensorSpec(name=name, dtype="int64", shape=shape, **facts)


ROWS = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=4)
SIZES = st.fixed_dictionaries({"batch": st.integers(1, 6), "n": st.integers(1, 24)})


def padded(content, padding, *, on_the_left=False):
    ids = np.pad(np.arange(1, content + 1), (padding, 0) if on_the_left else (0, padding))
    return ids[np.newaxis], {"batch": 1, "n": content + padding}


@given(ROWS, SIZES, st.booleans())
def test_a_mask_still_marks_the_content_of_each_row(rows, sizes, on_the_left):
    inputs = [integers("ids", "batch", "n"), integers("mask", "batch", "n", kind="mask")]
    made = (padded(*row, on_the_left=on_the_left) for row in rows)
    samples = [Sample("", {"ids": ids, "mask": np.sign(ids)}, own) for ids, own in made]
    fitted = fit(samples, inputs, sizes)
    assert fitted["ids"].shape == (sizes["batch"], sizes["n"])
    np.testing.assert_array_equal(fitted["mask"], fitted["ids"] > 0)
    from_content = fitted["mask"][:, ::-1] if on_the_left else fitted["mask"]
    assert from_content[:, 0].all()
    assert (np.diff(from_content) <= 0).all()


@given(ROWS, SIZES)
def test_lengths_still_count_the_content_of_each_row(rows, sizes):
    inputs = [integers("ids", "batch", "n"), integers("lengths", "batch", kind="lengths", of="n")]
    made = (padded(*row) for row in rows)
    samples = [Sample("", {"ids": ids, "lengths": (ids > 0).sum(1)}, own) for ids, own in made]
    fitted = fit(samples, inputs, sizes)
    counted = np.arange(sizes["n"]) < fitted["lengths"][:, np.newaxis]
    np.testing.assert_array_equal(counted, fitted["ids"] > 0)
    assert 1 <= fitted["lengths"].min() <= fitted["lengths"].max() <= sizes["n"]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), SIZES)
def test_offsets_still_ascend_within_their_items(bags, sizes):
    inputs = [integers("items", "n"), integers("offsets", "batch", kind="offsets", of="n")]
    arrays = {"items": np.arange(sum(bags)), "offsets": np.cumsum([0, *bags[:-1]])}
    fitted = fit([Sample("", arrays, {"batch": len(bags), "n": sum(bags)})], inputs, sizes)
    assert (len(fitted["items"]), len(fitted["offsets"])) == (sizes["n"], sizes["batch"])
    assert fitted["offsets"][0] == 0
    assert (np.diff([*fitted["offsets"], sizes["n"]]) >= 0).all()
