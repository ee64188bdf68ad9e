"""TensorRT-RTX compiles its kernels when a plan is first run. This keeps them for the next time."""

from __future__ import annotations

import logging
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)
_MOST_FILES = 256


class KernelCache:
    """A file that TensorRT rejects, or that cannot be written, only costs the compile time."""

    def __init__(self, config: Any, path: Path) -> None:
        self.path, self._saved = path, b""
        self._cache = config.create_runtime_cache()
        with suppress(OSError):
            self._saved = path.read_bytes()
            self._cache.deserialize(self._saved)
        config.set_runtime_cache(self._cache)

    def save(self) -> None:
        content = bytes(self._cache.serialize())
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if content != self._saved:
                draft = self.path.with_name(uuid.uuid4().hex)
                draft.write_bytes(content)
                draft.replace(self.path)
                self._saved = content
            self.path.touch()
            newest_first = sorted(self.path.parent.iterdir(), key=lambda f: -f.stat().st_mtime)
            for old in newest_first[_MOST_FILES:]:
                old.unlink()
        except OSError as error:
            logger.warning("the compiled kernels were not kept: %s", error)
