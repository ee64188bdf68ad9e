"""Times a plan on the GPU, with real samples where the build kept some."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from trtbuild.accuracy.cases import load_cases
from trtbuild.data import archive
from trtbuild.data.fitting import Sample, fit
from trtbuild.data.generated import generate
from trtbuild.engine.worker.process import run_job
from trtbuild.engine.worker.timing import Timed, TimingJob
from trtbuild.profiles.optimization import Sizes
from trtbuild.records.graph import Origin
from trtbuild.records.latency import LayerTime, Timing
from trtbuild.records.stages import Runnable


def time_plan(
    runnable: Runnable,
    shapes: Sequence[Sizes],
    scratch: Path,
    origins: Mapping[str, Origin] | None = None,
) -> tuple[Timing, ...]:
    """Given `origins`, each layer is timed too."""
    files, specs = runnable.files, runnable.bindings.inputs
    job = TimingJob(
        module=runnable.module,
        options=runnable.options,
        onnx=files["onnx"],
        plan=files["plan"],
        inputs=scratch / "inputs.npz",
        layers=origins is not None,
    )
    stored = load_cases(files["samples"]) if "samples" in files else []
    real = [Sample("", case.inputs, case.point.sizes) for case in stored if case.inputs]
    inputs = [fit(real, specs, sizes) if real else generate(specs, sizes, 1) for sizes in shapes]
    archive.save(job.inputs, inputs, shapes)
    return tuple(
        timing.model_copy(
            update={"layers": tuple(_located(x, origins or {}) for x in timing.layers)}
        )
        for timing in run_job(job, Timed).timings
    )


def _located(layer: LayerTime, origins: Mapping[str, Origin]) -> LayerTime:
    modules = dict.fromkeys(origins[node].module for node in layer.modules if node in origins)
    return layer.model_copy(update={"modules": tuple(filter(None, modules)) or layer.modules})
