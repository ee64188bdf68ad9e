"""Failures that are not the graph's fault, but a builder option's or the machine's."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx.parser

from trtbuild.diagnosis.causes import evidence
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuildJob, Complaint
from trtbuild.errors import MachineError, ModelError
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.graph import TensorSpec
from trtbuild.targets.target import Target

_SIMPLEST = """<ir_version: 8, opset_import: ["": 17]>
main (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }"""
_NO_SUSPECTS = {"plugins", "device", "timeout", "specialize", "repeat_ranges"}


def check_options_and_machine(
    job: BuildJob, complaint: Complaint, target: Target, scratch: Path
) -> None:
    """Raises if a graph of one node fails too, or if this one builds with default options."""
    onnx.save(onnx.parser.parse_model(_SIMPLEST), path := scratch / "simplest.onnx")
    inputs = (TensorSpec(name="x", dtype="float32", shape=(1, 8)),)
    simplest = job.model_copy(update={"onnx": path, "inputs": inputs, "profiles": ()})
    suspects = list(job.options.model_dump(exclude_defaults=True, exclude=_NO_SUSPECTS))

    def fails(subject: BuildJob, kept: list[str]) -> bool:
        reset = {name: getattr(Builder(), name) for name in suspects if name not in kept}
        changes = {"options": job.options.model_copy(update=reset), "plan": scratch / "trial.plan"}
        return bool(attempt(subject.model_copy(update=changes), job.options.timeout).blockers)

    words = evidence(complaint.message) or "it gives no reason"
    subject = simplest if fails(simplest, suspects) else job
    if suspects and not fails(subject, []):
        guilty = next(([name] for name in suspects if fails(subject, [name])), suspects)
        what = "any model" if subject is simplest else "this model"
        raise (MachineError if subject is simplest else ModelError)(
            f"{target} cannot build {what} here with "
            f"{' and '.join(f'`builder.{name}`' for name in guilty)}: {words}",
            fix="remove that key, or change its value",
            key=("builder", guilty[0]),
        )
    if subject is simplest:
        raise MachineError(
            f"{target} cannot build even a single Relu on this machine: {words}",
            fix="check the installation of TensorRT, and the driver; -v shows its whole log",
        )
