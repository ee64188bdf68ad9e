"""Recognizes a plan that misses its limits because the model itself amplifies fp32's rounding."""

from __future__ import annotations

from contextlib import suppress

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE
from trtbuild.accuracy.locate import first_mismatch
from trtbuild.accuracy.tensors.rounding_noise import with_noisy_sums
from trtbuild.accuracy.verdict import check_cases
from trtbuild.cache.store import Entry
from trtbuild.graph.io import files
from trtbuild.graph.sizes.shapes import Trace
from trtbuild.pipeline.checks.plan_check import WrongPlan
from trtbuild.recipe.precision import Precision
from trtbuild.records.stages import SOURCE_GRAPH, Exported

ROUNDING_SPREAD = 5
"""By rounding alone, a plan's error may be this many times that of its emulation on the CPU."""
_NOISE = 1e-6  # A GPU's fp32 sums differ from a CPU's by about this much.


def require_stable(exported: Entry[Exported], failure: WrongPlan) -> None:
    """Raise `failure`, with its true cause, if a millionth of noise in fp32 gives a like error.

    No plan of such a model agrees with the CPU, so a search for TensorRT's fault would find none.
    """
    wrong = next((each for each in failure.outputs if each.problem), None)
    if wrong is None or not wrong.raw_error:
        return
    graph, case = emulated(files.load(exported.folder / SOURCE_GRAPH)), failure.case
    noisy, moved = with_noisy_sums(graph, _NOISE), {}
    with suppress(CannotLoad, RunFailed):
        (check,) = check_cases([case], [Session(noisy)(case.inputs)], failure.limits).checks
        moved = {each.name: each.raw_error or 0 for each in check.outputs}
    if wrong.raw_error > ROUNDING_SPREAD * moved.get(wrong.name, 0):
        return
    failure.what += (
        f"\n  the model amplifies rounding: on the CPU and in fp32, `{wrong.name}` moves by "
        f"{moved[wrong.name]:.2g} when each sum changes by a millionth"
    )
    trace = Trace.of(graph, exported.record.inputs, case.point.sizes)
    tolerance, origins = DEFAULT_TOLERANCE[Precision.FP32], exported.record.origins
    if first := first_mismatch(graph, noisy, case.inputs, trace, tolerance, origins):
        failure.what += f"\n  {first}"
    failure.fix = (
        "load trained weights, and give `data` or each input's true `range`; or keep only the "
        "`outputs` that do not depend on that tensor"
    )
    raise failure
