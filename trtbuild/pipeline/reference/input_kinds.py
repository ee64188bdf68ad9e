"""Verifies guesses about what each input is, such as a mask, using the samples and the model."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.data import Array, Arrays
from trtbuild.data.edge_cases import make_edge_case
from trtbuild.data.fitting import batch_dimension
from trtbuild.data.generated import DEFAULT_LIMITS, as_mask, generate
from trtbuild.data.samples import Samples
from trtbuild.frontends.source import Source
from trtbuild.profiles.points import edge_case_point
from trtbuild.recipe.dim_expressions import size_at
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec

_NO_KIND = {"kind": None, "of": None, "is_guessed": False}


def confirmed(
    inputs: Sequence[TensorSpec], source: Source, samples: Samples, profiles: Sequence[Profile]
) -> list[TensorSpec]:
    """Return the input specs with their guessed `kind` (mask, positions and so on) verified.

    A guess that the user's samples contradict is dropped. The model is also run to find whether
    true in a mask means visible or hidden, and how large a position index may be.
    """
    inputs = [
        spec.model_copy(update=_NO_KIND) if _is_refuted(spec, samples) else spec for spec in inputs
    ]
    sizes = edge_case_point(profiles, batch_dimension(inputs)).sizes
    if any(spec.kind in ("mask", "padding", *DEFAULT_LIMITS) for spec in inputs):
        # All positions are zero here, so that one input's limit cannot fail another's test.
        nearest = [_limited(spec, 1) if _lacks_limit(spec) else spec for spec in inputs]
        sample = generate(nearest, sizes, 0) if samples.is_random else samples.judging_at(sizes, 0)
        inputs = [_with_polarity(spec, sample, source) for spec in inputs]
        sample = make_edge_case("unpadded", sample, inputs, sizes) or sample
        inputs = [_with_limit(spec, sample, source) for spec in inputs]
    return inputs


def _is_refuted(spec: TensorSpec, samples: Samples) -> bool:
    def breaks_the_rule(values: Array, sizes: dict[str, int]) -> bool:
        if spec.kind in ("mask", "padding"):
            return not np.isin(values, (0, 1)).all()
        if spec.of is None:
            return False
        is_unsorted = spec.kind in ("offsets", "boundaries") and (np.diff(values.ravel()) < 0).any()
        return bool(is_unsorted or (values > size_at(spec.of, sizes)).any())

    held = samples.held_out() if spec.is_guessed else ()
    return any(breaks_the_rule(each.arrays[spec.name], each.sizes) for each in held)


def _with_polarity(spec: TensorSpec, sample: Arrays, source: Source) -> TensorSpec:
    """Return a mask input's spec, corrected for whether true means visible or hidden.

    The model is tried under both conventions. The wrong one hides every token, which gives NaN.
    """
    if not spec.is_guessed or spec.kind not in ("mask", "padding"):
        return spec
    other = spec.model_copy(update={"kind": "padding" if spec.kind == "mask" else "mask"})
    everything = np.ones(sample[spec.name].shape, bool)
    working = (
        s for s in (spec, other) if _works(source, sample | {s.name: as_mask(s, everything)})
    )
    return next(working, spec)


def _with_limit(spec: TensorSpec, sample: Arrays, source: Source) -> TensorSpec:
    """Return the spec of an input such as `position_ids`, limited to the values the model accepts.

    The limit is the size of the model's embedding table. It is found by bisecting for the first
    value at which the model fails.
    """

    def fails(limit: int) -> bool:
        return not _works(source, sample | {spec.name: np.full_like(sample[spec.name], limit - 1)})

    if not _lacks_limit(spec) or not fails(most := DEFAULT_LIMITS[spec.kind or ""]) or fails(1):
        return spec
    return _limited(spec, bisect_left(range(1, most), True, key=fails))


def _lacks_limit(spec: TensorSpec) -> bool:
    return spec.kind in DEFAULT_LIMITS and spec.range is None


def _limited(spec: TensorSpec, limit: int) -> TensorSpec:
    return spec.model_copy(update={"range": (0.0, float(limit))})


def _works(source: Source, inputs: Arrays) -> bool:
    try:
        return not any(np.isnan(values).any() for values in source.run(inputs).values())
    except (CannotLoad, RunFailed):
        return False
