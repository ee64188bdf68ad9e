"""Reads .npy and .npz files a few rows at a time, so that a file may be larger than memory."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from trtbuild.data import Array

UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError)


class StoredArray:
    """Reads one .npy array from a stream. It refuses pickled objects."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError("the array holds pickled Python objects")

    def read_all(self) -> Array:
        return self._read(self.shape[::-1]).T if self._by_column else self._read(self.shape)

    def chunks(self, rows: int) -> Iterator[Array]:
        """Yield the array `rows` rows at a time. A short last chunk overlaps the one before it."""
        whole, chunk = self.read_all() if self._by_column else None, None
        for start in range(0, self.shape[0], rows):
            count = min(rows, self.shape[0] - start)
            new = self._read((count, *self.shape[1:])) if whole is None else whole[start:][:count]
            chunk = new if chunk is None or count == rows else np.concatenate([chunk[count:], new])
            yield chunk

    def _read(self, shape: tuple[int, ...]) -> Array:
        size, content = math.prod(shape) * self.dtype.itemsize, bytearray()
        while len(content) < size:  # Read in steps, since a damaged header may claim any size.
            if not (part := self._stream.read(min(size - len(content), 1 << 24))):
                raise EOFError("the file is truncated")
            content += part
        return np.frombuffer(content, self.dtype).reshape(shape)


@contextmanager
def opened(file: Path) -> Iterator[list[StoredArray] | dict[str, StoredArray]]:
    """Open a .npy or .npz file, and yield its arrays: a dict if they have names, or else a list."""
    with ExitStack() as stack:
        stream = stack.enter_context(file.open("rb"))
        if not stream.peek(2).startswith(b"PK"):
            yield [StoredArray(stream)]
            return
        archive = stack.enter_context(zipfile.ZipFile(stream))
        arrays = {
            name.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(name)))
            for name in archive.namelist()
        }
        is_unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
        yield list(arrays.values()) if is_unnamed else arrays
