"""The parts of a cache key that come from files or from running the user's code."""

from __future__ import annotations

from pathlib import Path

from trtbuild.cache.digests import of_value
from trtbuild.errors import Key
from trtbuild.pipeline.artifacts import sample_files
from trtbuild.recipe.schema.accuracy import MOST_GENERATED, Verify, is_generator
from trtbuild.recipe.schema.media import Media
from trtbuild.records.stages import CASES


def samples_key(data: str | Media | None, key: Key) -> str:
    """Hash a generator's samples, or the names of sample files, whose contents are sources."""
    if not is_generator(data):
        return of_value(sample_files.listing(data))
    from trtbuild.pipeline.exporting.fingerprints import of_generator

    return of_generator(str(data), key, MOST_GENERATED)


def metrics_key(verify: Verify, exported: Path) -> str:
    """Hash the user's metrics, by their code and by their scores on an export's reference."""
    if not verify.metrics:
        return ""
    from trtbuild.pipeline.exporting.fingerprints import of_metrics

    return of_metrics(verify, exported / CASES)
