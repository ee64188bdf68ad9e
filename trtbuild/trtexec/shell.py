"""Finds a trtexec command in pasted text: sh, cmd, PowerShell or a log. Nothing is executed.

This does not use shlex, which removes the backslashes from Windows paths.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trtbuild.errors import RecipeError

MAX_CHARACTERS = 1 << 20
_TOKEN = re.compile(
    r"""
      (?P<space>[\\^`][ \t]*\n | (?<!\S)[\\^`](?!\S) | \n(?=[ \t]*--\w) | [^\S\n]+)
    | (?P<comment>(?<!\S)\#[^\n]*)
    | (?P<redirect>(?:(?<!\S)[\d*&])?(?:>>?|<)&?[ \t]*(?:"[^"\n]*"|'[^'\n]*'|[^\s;|&]*))
    | (?P<end>[\n;|&])
    | '(?P<single>[^']*)' | \u2018(?P<typeset>[^\u2018\u2019]*)\u2019
    | ["\u201c](?P<double>(?:\\.|[^"\\\u201c\u201d])*)["\u201d]
    | \\(?P<escaped>['" *$()&;])
    | (?P<text>\$\([^()\n]*\) | \$\{\{[^{}\n]*\}\} | [\w./:=,+-]+ | .)
    """,
    re.VERBOSE | re.DOTALL,
)
_LOG_LINE = re.compile(r"&&&& (?:RUNNING|PASSED|FAILED) [^#\n]{0,200}# *(.*)")
_PROGRAM = re.compile(r"(?!-)(.*[/\\])?[^/\\=]{0,40}(trtexec|tensorrt_rtx)[^/\\=]*", re.I)
_WORKING_FOLDER = re.compile(r"^(\$PWD|\$\{PWD\}|\$\(pwd\)|`pwd`|%cd%)", re.I)


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    """The arguments that follow the program's name."""
    is_rtx: bool = False
    mounts: tuple[tuple[str, str], ...] = ()
    """The volumes of a `docker run` command, as (container folder, host folder) pairs."""

    def on_host(self, path: str) -> str:
        """Translate a path in a Docker container to the host's path, using the volume mounts."""
        for inside, outside in sorted(self.mounts, reverse=True):
            if path.startswith(f"{inside}/"):
                return outside + path.removeprefix(inside)
        return path


def find_command(text: str) -> Command:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    text = "\n".join(_LOG_LINE.findall(text)) or text
    if len(text) > MAX_CHARACTERS:
        raise RecipeError("the text is longer than 1 MiB, too long for a trtexec command")
    found = list(dict.fromkeys(_commands(text, nested=True)))
    building = [each for each in found if any(w.startswith("--onnx") for w in each.words)]
    if len(building or found) == 1:
        return (building or found)[0]
    raise RecipeError(
        f"the text holds {len(building or found) or 'no'} trtexec commands",
        fix="pass exactly one, such as: trtexec --onnx=model.onnx --fp16",
    )


def _commands(text: str, *, nested: bool) -> Iterator[Command]:
    for words in _statements(text):
        if (start := _first_flag(words)) is not None:
            is_rtx = start > 0 and re.search(r"tensorrt_rtx[^/\\]*$", words[start - 1])
            yield Command(tuple(words[start:]), bool(is_rtx), tuple(_mounts(words[:start])))
        elif nested and (script := next((w for w in words if " --onnx=" in w), None)):
            # The command is quoted inside another one, as in `sh -c`.
            for inner in _commands(script, nested=False):
                yield Command(inner.words, inner.is_rtx, tuple(_mounts(words)))


def _statements(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    pieces: list[str] = []
    for token in _TOKEN.finditer(f"{text}\n\n"):
        kind = token.lastgroup or ""
        if kind not in ("space", "comment", "redirect", "end"):
            piece = token[kind]
            pieces.append(re.sub(r'\\(?:(["$])|\n)', r"\1", piece) if kind == "double" else piece)
            continue
        if pieces:  # Word processors turn two hyphens into a dash.
            words.append(re.sub("^-?[\u2013\u2014]-?", "--", "".join(pieces)))
            pieces = []
        if kind == "end" and words:
            yield words
            words = []


def _first_flag(words: list[str]) -> int | None:
    """Return the index of trtexec's first argument in a shell command, or None if it has none.

    The trtexec executable may have another name, or be missing from the pasted text.
    """
    model = next((i for i, word in enumerate(words) if word.startswith("--onnx=")), len(words))
    for index in reversed(range(min(model, len(words) - 1))):
        if words[index + 1].startswith("-") and _PROGRAM.fullmatch(words[index]):
            return index + 1
    if model == len(words):
        return 0 if words[0].startswith("--") else None
    return next((i for i in range(model, 0, -1) if not words[i - 1].startswith("--")), 0)


def _mounts(words: list[str]) -> Iterator[tuple[str, str]]:
    for before, word in zip(["", *words], words, strict=False):
        is_volume = before in ("-v", "--volume") or word.startswith("--volume=")
        match = is_volume and re.fullmatch(r"(?:--volume=)?(.+):(/[^:]*)(:[\w,]+)?", word)
        if match:
            yield match[2].rstrip("/"), _WORKING_FOLDER.sub(".", match[1]).rstrip("/")
