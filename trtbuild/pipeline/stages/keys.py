"""Hashes the user's samples and metric functions, for use in the cache keys of stages."""

from __future__ import annotations

from pathlib import Path

from trtbuild.cache.digests import of_value
from trtbuild.errors import Key
from trtbuild.pipeline.artifacts import sample_files
from trtbuild.recipe.schema.accuracy import MOST_GENERATED, Verify, is_generator
from trtbuild.recipe.schema.media import Media
from trtbuild.records.stages import CASES


def samples_key(data: str | Media | None, key: Key) -> str:
    """Hash a recipe's `data`: the samples that a Python generator yields, or else the file names.

    The files' contents are left out, since the cache itself checks the files that a stage has read.
    """
    if not is_generator(data):
        return of_value(sample_files.listing(data))
    from trtbuild.pipeline.exporting.fingerprints import of_generator

    return of_generator(str(data), key, MOST_GENERATED)


def metrics_key(verify: Verify, exported: Path) -> str:
    """Hash the code of the user's metric functions, and their scores on the reference outputs.

    `exported` is the folder of the export stage's result, which holds those outputs.
    """
    if not verify.metrics:
        return ""
    from trtbuild.pipeline.exporting.fingerprints import of_metrics

    return of_metrics(verify, exported / CASES)
