"""TensorRT-RTX compiles its kernels when a plan is first run. This keeps them for the next time."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.cache.digests import of_value

logger = logging.getLogger(__name__)
_MOST_FILES = 256


def kernels_of(graph: object, gpu: object, cache: Path) -> Path:
    """The plans of one graph share a file, so `Engine` finds what a build's checks compiled."""
    return cache / "kernels" / of_value([graph, gpu])[:32]


class KernelCache:
    """A file that TensorRT rejects, or that cannot be written, only costs the compile time."""

    def __init__(self, config: Any, paths: Sequence[Path]) -> None:
        """The first of `paths` that can be read is used, and the very first is kept up to date."""
        self._paths, self._saved = paths, b""
        self._cache = config.create_runtime_cache()
        for path in paths:
            with suppress(OSError):  # it is absent, or private to another user
                self._saved = path.read_bytes()
                self._cache.deserialize(self._saved)
                break
        config.set_runtime_cache(self._cache)

    def context_of(self, engine: Any) -> Any:
        """An execution context with TensorRT's default settings, and these kernels."""
        self._lent = engine.create_runtime_config()  # it must outlive the context
        self._lent.set_runtime_cache(self._cache)
        return engine.create_execution_context(self._lent)

    def write(self, path: Path) -> None:
        self._saved = bytes(self._cache.serialize())
        draft = path.with_name(uuid.uuid4().hex)
        try:
            draft.write_bytes(self._saved)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def keep(self) -> None:
        if not self._paths:
            return
        path = self._paths[0]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or bytes(self._cache.serialize()) != self._saved:
                self.write(path)
        except OSError as error:
            logger.warning("the compiled kernels were not kept: %s", error)
        with suppress(OSError):  # in a shared cache, these files may be another user's
            path.touch()
            newest_first = sorted(path.parent.iterdir(), key=lambda f: -f.stat().st_mtime)
            for old in newest_first[_MOST_FILES:]:
                old.unlink()
