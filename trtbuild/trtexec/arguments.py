"""Parses the words of a trtexec command into flags, following trtexec's grammar."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from trtbuild.errors import RecipeError
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.trtexec import flags
from trtbuild.trtexec.shell import Command

_MAX_REFUSALS = 20


@dataclass
class TrtexecArguments:
    """The parsed flags of a trtexec command, and the draft recipe that they are translated into."""

    command: Command
    folder: Path
    """The folder of the recipe, which relative paths in the recipe start from."""
    draft: Draft = field(default_factory=Draft)
    values: dict[str, str] = field(default_factory=dict)
    bounds: dict[int, dict[str, str]] = field(default_factory=dict)
    """The values of --minShapes, --optShapes and --maxShapes, by profile index."""
    plugins: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._profile = 0
        for word in self.command.words:
            if len(self.refusals) < _MAX_REFUSALS:
                self._parse_word(word)

    def __contains__(self, flag: str) -> bool:
        return flag in self.values

    def given(self, *names: str) -> list[str]:
        """Return the flags among `names` that the trtexec command uses, each as `--name`."""
        return [f"--{name}" for name in names if name in self]

    def drop(self, names: tuple[str, ...], reason: str) -> None:
        """Note in the draft recipe that these flags were ignored, if the command uses them."""
        for flag in self.given(*names):
            self.draft.drop(flag, reason)

    def refuse(self, flag: str, reason: str) -> None:
        """Record that a flag cannot be translated, for `raise_refusals` to report."""
        self.refusals.append(f"--{flag}: {reason}")

    def raise_refusals(self) -> None:
        if self.refusals:
            lines = (f"  {each}" for each in dict.fromkeys(self.refusals))
            raise RecipeError(
                "\n".join(["this trtexec command cannot be converted to a recipe", *lines]),
                fix="fix or remove those flags, and run `trtbuild init` again",
            )

    def number(self, flag: str, text: str | None = None) -> int | None:
        text = self.values.get(flag) if text is None else text
        if text is not None and not re.fullmatch(r"-?\d{1,12}", text):
            self.refuse(flag, not_a("whole number", text))
            return None
        return None if text is None else int(text)

    def choice(self, flag: str, *choices: str) -> str | None:
        by_folded = {choice.lower(): choice for choice in choices}
        if flag in self and self.values[flag].lower() not in by_folded:
            self.refuse(flag, f"`{self.values[flag]}` is not one of {', '.join(choices)}")
        return by_folded.get(self.values.get(flag, "").lower())

    def pairs(self, flag: str, text: str | None = None) -> Iterator[tuple[str, str]]:
        """Yield the (name, value) pairs of a flag that is written as `name:value,name:value`.

        A name may contain colons, and may be in single quotes. `text` replaces the flag's own
        value.
        """
        text = self.values.get(flag, "") if text is None else text
        for item in filter(None, text.split(",")):
            name, _, value = item.rpartition(":")
            if name:
                yield re.sub(r"^'(.+)'$", r"\1", name), value
            else:
                self.refuse(flag, not_a("NAME:VALUE pair", item))

    def find(self, text: str) -> Path:
        """Return the local file for a path in the trtexec command.

        If the path does not exist, a file of the same name in the working directory is used
        instead.
        """
        path = Path(os.path.expanduser(self.command.on_host(text.replace("\\", "/"))))  # noqa: PTH111
        if not os.path.exists(path) and os.path.isfile(path.name):  # noqa: PTH110, PTH113
            self.draft.warnings.append(f"{text} does not exist, so ./{path.name} is used instead")
            return Path(path.name)
        return path

    def written(self, path: Path) -> str:
        return path_in_recipe(path, self.folder)

    def _parse_word(self, word: str) -> None:
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("-").removeprefix("-")
        name = flags.SYNONYMS.get(name, name)
        if not flag.startswith("-"):
            self.refusals.append(f"{flag}: {not_a('flag', flag, 'write --flag=VALUE')}")
        elif name in flags.DROPPED:
            self.draft.drop(flag, flags.DROPPED[name])
        elif name in flags.REFUSED:  # The value is never shown, since it may hold a password.
            self.refuse(name, flags.REFUSED[name])
        elif name in flags.SWITCHES:
            self.values[name] = ""
            if equals:
                self.draft.warnings.append(f"{word} means {flag}: trtexec ignores a switch's value")
        elif name not in flags.VALUED:
            known = {each.lower(): each for each in flags.KNOWN}
            near = difflib.get_close_matches(name.lower()[:50], known, 1)
            hint = f"; did you mean --{known[near[0]]}?" if near else ""
            self.refuse(name, f"trtexec has no such flag{hint}")
        elif not value:
            self.refuse(name, f"it needs a value, written {flag}=VALUE with no space")
        elif name == "profile":
            self._profile = self.number(name, value) or 0
            self.bounds.setdefault(self._profile, {})
        elif name in flags.PLUGINS:
            self.plugins += filter(None, value.split(","))
        else:
            is_bound = name in flags.BOUNDS
            holder = self.bounds.setdefault(self._profile, {}) if is_bound else self.values
            if holder.setdefault(name, value) != value:
                self.refuse(name, "it is given twice")


def path_in_recipe(path: Path, folder: Path) -> str:
    """Return `path` as it should be written in a recipe that is saved in `folder`."""
    if path.is_absolute() or PureWindowsPath(path).drive:
        return path.as_posix()
    return Path(os.path.relpath(path, folder)).as_posix()


def not_a(kind: str, text: str, fix: str = "") -> str:
    """Return the message "`text` is not a `kind`", with advice on how to fix it.

    If `text` seems to hold an unexpanded shell variable, the advice is about that instead.
    """
    fix = "put in the variable's value" if re.search(r"[$%]", text) else fix
    return f"`{text}` is not a {kind}; {fix}" if fix else f"`{text}` is not a {kind}"
