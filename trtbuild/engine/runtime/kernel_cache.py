"""Saves the kernels that TensorRT-RTX compiles on a plan's first run, to reuse them later."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.cache.digests import of_value

logger = logging.getLogger(__name__)
_MAX_FILES = 256


def kernel_cache_path(graph: object, gpu: object, cache: Path) -> Path:
    """Return the file that caches TensorRT-RTX's compiled kernels for an ONNX graph on a GPU.

    `graph` is any value that identifies the graph, such as its hash. All plans of one graph share
    the file, so `Engine` reuses the kernels that were compiled when the build was verified.
    """
    return cache / "kernels" / of_value([graph, gpu])[:32]


class KernelCache:
    """TensorRT-RTX's cache of compiled kernels, stored in a file.

    If the file is missing or damaged, the kernels are just compiled again.
    """

    def __init__(self, config: Any, paths: Sequence[Path]) -> None:
        """Load the cache from the first readable file in `paths`, and attach it to `config`.

        `config` is a TensorRT runtime config. The method `keep` later saves to `paths[0]`.
        """
        self._paths, self._saved = paths, b""
        self._cache = config.create_runtime_cache()
        for path in paths:
            with suppress(OSError):  # The file may be missing, or belong to another user.
                self._saved = path.read_bytes()
                self._cache.deserialize(self._saved)
                break
        config.set_runtime_cache(self._cache)

    def context_of(self, engine: Any) -> Any:
        """Create an execution context with default settings that uses this cache."""
        self._config = engine.create_runtime_config()  # The config must outlive the context.
        self._config.set_runtime_cache(self._cache)
        return engine.create_execution_context(self._config)

    def write(self, path: Path) -> None:
        self._saved = bytes(self._cache.serialize())
        temporary = path.with_name(uuid.uuid4().hex)
        try:
            temporary.write_bytes(self._saved)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def keep(self) -> None:
        """Save the cache if it has changed, and delete the least recently used cache files."""
        if not self._paths:
            return
        path = self._paths[0]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or bytes(self._cache.serialize()) != self._saved:
                self.write(path)
        except OSError as error:
            logger.warning("could not save the compiled kernels: %s", error)
        with suppress(OSError):  # In a shared cache, the files may belong to another user.
            path.touch()
            newest_first = sorted(path.parent.iterdir(), key=lambda f: -f.stat().st_mtime)
            for old in newest_first[_MAX_FILES:]:
                old.unlink()
