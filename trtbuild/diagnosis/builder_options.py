"""Detects build failures that come from a builder option or the machine, not from the graph."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx.parser

from trtbuild.diagnosis.causes import evidence
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuilderError, BuildJob
from trtbuild.errors import MachineError, ModelError
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.graph import TensorSpec
from trtbuild.targets.target import Target

_SIMPLEST = """<ir_version: 8, opset_import: ["": 17]>
main (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }"""
_IGNORED_OPTIONS = {"plugins", "device", "timeout", "specialize", "size_grid", "repeat_ranges"}


def check_options_and_machine(
    job: BuildJob, failure: BuilderError, target: Target, scratch: Path
) -> None:
    """Raise an error if a build failure is due to the machine or a builder option.

    The machine is at fault if even a one-node graph fails to build. An option is at fault if the
    build succeeds with the default options.
    """
    onnx.save(onnx.parser.parse_model(_SIMPLEST), path := scratch / "simplest.onnx")
    inputs = (TensorSpec(name="x", dtype="float32", shape=(1, 8)),)
    simplest = job.model_copy(update={"onnx": path, "inputs": inputs, "profiles": ()})
    suspects = list(job.options.model_dump(exclude_defaults=True, exclude=_IGNORED_OPTIONS))

    def fails(subject: BuildJob, kept: list[str]) -> bool:
        reset = {name: getattr(Builder(), name) for name in suspects if name not in kept}
        changes = {"options": job.options.model_copy(update=reset), "plan": scratch / "trial.plan"}
        return bool(attempt(subject.model_copy(update=changes), job.options.timeout).blockers)

    words = evidence(failure.message) or "TensorRT gives no reason"
    subject = simplest if fails(simplest, suspects) else job
    if suspects and not fails(subject, []):
        culprits = next(([name] for name in suspects if fails(subject, [name])), suspects)
        what = "any model" if subject is simplest else "this model"
        raise (MachineError if subject is simplest else ModelError)(
            f"{target} cannot build {what} here with "
            f"{' and '.join(f'`builder.{name}`' for name in culprits)}: {words}",
            fix="remove that option from the recipe, or change its value",
            key=("builder", culprits[0]),
        )
    if subject is simplest:
        raise MachineError(
            f"{target} cannot build even a single Relu on this machine: {words}",
            fix="check the TensorRT installation and the GPU driver; -v shows TensorRT's full log",
        )
