"""Computes cache keys for the user's Python (model, data generator, metrics) by running it.

There is no way to list everything that Python code depends on, so its results are hashed too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtbuild.cache.digests import of_value
from trtbuild.cache.fingerprint import Fingerprint
from trtbuild.data import Array, readers
from trtbuild.data.samples import Samples
from trtbuild.errors import Key
from trtbuild.pipeline.exporting.part_inputs import restricted
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.optimization import check_profiles
from trtbuild.profiles.points import check_points
from trtbuild.recipe.schema.accuracy import Verify
from trtbuild.recipe.schema.model import Span
from trtbuild.tracking import usercode

if TYPE_CHECKING:
    from trtbuild.frontends.source import Source
    from trtbuild.frontends.torch.libraries.generating import GenerativeModel

_RELATIVE_ERRORS = (0, 1e-4, 1e-2, 0.3)
_TOKENS_RUN = 4


def of_model(source: Source, settings: ExportSettings) -> str:
    """Hash a torch model by its code, its weights and its outputs at two small shapes."""
    from trtbuild.frontends.source import CodeSource

    assert isinstance(source, CodeSource)
    if settings.split or settings.kv_cache:  # The other dimensions belong to later parts.
        settings = replace(settings, profiles=restricted(settings.profiles, source.inputs))
    check_profiles(source.inputs, settings.profiles)
    inputs = with_kinds(source.inputs, settings.integer_bindings)
    samples = Samples(settings.data, inputs, settings.profiles)
    points = check_points(settings.profiles)
    smallest = sorted((point.sizes for point in points), key=lambda s: np.prod([*s.values()]))
    return source.fingerprint([samples.example_at(sizes) for sizes in smallest[:2]])


def of_generator_model(model: GenerativeModel, settings: ExportSettings) -> str:
    """Hash a model with `kv_cache` by its code and by a short run with no cache."""
    found = Fingerprint(model)
    if model.has_encoder:  # Running the encoder runs the decoder too.
        profiles = tuple({"batch": Span.model_validate(1)} | p for p in settings.profiles or [{}])
        settings = replace(settings, profiles=profiles)
        found.add(of_model(model.encoder(settings), settings))
    else:
        tokens = np.arange(min(_TOKENS_RUN, model.capacity)) % model.vocabulary
        found.add(model.uncached(tokens, np.array([len(tokens)]), {}))
    return str(found)


def of_generator(reference: str, key: Key, most: int) -> str:
    samples = itertools.islice(readers.generated_by(reference, key), most)
    return of_value([str(Fingerprint(sample)) for sample in samples])


def of_metrics(verify: Verify, cases: Path) -> str:
    """Return a cache key for the user's metric functions.

    It hashes their code, and the scores that they give to outputs with several amounts of noise.
    """
    from trtbuild.accuracy.cases import load_cases

    found, outputs = Fingerprint(), load_cases(cases)[0].expected
    for key, metric in verify.metrics.items():
        with usercode.imported(metric, key) as function:
            found.add(function)
            for expected in outputs.values():
                for actual in _with_errors(expected):
                    try:
                        found.add(float(function(actual, expected.copy())))
                    except Exception as error:  # The accuracy check reports real failures.
                        found.add(type(error).__name__)
    return str(found)


def _with_errors(expected: Array) -> Iterator[Array]:
    noise = np.random.default_rng(0).standard_normal(expected.shape)
    for size in _RELATIVE_ERRORS:
        yield np.asarray(expected * (1 + size * noise)).astype(expected.dtype)
