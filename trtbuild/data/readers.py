"""Reads samples from files and generators, one at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import Array, Arrays, files, npy_files
from trtbuild.data.feed import Feed, Labelled, is_batch
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable, listed
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.images import Images
from trtbuild.recipe.schema.media import Audio, Media, Text
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode


@dataclass(frozen=True)
class Reader:
    """Reads samples for a model's inputs from array files, media files or a Python generator."""

    inputs: Sequence[TensorSpec]
    profiles: Sequence[Profile]
    key: Key

    def read(self, source: str | Media) -> Labelled:
        """Yield each sample, with a label that says where the sample came from."""
        if isinstance(source, Media):
            from trtbuild.data import audio, images, text

            feed = Feed(self.inputs, self.profiles, self.key)
            match source:
                case Images():
                    yield from images.read(source, feed)
                case Text():
                    yield from text.read(source, feed)
                case Audio():
                    yield from audio.read(source, feed)
        elif is_reference(source):
            yield from self._from_generator(source)
        else:
            found = files.of_source(source, self.key)
            for file in found:
                yield from self._from_file(file, is_alone=len(found) == 1)

    @staticmethod
    def fix_for_empty(source: str | Media) -> str | None:
        """Return advice to show when a data file, folder or generator gives no samples."""
        if isinstance(source, str) and is_reference(source):
            return "make the generator yield at least one sample"
        expected_kind = files.kind_of(source)
        if Path(str(source)).is_file():
            return "it is empty; write or copy it again"
        for kind in (each for each in files.KINDS if each != expected_kind):
            if files.of(kind, Path(str(source)), ()):
                path = json.dumps(str(source))
                written = path if kind == "arrays" else f"{{{kind}: {path}}}"
                return f"for {kind}, write `{written}`"
        if expected_kind == "images":
            return "put images there, such as .jpg or .png files"
        return f"put files there that end in one of: {listed(files.SUFFIXES[expected_kind])}"

    def _from_file(self, file: Path, *, is_alone: bool) -> Labelled:
        try:
            with npy_files.opened(file) as found:
                arrays = self._named(found, str(file))
                rows = self._rows_per_sample({n: a.shape for n, a in arrays.items()}, is_alone)
                if rows is None:
                    yield str(file), {name: array.read_all() for name, array in arrays.items()}
                    return
                chunks = zip(*(array.chunks(rows) for array in arrays.values()), strict=True)
                for index, chunk in enumerate(chunks):
                    named = dict(zip(arrays, chunk, strict=True))
                    for spec in self.inputs:
                        if named[spec.name].ndim > len(spec.shape):
                            named[spec.name] = named[spec.name][0, ...]
                    yield f"row {index * rows} of {file}", named
        except npy_files.UNREADABLE as error:
            raise RecipeError(
                f"{file} is not a .npy or .npz file of plain arrays: {first_line(error)}",
                fix=fix_for_unreadable(file),
                key=self.key,
            ) from error

    def _rows_per_sample(self, shapes: Mapping[str, tuple[int, ...]], is_alone: bool) -> int | None:
        """Return how many rows of an array file form one sample, or None if the whole file is one.

        `shapes` has the shapes of the file's arrays. `is_alone` says that it is the only sample
        file.
        """
        pairs = [(shapes.get(spec.name, ()), spec.shape) for spec in self.inputs]
        counts = {found[:1] for found, _ in pairs} | {each[:1] for each in shapes.values()}
        if len(counts) > 1 or counts <= {(), (0,)}:
            return None
        count, extra = pairs[0][0][0], {len(found) - len(wanted) for found, wanted in pairs}
        if extra == {1} and is_alone and count > 1:
            return 1
        if extra != {0} or len(leading := {wanted[0] for _, wanted in pairs}) > 1:
            return None
        if isinstance(size := leading.pop(), int):
            return size if 0 < size < count and count % size == 0 else None
        spans = [profile[size] for profile in self.profiles if size and size in profile]
        fewest = max(1, min((span.min for span in spans), default=1))
        most = max((span.max for span in spans), default=count)
        if is_batch(size) and count > fewest and (is_alone or count > most):
            return fewest
        return most if count > most else None

    def _from_generator(self, reference: str) -> Labelled:
        for index, item in enumerate(generated_by(reference, self.key)):
            label = f"sample {index} of {reference}"
            yield label, dict(self._named(item, label))

    def _named(self, item: Any, label: str) -> Mapping[str, Any]:
        if isinstance(item, Mapping):
            return item
        names = [spec.name for spec in self.inputs]
        if len(item) != len(names):
            raise RecipeError(
                f"{label} holds {len(item)} unnamed array(s), but the model has "
                f"{len(names)} input(s)",
                fix=f"give each array its input's name: {', '.join(names)}",
                key=self.key,
            )
        return dict(zip(names, item, strict=True))


def generated_by(reference: str, key: Key) -> Iterator[Arrays | list[Array]]:
    """Import the user's generator `file.py:function`, and yield its samples as numpy arrays."""
    with (
        usercode.imported(reference, key) as generator,
        usercode.blaming_user(f"reading samples from {reference}", key),
    ):
        for item in generator() if callable(generator) else generator:
            if isinstance(item, Mapping):
                yield {name: _copied(value) for name, value in item.items()}
            else:
                yield list(map(_copied, item if isinstance(item, tuple | list) else [item]))


def _copied(value: Any) -> Any:
    """Copy an array or a torch tensor to numpy, since a generator may reuse its buffer."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).copy()
