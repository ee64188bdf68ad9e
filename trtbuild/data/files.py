"""Finds the files of one kind in a folder of samples."""

from __future__ import annotations

from pathlib import Path

from trtbuild.errors import Key, RecipeError

SUFFIXES = {
    "arrays": ".npy .npz".split(),
    "images": ".bmp .gif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split(),
    # libsndfile reads none of the last three. They are listed so as to be refused, not passed over.
    "audio": ".aif .aiff .au .caf .flac .mp3 .oga .ogg .opus .wav .aac .m4a .wma".split(),
    "text": ".tsv .txt".split(),
}


def of(kind: str, path: Path, key: Key) -> list[Path]:
    """The file itself, or those in the folder and its subfolders that are not hidden, by name."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise RecipeError(f"there is no file or folder {path}", key=key)
    return sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in SUFFIXES[kind]
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not file.is_dir()
    )
