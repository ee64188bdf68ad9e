"""Writes all of a command's output files, and keeps them from overwriting its input files.

Writing is possible only inside `guarded()`, which records each file that the command reads or
writes. Replacing such a file is refused, even through another path or a link. Only the cache is
written elsewhere, and tests/test_writing.py fails if any other module writes a user's file.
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
    """A file that the running command must not overwrite."""

    path: Path
    role: str
    """Why the file is protected. It completes the sentence "The file is ..."."""
    key: Key = ()


class Copy(NamedTuple):
    """Stands for a file's content in a call to `publish`, which then copies the file `source`."""

    source: Path
    permissions: Callable[[Path], int] | None = None
    """Returns the mode bits that the copy may keep, for a file that not everyone may read."""


Content = str | bytes | Copy


@dataclass
class Guard:
    """Tracks the files that one command reads and writes, so that it overwrites none of them."""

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
        """Yield the protected files: those passed to `protect`, then those read or written."""
        for find in self.announced:
            yield from find()
        yield from self.used()


_guard: ContextVar[Guard] = ContextVar("guard")


@contextmanager
def guarded() -> Iterator[Guard]:
    """Record the files that are read or written in the block, so that none of them is overwritten.

    A block covers one command, or one of its recipes. Blocks can nest, and the outer one then also
    protects the files that were used in the inner one.
    """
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
    """Forbid overwriting the files that `find` returns, for the rest of the `guarded()` block.

    Use this for input files that are not recorded automatically, because they are read later or by
    native code. `find` may be slow: it is called at most once, and only before a file is replaced.
    """
    _guard.get().announced.append(functools.cache(lambda: list(find())))


def is_protected(path: Path) -> bool:
    return _first_clash([path], _guard.get().protected()) is not None


def require_replaceable(paths: Iterable[Path], fix: str) -> None:
    """Raise an error if an output path is a folder, or a file that the command must not overwrite.

    Call this before slow work, so that the command fails early.
    """
    paths = list(paths)
    for path in paths:
        if path.is_dir():
            raise RecipeError(f"cannot write {path}, which is a folder", fix=fix)
    refuse_overwriting(paths, _guard.get().protected(), fix)


def refuse_overwriting(paths: Iterable[Path], protected: Iterable[Protected], fix: str) -> None:
    """Raise an error if any of `paths` is the same file as one of `protected`."""
    if clash := _first_clash(paths, protected):
        path, other = clash
        raise RecipeError(
            f"writing {path} would overwrite {other.path}, which is {other.role}",
            fix=fix,
            key=other.key,
        )


def require_writable(folder: Path, role: str, fix: str) -> None:
    """Raise an error if a folder is full, read-only or cannot be created. This leaves no files."""
    with _explain_os_errors(f"{role} {folder}", fix):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with file_reads.unrecorded(), tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(bytes(_PROBE_BYTES))
            probe.flush()


def write(path: Path, text: str, fix: str, *, replace: bool = True) -> None:
    """Write a text file, unless that would overwrite a file which the command uses.

    The file is written in place, since renaming a temporary file over it would break a link, a pipe
    or a mounted file. `fix` is the advice to show if writing fails.
    """
    require_replaceable([path], fix)
    with _explain_os_errors(str(path), fix):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if replace else "x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    _guard.get().written.append(path.absolute())


def publish(
    folder: Path, files: Mapping[str, Content], fix: str, *, remove: Sequence[str] = ()
) -> None:
    """Write files into a folder in the given order, all or none. The caller must hold `lock`.

    Each file is written to a staging folder and then renamed, so no reader sees half a file, and a
    new subfolder appears complete. The files named in `remove` are deleted last.
    """
    require_replaceable((folder / name for name in (*files, *remove)), fix)
    with (
        _explain_os_errors(f"the output folder {folder}", fix),
        _staging_folder(folder, files) as staging,
    ):
        for name, content in files.items():
            _write_content(staging / "new" / name, content)
        _swap_in(
            list(dict.fromkeys(_outermost_new(folder, name) for name in files)), staging, folder
        )
        for name in remove:
            (folder / name).unlink(missing_ok=True)
    _guard.get().written += [(folder / name).absolute() for name in files]


def lock(path: Path) -> AbstractContextManager[None]:
    """Return a lock that keeps other trtbuild processes, of any user, from writing to `path`."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    file = Path(tempfile.gettempdir(), f"trtbuild-output-{name}.lock")
    return locked(file, f"writing {path}", LONGEST_WAIT_S)


def _first_clash(
    paths: Iterable[Path], protected: Iterable[Protected]
) -> tuple[Path, Protected] | None:
    """Return the first path that would overwrite a protected file, together with that file."""
    existing = {found: path for path in paths if (found := _identity(path))}
    if not existing:
        return None
    with file_reads.unrecorded():
        for other in protected:
            if (found := _identity(other.path)) in existing:
                return existing[found], other
    return None


def _identity(path: Path) -> tuple[int, int] | None:
    """Return a file's (device, inode), which all links to it share, or None if it is not a file."""
    with suppress(OSError, ValueError):
        if path.is_file():
            return (status := path.stat()).st_dev, status.st_ino
    return None


@contextmanager
def _explain_os_errors(subject: str, fix: str) -> Iterator[None]:
    """Turn an OSError inside the block into a "cannot write `subject`" error with advice."""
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
def _staging_folder(folder: Path, files: Iterable[str]) -> Iterator[Path]:
    """Yield a temporary folder inside `folder`, in which `files` are written before they are moved.

    Folders left by an earlier crash are removed first. The folder is named after the last of
    `files`, which the caller has locked, so a concurrent build's temporary folder is never removed.
    """
    prefix = f".{Path([*files][-1]).name}.partial-"
    folder.mkdir(parents=True, exist_ok=True)
    with file_reads.unrecorded():
        for leftover in folder.glob(f"{glob.escape(prefix)}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as staging:
            yield Path(staging)


def _write_content(path: Path, content: Content) -> None:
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
    """Return the outermost parent folder of the relative path `name` that `folder` lacks.

    If all of its parents exist, return `name` itself.
    """
    missing = (each for each in reversed(Path(name).parents) if not (folder / each).exists())
    return next(missing, Path(name))


def _swap_in(names: Sequence[Path], staging: Path, folder: Path) -> None:
    """Move the staged files into `folder`, and restore the old files if that fails midway.

    It can fail on an interrupt, or on a file that Windows has locked.
    """
    backups = {name: staging / str(index) for index, name in enumerate(names)}
    for name, backup in backups.items():
        with suppress(OSError):  # The file is new, or the file system has no hard links.
            backup.hardlink_to(folder / name)
    try:
        for name in names:
            (staging / "new" / name).replace(folder / name)
    except BaseException:
        for name, backup in backups.items():
            if backup.exists() and not (staging / "new" / name).exists():
                backup.replace(folder / name)
        raise
