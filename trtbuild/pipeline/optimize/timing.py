"""Times a plan on the GPU, on the build's saved samples or else on generated inputs."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path

from trtbuild import stopwatch
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.data import Arrays, archive
from trtbuild.data.fitting import Sample, fit
from trtbuild.data.generated import generate
from trtbuild.engine.peaks import peaks_of
from trtbuild.engine.worker.jobs import CallJob
from trtbuild.engine.worker.process import run_job
from trtbuild.engine.worker.race import RaceJob, RaceResult
from trtbuild.engine.worker.timing import TimingJob, TimingResult
from trtbuild.engine.worker.traffic import TrafficJob, TrafficResult
from trtbuild.graph.io import files
from trtbuild.graph.sizes.shapes import Trace, infer
from trtbuild.pipeline.optimize.roofline import Roofline
from trtbuild.profiles.optimization import Sizes
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import Origin
from trtbuild.records.latency import Timing
from trtbuild.records.stages import Runnable

_MIXED_SHAPES = 32


def time_plan(
    runnable: Runnable,
    shapes: Sequence[Sizes],
    scratch: Path,
    origins: Mapping[str, Origin] | None = None,
) -> tuple[Timing, ...]:
    """Time a plan at each shape. Given `origins`, also time each layer and explain its time."""
    result = profile(runnable, shapes, scratch, layers=origins is not None)
    if origins is None:
        return result.timings
    infer(graph := files.load(runnable.files["onnx"]))
    timings, peaks = [], peaks_of(runnable.options.device)
    for timing, layers in zip(result.timings, result.layers, strict=True):
        trace = Trace.of(graph, runnable.bindings.inputs, timing.sizes)
        ranked = Roofline(graph, trace, peaks, origins).ranked(layers)
        timings.append(timing.model_copy(update={"layers": ranked}))
    return tuple(timings)


@stopwatch.stage("timing")
def profile(
    runnable: Runnable, shapes: Sequence[Sizes], scratch: Path, *, layers: bool = True
) -> TimingResult:
    """Time a plan at each shape and, with `layers`, its kernels in the order in which they run."""
    inputs = _saved_inputs(runnable, shapes, scratch)
    return run_job(TimingJob.on(runnable, inputs=inputs, layers=layers), TimingResult)


@stopwatch.stage("timing")
def race(
    one: Runnable, other: Runnable, shapes: Sequence[Sizes], scratch: Path
) -> Sequence[tuple[float, float]]:
    """Time two plans by running them alternately. Return both times in ms, for each shape."""
    job = RaceJob.on(one, rival=CallJob.on(other), inputs=_saved_inputs(one, shapes, scratch))
    return run_job(job, RaceResult).milliseconds


def serve(runnable: Runnable, shapes: Sequence[Sizes], calls: int, scratch: Path) -> TrafficResult:
    """Warm the plan up, and then make `calls` calls, each at one of `shapes`."""
    inputs = _saved_inputs(runnable, shapes, scratch)
    return run_job(TrafficJob.on(runnable, inputs=inputs, calls=calls), TrafficResult)


def mixed_shapes(runnable: Runnable) -> list[Sizes]:
    """Draw random input shapes that imitate a server's traffic, for `bench`.

    A dimension that varies among the samples takes its sizes from them. Any other dimension is
    drawn from its profile's range, favouring small sizes.
    """
    rng, seen = random.Random(0), [c.point for c in _stored(runnable) if c.point.kind == "sample"]
    profiles = [each.dimensions for each in runnable.profiles if each.is_the_recipes]
    shapes: list[Sizes] = []
    for index, profile in islice(cycle(enumerate(profiles)), _MIXED_SHAPES):
        own = [point.sizes for point in seen if point.profile == index]
        varying = [name for name in profile if len({sizes[name] for sizes in own}) > 1]
        sizes = {name: _drawn(span, rng) for name, span in profile.items()}
        sizes |= {name: size for name, size in rng.choice(own or [{}]).items() if name in varying}
        if sizes not in shapes:
            shapes.append(sizes)
    return shapes


def _drawn(span: Span, rng: random.Random) -> int:
    sizes = range(span.min or span.step, span.max + 1, span.step) or [0]
    return sizes[min(int((len(sizes) + 1) ** rng.random()), len(sizes)) - 1]


def _stored(runnable: Runnable) -> list[Case]:
    return load_cases(runnable.files["samples"]) if "samples" in runnable.files else []


def inputs_at(runnable: Runnable, shapes: Sequence[Sizes]) -> list[Arrays]:
    specs = runnable.bindings.inputs
    real = [Sample("", case.inputs, case.point.sizes) for case in _stored(runnable) if case.inputs]
    return [fit(real, specs, sizes) if real else generate(specs, sizes, 1) for sizes in shapes]


def _saved_inputs(runnable: Runnable, shapes: Sequence[Sizes], scratch: Path) -> Path:
    archive.save(path := scratch / "inputs.npz", inputs_at(runnable, shapes), shapes)
    return path
