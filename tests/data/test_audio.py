"""`data.audio`: the pieces of a recording equal the whole file, in each layout."""

import numpy as np
import pytest

from trtbuild.data.readers import Reader
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.media import Audio
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
RATE = 16000


def recording(path, rate, seconds=2.3):
    """Writes two channels that differ, and returns them as one read and one resampling give."""
    time = np.arange(int(seconds * rate)) / rate
    left, right = np.sin(2 * np.pi * 440 * time), np.sin(2 * np.pi * (300 + 400 * time) * time)
    soundfile.write(path, 0.4 * np.stack([left, right], 1), rate)
    return soxr.resample(*soundfile.read(path, dtype="float32"), RATE)


def pieces(path, shape, *others):
    inputs = [TensorSpec(name="x", dtype="float32", shape=shape), *others]
    profile = {"batch": Span(min=1, opt=1, max=4), "time": Span(min=400, opt=800, max=1000)}
    source = Audio(audio=path, sampling_rate=RATE)
    return [arrays for _, arrays in Reader(inputs, [profile], ("data",)).read(source)]


@pytest.mark.parametrize("length", [512, 20000])
@pytest.mark.parametrize(
    ("name", "rate"), [("a.wav", 44100), ("a.flac", 8000), ("a.mp3", 16000), ("a.ogg", 48000)]
)
def test_the_pieces_are_the_whole_recording(tmp_path, capfd, name, rate, length):
    whole = recording(tmp_path / name, rate).mean(1)
    *first, last = (each["x"] for each in pieces(tmp_path, (1, length)))
    assert len(first) == len(whole) // length
    np.testing.assert_allclose(np.concatenate(first), whole[: len(first) * length], atol=1e-5)
    np.testing.assert_allclose(last, whole[-length:], atol=1e-5)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("shape", "arranged"),
    [
        (("time",), lambda both: both.mean(1)),
        (("batch", "time"), lambda both: both.mean(1)),
        (("batch", 1, "time"), lambda both: both.mean(1)[None]),
        (("batch", 2, "time"), lambda both: both.T),
        (("batch", "time", 1), lambda both: both.mean(1)[:, None]),
        ((1, 1000, 2), lambda both: both),
        (("time", 2), lambda both: both),
    ],
)
def test_channels_may_come_first_or_last(tmp_path, shape, arranged):
    whole = recording(tmp_path / "a.wav", 22050, seconds=0.2)
    found = pieces(tmp_path, shape)[1]["x"]
    np.testing.assert_allclose(found, arranged(whole[1000:2000]), atol=1e-5, strict=True)


def test_a_short_recording_is_padded_and_masked(tmp_path):
    whole = recording(tmp_path / "a.wav", RATE, seconds=0.01)
    mask = TensorSpec(name="valid", dtype="bool", shape=("batch", "time"), kind="mask")
    (found,) = pieces(tmp_path, ("batch", "time", 2), mask)
    np.testing.assert_allclose(found["x"], np.pad(whole, [(0, 240), (0, 0)]), atol=1e-5)
    assert found["valid"].tolist() == [True] * 160 + [False] * 240


def test_features_need_a_processor(tmp_path):
    recording(tmp_path / "a.wav", RATE, seconds=0.1)
    with pytest.raises(RecipeError, match="takes features"):
        pieces(tmp_path, ("batch", 80, "time"))


@pytest.mark.parametrize("name", ["memo.m4a", "call.webm", "cut.wav"])
def test_a_file_that_cannot_be_decoded_is_named(tmp_path, name):
    recording(tmp_path / "a.wav", RATE, seconds=0.1)
    (tmp_path / name).write_bytes(b"RIFF" + bytes(20))
    with pytest.raises(RecipeError, match=name):
        pieces(tmp_path, ("batch", "time"))
