"""Groups samples into batches of the size that is used for calibration."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from trtbuild.data import Arrays
from trtbuild.data.fitting import Sample, batch_dimension, fit, rows_of
from trtbuild.profiles.optimization import Sizes
from trtbuild.records.graph import TensorSpec

_MOST_OPEN_BATCHES = 16


def batched(
    samples: Iterable[Sample], inputs: Sequence[TensorSpec], sizes: Sizes
) -> Iterator[Arrays]:
    """Group samples of equal shape into batches, with the dimension sizes given in `sizes`.

    A batch with too few samples is filled by repeating them.
    """
    leading = batch_dimension(inputs)
    if not isinstance(leading, str) or leading not in sizes:
        yield from (fit([sample], inputs, sample.sizes | sizes) for sample in samples)
        return
    waiting: dict[tuple[tuple[str, int], ...], list[Sample]] = {}
    for row in (row for sample in samples for row in rows_of(sample, inputs)):
        shape = tuple((row.sizes | sizes).items())
        waiting.setdefault(shape, []).append(row)
        if len(waiting[shape]) == sizes[leading]:
            yield fit(waiting.pop(shape), inputs, dict(shape))
        elif len(waiting) > _MOST_OPEN_BATCHES:
            oldest = next(iter(waiting))
            yield fit(waiting.pop(oldest), inputs, dict(oldest))
    yield from (fit(rows, inputs, dict(shape)) for shape, rows in waiting.items())
