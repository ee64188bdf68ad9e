"""Stores the results of stages in the cache folder.

An entry is a folder that never changes once its index is written. A process holds a lock file
inside each entry that it uses, and a locked entry is never removed. So builds can share the cache,
and the next build cleans up whatever a killed build left behind.
"""

from __future__ import annotations

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from trtbuild import progress
from trtbuild.cache import digests
from trtbuild.cache.folder_labels import FolderLabels
from trtbuild.cache.folders import private_folder
from trtbuild.errors import RecipeError
from trtbuild.recipe import secrets
from trtbuild.recipe.schema.fields import Bytes
from trtbuild.records import Record
from trtbuild.records.manifest import File
from trtbuild.tracking import file_reads

R = TypeVar("R", bound=Record)
Validator = Callable[[Path], str]
"""Computes a value from an entry's folder. The entry is reused only if the value is unchanged."""
DEFAULT_LIMIT = "20GiB"
_INDEX = "index.json"
# Only folders that match are ever removed, since `--cache-dir` may hold other files too.
_ENTRY_PATTERN = "*-" + "[0-9a-f]" * 12
logger = logging.getLogger(__name__)


class _Index(Record):
    format: int = 1
    record: dict[str, Any]
    files: dict[str, File]
    sources: dict[str, str]
    witness: str = ""
    """What the stage's `Validator` returned when the entry was made."""


@dataclass(frozen=True)
class Entry(Generic[R]):
    """A stage's cached result: a record, and a folder of files."""

    folder: Path
    record: R
    files: dict[str, File]
    sources: dict[str, str]
    """The hash of each source file that was read to make the entry."""

    @property
    def digest(self) -> str:
        """Return a hash of the entry's content, for use in the cache keys of later stages."""
        return digests.of_value([self.record.model_dump(), self.files])


