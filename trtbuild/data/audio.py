"""Decodes and resamples audio files into samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import Array, Arrays, files, processors
from trtbuild.data.feed import Feed, Labelled, is_batch
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable, require
from trtbuild.recipe.schema.media import Audio
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode

_DEFAULT_CHUNK_SECONDS = 30  # Audio is split to this length if the input's shape sets no limit.
_MOST_CHANNELS = 16  # A longer axis holds features, such as mel bands.
_INT16_SCALE = 1 << 15


@dataclass(frozen=True)
class _WaveformLayout:
    """Describes the time axis and the channels of a waveform input."""

    time: int
    """The time axis, counted from the end."""
    channels: int
    rank: int
    """The rank of one sample, without the batch axis."""

    @classmethod
    def of(cls, spec: TensorSpec, feed: Feed) -> _WaveformLayout:
        shape = spec.shape
        if len(shape) == 1:
            return cls(-1, 1, 1)
        before, last = (feed.longest(size) or np.inf for size in shape[-2:])
        if len(shape) == 2:
            is_unbatched = last <= 2 < before and not is_batch(shape[0])
            return cls(-2, int(last), 2) if is_unbatched else cls(-1, 1, 1)
        if min(before, last) > _MOST_CHANNELS:
            raise RecipeError(
                f"the input {spec} takes features and not a raw waveform, since it has no channel "
                f"axis of size {_MOST_CHANNELS} or less",
                fix="set `processor` to the model's feature extractor, or write a Python generator",
                key=feed.key,
            )
        time, channels = (-2, shape[-1]) if last < before else (-1, shape[-2])
        return cls(time, feed.room_for(channels, 1), 2)

    def arranged(self, waveform: Array) -> Array:
        """Rearrange a [channels, time] waveform to the input's layout, with no batch axis."""
        return waveform[0] if self.rank == 1 else np.moveaxis(waveform, -1, self.time)


def read(source: Audio, feed: Feed) -> Labelled:
    """Yield each audio file as a sample, split into several if it is too long for the plan."""
    require("audio", "soundfile", "soxr")
    spec, key = feed.main("audio", ranks=(1, 2, 3)), feed.key
    if "float" not in spec.dtype and spec.dtype != "int16":
        raise RecipeError(
            f"audio needs a float or int16 input, but the model takes {spec}", key=key
        )
    found = files.of("audio", source.audio, (*key, "audio"))
    processor = processors.for_audio(source, key)
    rate = _sampling_rate(source, processor, key)
    layout = _WaveformLayout.of(spec, feed) if _takes_a_waveform(processor) else None
    if layout:
        longest, channels = feed.longest(spec.shape[layout.time]), layout.channels
    else:
        longest, channels = getattr(processor, "n_samples", None), 1
    axis = layout.time if layout else _feature_time_axis(spec)
    for file in found:
        blocks = _decoded(file, rate, channels, key)
        for start, values in _chunks(blocks, longest or _DEFAULT_CHUNK_SECONDS * rate):
            label = f"{file} from {start / rate:g} s" if start else str(file)
            if processor:
                with usercode.blaming_user(f"processing {label}", key):
                    audio = values[0] if channels == 1 else values
                    batch = processor(audio, sampling_rate=rate, return_tensors="np")
                values = processors.one_sample(batch)[processor.model_input_names[0]]
            elif spec.dtype == "int16":
                values = (values * _INT16_SCALE).round().clip(-_INT16_SCALE, _INT16_SCALE - 1)
            if layout:
                values = layout.arranged(values.reshape(channels, -1))
            yield label, _sized(values, axis, spec, feed)


def _takes_a_waveform(processor: Any) -> bool:
    return not processor or (
        processor.model_input_names[0] == "input_values" and not hasattr(processor, "num_mel_bins")
    )


def _sampling_rate(source: Audio, processor: Any, key: Key) -> int:
    rate = getattr(processor, "sampling_rate", None) or source.sampling_rate
    if not rate:
        raise RecipeError(
            "the sampling rate that the model expects is unknown",
            fix="add `sampling_rate: 16000` for a raw waveform, or name a `processor`",
            key=key,
        )
    if source.sampling_rate not in (None, rate):
        raise RecipeError(
            f"the processor works at {rate} Hz, not {source.sampling_rate} Hz as `sampling_rate` "
            "says",
            fix="remove `sampling_rate`: each file is resampled to the processor's rate",
            key=(*key, "sampling_rate"),
        )
    return int(rate)


def _decoded(file: Path, rate: int, channels: int, key: Key) -> Iterator[Array]:
    """Yield an audio file resampled to `rate`, in [time, channels] blocks of about a second."""
    import soundfile
    import soxr

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Claim not to be seekable, so that soundfile does not seek after each read.

            Each seek would reset the MP3 decoder.
            """
            return False

    try:
        with file.open("rb") as raw, Stream(raw) as stream:
            resampler = soxr.ResampleStream(stream.samplerate, rate, channels)
            second, is_empty = min(stream.samplerate, 1 << 18), True
            while len(block := stream.read(second, "float32", always_2d=True)):
                if block.shape[1] != channels:
                    block = block.mean(1, keepdims=True).repeat(channels, 1)
                is_empty = False
                yield resampler.resample_chunk(block)
            yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)
        if is_empty:
            raise ValueError("the file holds no audio")
    except (OSError, ValueError, TypeError, soundfile.SoundFileError) as error:
        reason = getattr(error, "error_string", None) or first_line(error)
        raise RecipeError(
            f"{file} cannot be read as audio: {reason}",
            fix=fix_for_unreadable(file) or "convert it to WAV or FLAC",
            key=key,
        ) from error


def _chunks(blocks: Iterable[Array], length: int) -> Iterator[tuple[int, Array]]:
    """Regroup audio blocks into chunks, and yield (start index, [channels, length] values).

    The last chunk overlaps the one before, so that no audio is dropped or padded. A recording
    shorter than `length` is one chunk.
    """
    waiting: list[Array] = []
    previous: list[Array] = []
    start = count = 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        if count >= length:
            joined, used = np.concatenate(waiting), count - count % length
            for offset in range(0, used, length):
                previous = [joined[offset : offset + length]]
                yield start + offset, previous[0].T
            waiting, start, count = [joined[used:]], start + used, count - used
    if count:
        yield max(start + count - length, 0), np.concatenate(previous + waiting)[-length:].T


def _feature_time_axis(spec: TensorSpec) -> int | None:
    """Return the time axis of an audio feature input, counted from the end, or None.

    The first dynamic axis after the batch axis is assumed to be time.
    """
    axes = range(-max(len(spec.shape) - 1, 1), 0)
    return next((axis for axis in axes if isinstance(spec.shape[axis], str)), None)


def _sized(values: Array, axis: int | None, spec: TensorSpec, feed: Feed) -> Arrays:
    """Crop or pad the time axis of audio `values` to a size that the plan accepts.

    Returns an array for every model input, including any masks and lengths that go with the audio.
    """
    if axis is None:
        return feed.completed(spec, {spec.name: values}, np.ones(values.shape[-1], bool))
    length = values.shape[axis]
    size = feed.room_for(spec.shape[axis], length)
    padding = [(0, 0)] * values.ndim
    padding[axis] = (0, max(size - length, 0))
    values = np.pad(values, padding).take(np.arange(size), axis)
    return feed.completed(spec, {spec.name: values}, np.arange(size) < length, axis)
