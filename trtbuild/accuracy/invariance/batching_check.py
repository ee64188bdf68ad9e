"""Checks that the result for one batch item does not depend on the other items in the batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy import arithmetic
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.data import Arrays, state_values
from trtbuild.data.fitting import Sample, fit, with_distinct_batch_items
from trtbuild.data.generated import generate
from trtbuild.errors import listed
from trtbuild.graph import random_ops
from trtbuild.profiles.optimization import Sizes
from trtbuild.profiles.points import Point
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria, OutputUse
from trtbuild.records.graph import TensorSpec


def why_batch_items_interact(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    samples: Sequence[Sample],
    sizes: Sizes,
    task: OutputUse,
) -> str | None:
    """Return why batch items may affect each other, or None if they do not. Axis 0 is the batch."""
    if random_ops.nodes(graph):
        return "the model draws random noise, so its rows cannot be compared"
    if ops := plugins.ops(graph):
        return f"{listed(ops)} cannot run on a CPU, so the rows of a batch cannot be compared"
    # Use at most fp16's tolerance: a quantized graph's would hide mixing between items.
    source_precisions = arithmetic.of_source(graph)
    precisions = {
        n: each if each in (Precision.EXACT, Precision.FP32) else Precision.FP16
        for n, each in source_precisions.items()
    }
    limits = Limits(precisions, Criteria(task=task))
    batches = [generate(inputs, sizes, 1), *([fit(samples, inputs, sizes)] if samples else [])]
    try:
        session = Session(emulated(graph))
        for batch in (with_distinct_batch_items(each, inputs, 1) for each in batches):
            if carried := state_values.fed_back(inputs, batched := session(batch)):
                batched = session(batch := batch | carried)
            alone = _row_by_row(session, batch)
            if any(batched[name].shape != values.shape for name, values in alone.items()):
                return "the first axis of an output is not the batch"
            (case,) = analyze_outputs(graph, [Case(Point("rows", 0, sizes), batch, alone)])
            if failures := check_cases([case], [batched], limits).failures:
                first = failures[0]
                return f"against each row run alone, a batch's `{first.output}` {first.problem}"
    except (CannotLoad, RunFailed) as error:
        return f"its rows cannot be compared: {error}"
    return None


def _row_by_row(session: Session, batch: Arrays) -> Arrays:
    count = len(next(iter(batch.values())))
    rows = [session({name: each[[row]] for name, each in batch.items()}) for row in range(count)]
    if any(row[name].shape != first.shape for row in rows for name, first in rows[0].items()):
        raise RunFailed("the shape of an output depends on the data")
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
