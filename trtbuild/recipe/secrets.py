"""Keeps tokens, keys and passwords out of everything that is stored or printed.

A secret is recognized by its key in a recipe's `args` or its option in a program's command line,
such as `password`, or by a pattern such as `hf_...`. Its value is then hidden in any text, such as
an exception's message that repeats it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from trtbuild.errors import Key
from trtbuild.recipe.key_paths import is_argument, strings_in

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(.*_)?(secret|password|passwd|pwd|passphrase|credentials?|auth|authorization|cookie"
    r"|(api|access|secret|private|license|account)_?key(_id)?)"
)
_TOKEN_NAME = re.compile(r"(.*_)?token")
_VOCABULARY_NAME = re.compile(r"(.*_)?(bos|eos|pad|unk|sep|cls|class|mask|start|end)_token")
_CREDENTIAL = re.compile(r"(Bearer )?[^\s<\[]\S{5,}")  # This skips `cls`, `[PAD]` and `<|image|>`.
_SECRET_PATTERN = re.compile(
    r"\b(hf|ghp|gho|ghs|api_org)_[A-Za-z0-9]{16,}"
    r"|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"
    r"|(?:(?<=token=)|(?<=[sS]ignature=)|(?<=[?&]sig=)|(?<=api_key=))[\w%.+/=-]{8,}"
)
_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_MIN_LENGTH = 6  # A shorter secret would also match ordinary words.
_known_secrets: set[str] = set()


def hidden(text: str) -> str:
    """Return the text with each access token, API key or password replaced by `<hidden>`."""
    values = _known_secrets | {os.environ.get(name, "") for name in _VARIABLES}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _MIN_LENGTH:
            text = text.replace(value, HIDDEN)
    return _SECRET_PATTERN.sub(HIDDEN, text)


def hidden_in(value: Any, key: Key = ()) -> Any:
    """Return a recipe's JSON with tokens and passwords replaced by `<hidden>`.

    Their values are remembered, so that `hidden` can remove them from later messages too.
    """
    if _is_secret(key, value):
        _known_secrets.update(text for _, text in strings_in(value) if text != HIDDEN)
        return HIDDEN
    if isinstance(value, dict):
        return {name: hidden_in(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list) and key[-2:] == ("model", "program"):
        return hidden_in_command(value)
    if isinstance(value, list):
        return [hidden_in(item, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, str) and "args" in key:
        return _SECRET_PATTERN.sub(HIDDEN, value)
    return value


def hidden_in_command(words: Sequence[str]) -> list[str]:
    """Return a command line with `<hidden>` for the values of options such as `--api-key`."""
    result = list(words[:1])
    for before, word in pairwise(words):
        option, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.+-]+", option):
            name = option.rpartition(".")[2].lstrip("+-")
            result.append(f"{option}={hidden_in(value, ('args', name))}")
        else:
            is_a_value = before.startswith("-") and "=" not in before and not word.startswith("-")
            result.append(hidden_in(word, ("args", before.lstrip("-") if is_a_value else "")))
    return result


def without_secrets(value: Any) -> Any:
    """Return a recipe's JSON with tokens and passwords removed, for comparing two recipes.

    A new access token then does not count as a change to the recipe.
    """

    def pruned(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: pruned(each) for name, each in item.items() if each != HIDDEN}
        return [pruned(each) for each in item] if isinstance(item, list) else item

    return pruned(hidden_in(value))


def placeholder_keys(recipe: dict[str, Any]) -> list[Key]:
    """Return the keys of a stored recipe at which `<hidden>` replaces a token or password."""
    return [key for key, text in strings_in(recipe) if is_argument(key) and HIDDEN in text]


def _is_secret(key: Key, value: Any) -> bool:
    """Return whether a value under a recipe's `args` is a credential, by its key and its text."""
    if "args" not in key[:-1] or value is None or isinstance(value, bool):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(key[-1])).lower()
    if _TOKEN_NAME.fullmatch(name) and not _VOCABULARY_NAME.fullmatch(name):
        return isinstance(value, str) and _CREDENTIAL.fullmatch(value.strip()) is not None
    return _SECRET_NAME.fullmatch(name) is not None
