"""Finds the array, image, audio or text files in a folder of samples."""

from __future__ import annotations

from collections import deque
from pathlib import Path

from trtbuild.errors import Key, RecipeError
from trtbuild.recipe.schema.media import Media

KINDS = ("arrays", "images", "audio", "text")
SUFFIXES = {
    "arrays": ".npy .npz".split(),
    "audio": """.wav .flac .mp3 .ogg .opus
        .aif .aifc .aiff .au .caf .mp2 .oga .rf64 .snd .sph .w64""".split(),
    "text": ".txt .csv .tsv .jsonl .ndjson".split(),
}
"""The file suffixes of each kind, the most common first. Pillow supplies those of images."""
UNREADABLE = {
    "arrays": [],
    "audio": ".3ga .aac .ac3 .amr .ape .m4a .m4b .mka .weba .webm .wma .wv".split(),
    "text": ".arrow .gz .ods .parquet .xls .xlsx .zst".split(),
}
"""Suffixes of unsupported sample formats. Such files cause an error and are not skipped."""


def kind_of(source: str | Media) -> str:
    """Return which of `KINDS` a recipe's `data` names."""
    return type(source).__name__.lower() if isinstance(source, Media) else "arrays"


def of_source(source: str | Media, key: Key) -> list[Path]:
    """Return the sample files that a recipe's `data` names.

    If the top folder has arrays, its subfolders are skipped, since they may hold expected outputs.
    """
    kind, path = kind_of(source), Path(str(source))
    found = of(kind, path, key)
    if kind == "arrays":
        return [file for file in found if file.parent == path] or found
    return found


def of(kind: str, path: Path, key: Key) -> list[Path]:
    """Return the files of `kind`, such as "images", under a folder, or `[path]` for a file."""
    if path.is_file():
        return [path]
    if kind == "images":
        # The import loads all of Pillow's formats.
        from trtbuild.data.image_files import is_an_image

        return list(filter(is_an_image, walk(path, key)))
    suffixes = {*SUFFIXES[kind], *UNREADABLE[kind]}
    return [file for file in walk(path, key) if file.suffix.lower() in suffixes]


def walk(folder: Path, key: Key) -> list[Path]:
    """Return every file below a folder, sorted by path. Hidden files and folders are skipped.

    Linked folders are followed. A folder that several links reach is listed once, and a link back
    to a folder above is skipped, so a loop of links ends.
    """
    if not folder.is_dir():
        raise RecipeError(f"there is no file or folder {folder}", key=key)
    found: list[Path] = []
    seen, waiting = set(folder.resolve().parents), deque([folder])
    while waiting:
        current = waiting.popleft()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        for entry in _entries(current, key):
            if entry.is_dir():
                waiting.append(entry)
            elif entry.suffix or entry.exists():
                found.append(entry)
            else:  # This is a broken link, for example to a drive that is not mounted.
                raise RecipeError(
                    f"{entry} is a link to {entry.readlink()}, which does not exist",
                    fix="restore what it points to, or remove the link",
                    key=key,
                )
    return sorted(found)


def _entries(folder: Path, key: Key) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise RecipeError(f"{folder} cannot be listed: {error.strerror}", key=key) from error
