import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import normal
from trtbuild.data.batches import batched
from trtbuild.data.fitting import Sample
from trtbuild.data.samples import Samples
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec

X = TensorSpec(name="x", dtype="float32", shape=("batch", "length", 4))
MASK = TensorSpec(name="mask", dtype="int64", shape=("batch", "length"))
PROFILES = [{"batch": Span.model_validate([1, 2, 8]), "length": Span.model_validate([1, 4, 9])}]


def samples(source, *inputs):
    return Samples(str(source), inputs or [X], PROFILES)


def test_files_of_a_folder_may_differ_in_shape(tmp_path):
    for n in (1, 2, 3):
        np.savez(tmp_path / f"{n}.npz", x=normal(n, 4), mask=np.ones(n, np.int64))
    (tmp_path / "._1.npz").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("no sample")
    assert [s.sizes for s in samples(tmp_path, X, MASK)] == [
        {"batch": 1, "length": n} for n in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    "save",
    [
        np.save,
        np.savez,
        lambda file, x: np.savez_compressed(file, x=x),
        lambda file, x: np.save(file, np.asfortranarray(x)),
        lambda file, x: np.save(file, x.astype(">f4")),
        lambda file, x: np.save(file, x[:, np.newaxis]),
    ],
)
def test_one_file_is_a_stack_of_samples(tmp_path, save):
    stack = normal(12, 3, 4)
    with (tmp_path / "stack").open("wb") as file:
        save(file, stack)
    found = [sample.arrays["x"] for sample in samples(tmp_path / "stack")]
    assert len(found) == 12
    np.testing.assert_array_equal(np.concatenate(found), stack)


def test_a_stack_is_cut_to_a_fixed_batch(tmp_path):
    np.save(tmp_path / "x.npy", normal(6, 4))
    spec = TensorSpec(name="x", dtype="float32", shape=(2, 4))
    assert [s.arrays["x"].shape for s in samples(tmp_path, spec)] == [(2, 4)] * 3


@pytest.mark.parametrize("order", "CF")
def test_rows_left_over_in_a_stack_fill_a_whole_sample(tmp_path, order):
    np.save(tmp_path / "x.npy", np.arange(14, dtype=np.float32).reshape(7, 2).copy(order))
    spec = TensorSpec(name="x", dtype="float32", shape=("batch", 2))
    found = Samples(str(tmp_path), [spec], [{"batch": Span.model_validate([3, 4, 8])}])
    assert [(s.arrays["x"][:, 0] / 2).tolist() for s in found] == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]


def test_a_large_file_streams(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.zeros((200, 10_000, 4), np.float32))
    tracemalloc.start()
    count = sum(1 for _ in samples(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < (tmp_path / "x.npz").stat().st_size / 10


@pytest.mark.parametrize(("count", "judging"), [(4, 1), (11, 2), (400, 64)])
def test_samples_that_judge_never_calibrate(tmp_path, count, judging):
    np.save(tmp_path / "x.npy", normal(count, 1, 4))
    source = samples(tmp_path)
    held, used = ({s.label for s in part} for part in (source.held_out(), source.calibrating()))
    assert (len(held), len(used), held & used) == (judging, count - judging, set())


GOOD = {"x": normal(1, 3, 4), "mask": np.ones((1, 3), np.int64)}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": GOOD["x"], "masks": GOOD["mask"]}, "did you mean `mask`"),
        ({"x": GOOD["x"]}, "no array for the input `mask`"),
        (GOOD | {"x": GOOD["x"].astype(float)}, "float64"),
        (GOOD | {"x": normal(1, 3, 5)}, "float32[1, 3, 5]"),
        (GOOD | {"x": normal(1, 1, 3, 4)}, "float32[1, 1, 3, 4]"),
        (GOOD | {"x": normal(1, 2, 4)}, "where length is 2"),
        (GOOD | {"x": GOOD["x"] * np.nan}, "`x` holds NaN"),
        (GOOD | {"x": GOOD["x"] + np.inf}, "`x` holds infinity"),
        (GOOD | {"x": np.array([{}], object)}, "pickled"),
    ],
)
def test_a_wrong_sample_is_named(tmp_path, arrays, words):
    np.savez(tmp_path / "a.npz", **GOOD)
    np.savez(tmp_path / "b.npz", **arrays)
    with pytest.raises(RecipeError) as error:
        list(samples(tmp_path, X, MASK))
    assert "b.npz" in str(error.value)
    assert words in str(error.value)


@pytest.mark.parametrize("extra", [2.0, np.zeros(0), np.zeros(3), np.zeros(10)])
def test_an_extra_array_beside_a_stack_is_named(tmp_path, extra):
    np.savez(tmp_path / "a.npz", x=normal(10, 3, 4), scale=extra)
    with pytest.raises(RecipeError, match="the model has no input `scale`"):
        list(samples(tmp_path))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("length", [0, 5, 40, 150])
def test_a_cut_file_is_named(tmp_path, save, length):
    save(tmp_path / "cut", normal(3, 3, 4))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(RecipeError, match=r"cut\.np. is not a"):
        list(samples(tmp_path))


def test_no_samples(tmp_path):
    with pytest.raises(RecipeError, match="holds no samples"):
        list(samples(tmp_path))
    with pytest.raises(RecipeError, match="no file or folder"):
        list(samples(tmp_path / "absent"))


@pytest.mark.parametrize(("file", "fix"), [("cats/a.JPG", "{images: "), ("a.wav", "{audio: ")])
def test_a_folder_of_something_else_gets_a_fix(project, file, fix):
    project.write(file, "")
    with pytest.raises(RecipeError, match="holds no samples") as error:
        list(samples(project.folder))
    assert fix in error.value.fix


def test_a_generator_may_reuse_its_buffer_and_is_blamed_by_line(project):
    file = project.write(
        "feed.py",
        """
        import numpy as np
        def counting():
            buffer = np.zeros((1, 1, 4), np.float32)
            for n in range(3):
                buffer[:] = n
                yield buffer
        def failing():
            yield 1 / 0
        """,
    )
    assert [s.arrays["x"].max() for s in list(samples(f"{file}:counting"))] == [0, 1, 2]
    with pytest.raises(RecipeError, match=r"feed\.py:8"):
        list(samples(f"{file}:failing"))


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 30)), min_size=1, max_size=40),
    st.fixed_dictionaries({}, optional={"batch": st.integers(1, 5), "length": st.integers(1, 9)}),
)
def test_batches_have_the_profiles_sizes_and_lose_no_row(shapes, sizes):
    rows, given_samples = 0, []
    for batch, length in shapes:
        x = np.arange(rows, rows := rows + batch, dtype=np.float32)[:, None, None]
        arrays = {"x": np.broadcast_to(x, (batch, length, 4))}
        given_samples.append(Sample("", arrays, {"batch": batch, "length": length}))
    batches = [batch["x"] for batch in batched(given_samples, [X], sizes)]
    assert {value for batch in batches for value in batch.flat} == set(range(rows))
    for batch in batches:
        assert sizes.items() <= {"batch": len(batch), "length": batch.shape[1]}.items()
