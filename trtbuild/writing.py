"""Writes every file that a command leaves outside the cache.

Writing is possible only inside `guarded()`, which records each file that the command reads or
writes, and refuses to replace one of them under any spelling or link. tests/test_writing.py fails
if any other module writes a user's file.
"""

from __future__ import annotations

import errno
import functools
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trtbuild.errors import Key, MachineError, RecipeError
from trtbuild.locks import LONGEST_WAIT_S, locked
from trtbuild.tracking import file_reads
from trtbuild.tracking.installed import is_library

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 1 << 16


class Protected(NamedTuple):
    path: Path
    role: str
    """Completes the sentence "The file is ..."."""
    key: Key = ()


class Copy(NamedTuple):
    """The content of another file."""

    source: Path
    permissions: Callable[[Path], int] | None = None
    """Gives the mode bits that the new file may keep, for one that not everyone may read."""


Content = str | bytes | Copy


@dataclass
class Guard:
    read: file_reads.Recording
    written: list[Path] = field(default_factory=list)
    announced: list[Callable[[], Iterable[Protected]]] = field(default_factory=list)

    def used(self) -> Iterator[Protected]:
        """Yield the files that the command has read or written so far."""
        for path in self.written:
            yield Protected(path, "another output of this command")
        for name in list(self.read):
            if name in self.read.declared or not is_library(name):
                yield Protected(Path(name), "a file that this command reads")

    def protected(self) -> Iterator[Protected]:
        for find in self.announced:
            yield from find()
        yield from self.used()


_guard: ContextVar[Guard] = ContextVar("guard")


@contextmanager
def guarded() -> Iterator[Guard]:
    """Run a command, or one recipe of a command. An outer guard learns what an inner one used."""
    outer = _guard.get(None)
    with file_reads.recording() as read:
        token = _guard.set(guard := Guard(read))
        try:
            yield guard
        finally:
            _guard.reset(token)
            if outer:
                outer.written += guard.written


def protect(find: Callable[[], Iterable[Protected]]) -> None:
    """Announce files that will be read later, or by native code or another process.

    `find` may be slow: it is called once, and only if a file that exists is to be replaced.
    """
    _guard.get().announced.append(functools.cache(lambda: list(find())))


def is_protected(path: Path) -> bool:
    return _first_clash([path], _guard.get().protected()) is not None


def require_replaceable(paths: Iterable[Path], fix: str) -> None:
    """Refuse now, before the work, what `write` or `publish` would refuse after it."""
    paths = list(paths)
    for path in paths:
        if path.is_dir():
            raise RecipeError(f"cannot write {path}, which is a folder", fix=fix)
    refuse_overwriting(paths, _guard.get().protected(), fix)


def refuse_overwriting(paths: Iterable[Path], protected: Iterable[Protected], fix: str) -> None:
    if clash := _first_clash(paths, protected):
        path, other = clash
        raise RecipeError(
            f"writing {path} would overwrite {other.path}, which is {other.role}",
            fix=fix,
            key=other.key,
        )


def require_writable(folder: Path, role: str, fix: str) -> None:
    """Refuse a folder that is full or read-only, or that cannot be created. Nothing is left."""
    with _explaining(f"{role} {folder}", fix):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with file_reads.unrecorded(), tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(bytes(_PROBE_BYTES))
            probe.flush()


def write(path: Path, text: str, fix: str, *, replace: bool = True) -> None:
    """Write one file in place, since it may be a link, a pipe or a mounted file."""
    require_replaceable([path], fix)
    with _explaining(str(path), fix):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if replace else "x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    _guard.get().written.append(path.absolute())


def publish(
    folder: Path, files: Mapping[str, Content], fix: str, *, remove: Sequence[str] = ()
) -> None:
    """Put files into a folder in the order given, all or none. The caller holds its `lock`.

    Each is drafted under another name and then renamed, so no reader sees half a file, and a new
    subfolder appears with its files in it. The files named in `remove` go last.
    """
    require_replaceable((folder / name for name in (*files, *remove)), fix)
    with _explaining(f"the output folder {folder}", fix), _drafts_in(folder, files) as drafts:
        for name, content in files.items():
            _draft(drafts / "new" / name, content)
        _swap_in(
            list(dict.fromkeys(_outermost_new(folder, name) for name in files)), drafts, folder
        )
        for name in remove:
            (folder / name).unlink(missing_ok=True)
    _guard.get().written += [(folder / name).absolute() for name in files]


def lock(path: Path) -> AbstractContextManager[None]:
    """Return the lock by which the commands of all users take turns at one output."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    file = Path(tempfile.gettempdir(), f"trtbuild-output-{name}.lock")
    return locked(file, f"writing {path}", LONGEST_WAIT_S)


def _first_clash(
    paths: Iterable[Path], protected: Iterable[Protected]
) -> tuple[Path, Protected] | None:
    existing = {found: path for path in paths if (found := _identity(path))}
    if not existing:
        return None
    with file_reads.unrecorded():
        for other in protected:
            if (found := _identity(other.path)) in existing:
                return existing[found], other
    return None


def _identity(path: Path) -> tuple[int, int] | None:
    """Return what all spellings of a file and all links to it share, or None if it is no file."""
    with suppress(OSError, ValueError):
        if path.is_file():
            return (status := path.stat()).st_dev, status.st_ino
    return None


@contextmanager
def _explaining(subject: str, fix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        if error.errno in DISK_FULL:
            raise MachineError(
                f"cannot write {subject}, whose disk is full: {reason}",
                fix=f"free some space there, or {fix}",
            ) from error
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            subject += ", which is read-only for this user"
        raise RecipeError(f"cannot write {subject}: {reason}", fix=fix) from error


@contextmanager
def _drafts_in(folder: Path, files: Iterable[str]) -> Iterator[Path]:
    """Yield a private folder, named after the last file, since the lock covers only that output."""
    prefix = f".{Path([*files][-1]).name}.partial-"
    folder.mkdir(parents=True, exist_ok=True)
    with file_reads.unrecorded():
        for left in folder.glob(f"{glob.escape(prefix)}*"):  # by a killed command
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as drafts:
            yield Path(drafts)


def _draft(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        shutil.copyfile(content.source, path)
        if content.permissions:
            path.chmod(path.stat().st_mode & content.permissions(path))


def _outermost_new(folder: Path, name: str) -> Path:
    missing = (each for each in reversed(Path(name).parents) if not (folder / each).exists())
    return next(missing, Path(name))


def _swap_in(names: Sequence[Path], drafts: Path, folder: Path) -> None:
    """An interrupt, or a file that Windows has locked, puts the earlier files back."""
    earlier = {name: drafts / str(index) for index, name in enumerate(names)}
    for name, kept in earlier.items():
        with suppress(OSError):  # there is none, or the file system has no links
            kept.hardlink_to(folder / name)
    try:
        for name in names:
            (drafts / "new" / name).replace(folder / name)
    except BaseException:
        for name, kept in earlier.items():
            if kept.exists() and not (drafts / "new" / name).exists():
                kept.replace(folder / name)
        raise
