"""Guesses from its name what an input's values mean: its `kind`, such as `mask` or `lengths`.

`graph/input_usage.py` makes the same guess from the nodes that read the input.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.model import COUNTING_KINDS
from trtbuild.records.graph import TensorSpec

_NAMES = {
    "padding": r"(^|_)(pad|padding)(_?masks?)?$",
    "mask": r"(^|_)(masks?|valid)(_|$)",
    "positions": r"(^|_)(positions?|pos)(_?ids?)?$",
    "boundaries": r"^cu_seq_?lens|(^|_)(indptr|row_splits)$",
    "lengths": r"(^|_)(seq)?(lengths?|lens?)$",
    "offsets": r"(^|_)offsets$",
    "timesteps": r"(^|_)time_?steps?$",
}


def with_kinds(inputs: Sequence[TensorSpec], bindings: Mapping[str, str]) -> list[TensorSpec]:
    """Guess each input's `kind`, such as `mask` or `lengths`, unless the recipe states it.

    The guess uses the input's name, and the dtype that `bindings` gives it in the plan. For
    lengths, offsets and indices, this also fills in `of`: the dimension that they count or index
    along.
    """
    named = (_with_dimension(_by_name(spec, inputs), inputs) for spec in inputs)
    return [
        _by_binding(spec, bindings.get(spec.name, bindings.get(spec.dtype, ""))) for spec in named
    ]


def guessed(spec: TensorSpec, kind: str, inputs: Sequence[TensorSpec]) -> TensorSpec:
    """Return the input with its `kind` set to a guess, such as `mask`, if the guess is plausible.

    If the input's dtype, shape or value range rules the guess out, the input is returned unchanged.
    """
    rank, is_integer = len(spec.shape), "int" in spec.dtype
    is_column = rank == 1 or spec.shape[1:] == (1,)
    fits = {
        "mask": rank > 0 and spec.range in (None, (0, 1), (0, 2)),
        "padding": rank > 0 and spec.range in (None, (0, 1), (0, 2)),
        "bias": rank > 1 and "float" in spec.dtype and not spec.range,
        "positions": is_integer,
        "timesteps": (is_column or not rank) and spec.dtype != "bool",
    }.get(kind, is_integer and is_column and not spec.range)
    guess = spec.model_copy(update={"kind": kind, "is_guessed": True})
    has_dimension = kind not in COUNTING_KINDS or any(_dimensions_for(guess, inputs))
    is_possible = fits and has_dimension and not (spec.values or spec.fed_by)
    return _with_dimension(guess, inputs) if is_possible else spec


def _by_name(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> TensorSpec:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", re.sub(r"[:.]\d+$", "", spec.name)).lower()
    kind = next((kind for kind, pattern in _NAMES.items() if re.search(pattern, words)), None)
    return guessed(spec, kind, inputs) if kind and not spec.kind else spec


def _by_binding(spec: TensorSpec, binding: str) -> TensorSpec:
    """Mark a float input as integer-valued if the plan takes it with an integer dtype."""
    if spec.kind or "float" not in spec.dtype or "int" not in binding:
        return spec
    usual = (-128.0, 128.0) if binding == "int8" else None
    return spec.model_copy(update={"kind": "integers", "range": spec.range or usual})


def _with_dimension(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> TensorSpec:
    if spec.kind not in COUNTING_KINDS or spec.of is not None:
        return spec
    if (dimension := next(_dimensions_for(spec, inputs), None)) is None:
        raise RecipeError(
            f"the input `{spec.name}` holds {spec.kind}, but it is unknown which dimension they "
            "refer to",
            fix="name that dimension with the input's `of` key, such as `of: frames`",
            key=("inputs", spec.name, "kind"),
        )
    return spec.model_copy(update={"of": dimension})


def _dimensions_for(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> Iterator[int | str]:
    """Yield the dimensions that an input of lengths, offsets or indices could refer to.

    They come from the other inputs, starting with the one whose name is most like this input's.
    """
    words = set(spec.name.split("_"))
    others = (each for each in inputs if each.name != spec.name and each.shape)
    for other in sorted(others, key=lambda each: -len(words & set(each.name.split("_")))):
        sizes = [size for size in other.shape if size and size not in spec.shape]
        if spec.kind != "lengths":
            yield from sizes[:1]
        elif sizes and spec.shape[:1] and spec.shape[0] in other.shape:
            names = [size for size in sizes if isinstance(size, str)]
            yield names[0] if names else min(sizes)
