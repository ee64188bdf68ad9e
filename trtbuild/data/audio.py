"""Sound files as samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import Array, Arrays, files, processors
from trtbuild.data.feed import Feed, Labelled
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable, require
from trtbuild.recipe import usercode
from trtbuild.recipe.media import Audio
from trtbuild.records.graph import TensorSpec

_LONGEST_PIECE = 30  # seconds, where the input's size does not tell


def read(source: Audio, feed: Feed) -> Labelled:
    """A recording that is longer than the plan takes gives several samples, one after another."""
    require("audio", "soundfile", "soxr")
    spec, key = feed.main("audio", ranks=(1, 2, 3)), feed.key
    if "float" not in spec.dtype and spec.dtype != "int16":
        raise RecipeError(f"sound is floats or int16, and the model takes {spec}", key=key)
    found = files.of("audio", source.audio, (*key, "audio"))
    processor = processors.for_audio(source, key)
    rate = _sampling_rate(source, processor, key)
    is_waveform = not processor or (
        processor.model_input_names[0] == "input_values"
        and (getattr(processor, "feature_size", 1) == 1 and not hasattr(processor, "num_mel_bins"))
    )
    longest = feed.longest(spec.shape[-1]) if is_waveform else getattr(processor, "n_samples", None)
    channels = 2 if is_waveform and spec.shape[1:-1] == (2,) else 1
    for file in found:
        for start, sound in _pieces(file, rate, longest or _LONGEST_PIECE * rate, channels, key):
            label = f"{file} from {start:g} s" if start else str(file)
            if processor:
                with usercode.blaming_user(f"processing {label}", key):
                    batch = processor(sound.squeeze(), sampling_rate=rate, return_tensors="np")
                made = processors.one_sample(batch)
                sound = made[processor.model_input_names[0]]
            elif spec.dtype == "int16":
                sound = (sound * (1 << 15)).round().clip(-(1 << 15), (1 << 15) - 1)
            yield label, _sized(sound, spec, feed, is_waveform=is_waveform)


def _sampling_rate(source: Audio, processor: Any, key: Key) -> int:
    rate = getattr(processor, "sampling_rate", None) or source.sampling_rate
    if not rate:
        raise RecipeError(
            "nothing says at which rate the model takes its sound",
            fix="add `sampling_rate: 16000` for the bare waveform, or name a `processor`",
            key=key,
        )
    if source.sampling_rate not in (None, rate):
        raise RecipeError(
            f"the processor works at {rate} Hz, not {source.sampling_rate}",
            fix="remove `sampling_rate`: each file is resampled from its own",
            key=(*key, "sampling_rate"),
        )
    return int(rate)


def _pieces(
    file: Path, rate: int, length: int, channels: int, key: Key
) -> Iterator[tuple[float, Array]]:
    """Each as [channels, samples], with its start in seconds. A short remainder is dropped."""
    import soundfile
    import soxr

    try:
        with file.open("rb") as raw, soundfile.SoundFile(raw) as stream:
            own, start = stream.samplerate, 0
            frames = math.ceil(length * own / rate)
            while len(block := stream.read(frames, "float32", always_2d=True)):
                if block.shape[1] != channels:
                    block = block.mean(1, keepdims=True).repeat(channels, 1)
                if not start or 2 * len(block) >= frames:
                    yield start / own, soxr.resample(block, own, rate)[:length].T
                start += frames
        if not start:
            raise ValueError("it holds no sound")
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        reason = getattr(error, "error_string", None) or first_line(error)
        raise RecipeError(
            f"{file} cannot be read as sound: {reason}",
            fix=fix_for_unreadable(file) or "convert it to WAV or FLAC",
            key=key,
        ) from error


def _sized(values: Array, spec: TensorSpec, feed: Feed, *, is_waveform: bool) -> Arrays:
    """Cut or padded along time to a size that the plan takes."""
    rank = max(len(spec.shape) - 1, 1)
    values = values.reshape([-1, values.shape[-1]][-rank:]) if is_waveform else values
    named = (axis for axis in range(-rank, 0) if isinstance(spec.shape[axis], str))
    axis = -1 if is_waveform else next(named, -1)
    length = values.shape[axis]
    size = (
        feed.room_for(spec.shape[axis], length)
        if is_waveform or isinstance(spec.shape[axis], str)
        else length
    )
    visible = np.arange(size) < length
    along_time = np.moveaxis(values, axis, -1).take(np.arange(size), -1, mode="clip") * visible
    return feed.completed(spec, {spec.name: np.moveaxis(along_time, -1, axis)}, visible)
