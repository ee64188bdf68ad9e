"""Stores the names of tokenizer or processor outputs that do not affect the model's result.

The plan has no binding for these. They are listed in the model's metadata, so that `Engine` can
accept everything that the tokenizer returns, and drop them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

_KEY = "ignored_inputs"


def as_metadata(names: Iterable[str]) -> dict[str, str]:
    text = ",".join(sorted(names))
    return {_KEY: text} if text else {}


def ignored_inputs(metadata: Mapping[str, str]) -> frozenset[str]:
    return frozenset(filter(None, metadata.get(_KEY, "").split(",")))
