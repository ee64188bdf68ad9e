"""The keys that a model's tokenizer or processor makes and that do not change its result.

The plan has no binding for them. They are listed in the source's metadata, so that `Engine` can
take all that the tokenizer gives.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

_KEY = "ignored_inputs"


def as_metadata(names: Iterable[str]) -> dict[str, str]:
    text = ",".join(sorted(names))
    return {_KEY: text} if text else {}


def ignored_inputs(metadata: Mapping[str, str]) -> frozenset[str]:
    return frozenset(filter(None, metadata.get(_KEY, "").split(",")))