class Cache(ExitStack):
    """Stores and looks up the results of stages. Threads may share one instance.

    No process evicts the cache entries that this instance has used until it is closed.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, force: bool = False
    ) -> None:
        super().__init__()
        self.folder = private_folder(folder)
        self.places = FolderLabels(self.folder)
        self.digests = digests.Digests(self.folder / "digests")
        self.force = force
        self.limit = _size_limit()
        self._entries = self.folder / "entries"
        self._housekeeping = FileLock(self.folder / "housekeeping.lock")
        self._has_grown = False
        self._made: set[Path] = set()
        self._held: set[Path] = set()
        self._named: set[Path] = set()
        self.callback(self._trim)

    def declare(self, paths: Iterable[Path]) -> None:
        """Track the files under these paths: editing one invalidates any stage that read it."""
        self._named.update(paths)

    def stage(
        self,
        name: str,
        key: Any,
        kind: type[R],
        make: Callable[[Path], R],
        validator: Validator = lambda folder: "",
    ) -> Entry[R]:
        """Return the cached entry for `key`, or call `make(folder)` if none is up to date."""
        label = _label(name, key)
        # A second build of the same thing waits for the first. The keys of one stage share 256 lock
        # files, and no two stages share any, since one stage may run inside another.
        with _locked(self.folder / "locks" / f"{name}-{label[-2:]}.lock"):
            if entry := self.find(name, key, kind, validator):
                if entry.folder not in self._made:
                    logger.info("the %s stage is unchanged, and comes from the cache", name)
                return entry
            return self._make(label, make, validator)

    def find(
        self, name: str, key: Any, kind: type[R], validator: Validator = lambda folder: ""
    ) -> Entry[R] | None:
        """Return an up-to-date cache entry for `key`, or None.

        If the cache was opened with `force`, only entries that this instance has made count.
        """
        for folder in self._entries.glob(f"{_label(name, key)}-*"):
            is_usable = not self.force or folder in self._made
            if is_usable and (entry := self._reuse(folder, kind, validator)):
                for path in entry.sources:
                    file_reads.note(path)
                return entry
        return None

    def once(self, make: Callable[[Path], R]) -> Entry[R]:
        """Call `make(folder)`, and return the result as an entry that no later command reuses."""
        return self._make("once", make, None)

    def sources_among(self, read: file_reads.Recording) -> dict[str, str]:
        """Return the hashes of those files in `read` that must invalidate a stage if they change.

        These are the files that the recipe names, or that a model loader or user code depends on.
        """
        paths = [path for path in read if self._is_source(Path(path), path in read.declared)]
        return {path: digest for path in paths if (digest := self.digests.of(Path(path)))}

    @property
    def failures(self) -> Path:
        """The folder that keeps the smallest graphs on which TensorRT has failed."""
        return self.folder / "failures"

    def scratch(self, label: str = "scratch") -> Path:
        """Return a new folder that is deleted when the cache closes, unless it holds a result."""
        folder = self._entries / f"{label}-{uuid.uuid4().hex[:12]}"
        self._has_grown = True
        with self._housekeeping:
            folder.mkdir()
            self._hold(folder)
        return folder

    def _reuse(self, folder: Path, kind: type[R], validator: Validator) -> Entry[R] | None:
        """Return the cache entry in `folder`, or None if its files or their inputs have changed."""
        try:
            with file_reads.unrecorded(), self._housekeeping:
                index = _Index.model_validate_json((folder / _INDEX).read_bytes())
                self._hold(folder)
            expected = index.sources | {str(folder / n): f.sha256 for n, f in index.files.items()}
            with file_reads.unrecorded():
                if any(self.digests.of(Path(path)) != sha for path, sha in expected.items()):
                    return None
            (folder / _INDEX).touch()
            entry = Entry(folder, kind.model_validate(index.record), index.files, index.sources)
        except (OSError, ValidationError):  # A damaged entry counts as a cache miss.
            return None
        return entry if validator(folder) == index.witness else None

    def _make(self, label: str, make: Callable[[Path], R], validator: Validator | None) -> Entry[R]:
        superseded = list(self._entries.glob(f"{label}-*/{_INDEX}")) if self.force else []
        self._made.add(folder := self.scratch(label))
        with file_reads.recording() as stamps:
            record = make(folder)
        sources = self.sources_among(stamps)
        files = {
            name: File(name=name, sha256=digest, bytes=file.stat().st_size)
            for file in sorted(folder.rglob("*"))
            if file.is_file() and file.suffix != ".lock" and (digest := self.digests.of(file))
            for name in [file.relative_to(folder).as_posix()]
        }
        # Do not index the result if a source changed meanwhile, since it may mix two versions.
        if validator and all(stamps[path] in (None, file_reads.stamp(path)) for path in sources):
            stored = record.model_dump(mode="json")
            index = _Index(record=stored, files=files, sources=sources, witness=validator(folder))
            (folder / _INDEX).write_text(secrets.hidden(index.model_dump_json()), encoding="utf-8")
        for old in superseded:
            old.unlink(missing_ok=True)
        return Entry(folder, record, files, sources)

    def _is_source(self, path: Path, is_declared: bool) -> bool:
        places = {path, *path.parents}
        if places & self._held:  # The key already covers an earlier stage's files.
            return False
        return is_declared or (bool(places & self._named) and path.is_file())

    def _hold(self, folder: Path) -> None:
        self._held.add(folder)
        lock = folder / f"{uuid.uuid4().hex}.lock"
        self.callback(lock.unlink, missing_ok=True)
        self.enter_context(FileLock(lock, thread_local=False))  # It outlives a background task.

    def _trim(self) -> None:
        """Remove unfinished entries, and the least recently used entries over the size limit."""
        if not self._has_grown:  # Nothing was added, so skip the slow scan of every entry.
            return
        with suppress(OSError), file_reads.unrecorded(), self._housekeeping:
            total, removed = 0, False
            for folder in sorted(self._entries.glob(_ENTRY_PATTERN), key=_last_use, reverse=True):
                finished = (folder / _INDEX).exists()
                total += sum(file.stat().st_size for file in folder.rglob("*")) if finished else 0
                if (total > self.limit or not finished) and not _is_held(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    removed = True
            if removed:
                self.digests.forget_missing()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock file inside the block. While waiting, report progress and allow cancellation."""
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            progress.step("waiting for another build that shares the cache")
    try:
        yield
    finally:
        lock.release()


def _label(name: str, key: Any) -> str:
    with file_reads.unrecorded():
        software = digests.of_software()
    return f"{name}-{digests.of_value([key, software])[:32]}"


def _size_limit() -> int:
    text = os.environ.get("TRTBUILD_CACHE_SIZE", DEFAULT_LIMIT)
    try:
        return TypeAdapter(Bytes).validate_python(text)
    except ValidationError:
        raise RecipeError(
            f"TRTBUILD_CACHE_SIZE is `{text}`, which is not a valid size",
            fix="write it like `20GiB`",
        ) from None


def _last_use(folder: Path) -> int:
    return (file_reads.stamp(folder / _INDEX) or (0, 0))[1]


def _is_held(folder: Path) -> bool:
    try:
        for lock in folder.glob("*.lock"):
            with FileLock(lock, timeout=0):
                pass
    except Timeout:
        return True
    return False
