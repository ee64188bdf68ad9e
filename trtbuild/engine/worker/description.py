"""Loads a plan to read its bindings and profiles, without running its host code or plugins."""

from __future__ import annotations

from typing import Any

from trtbuild.engine.library import load_plan, load_plugins
from trtbuild.engine.runtime.bindings import Binding, Interface
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.worker.jobs import Job
from trtbuild.records import Record
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Bindings


class DescribeJob(Job):
    handler = "description"


class DescribeResult(Record):
    bindings: Bindings
    profiles: tuple[str, ...]


def handle(trt: Any, job: DescribeJob) -> DescribeResult:
    def spec(binding: Binding) -> TensorSpec:
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(binding.name))
        return TensorSpec(name=binding.name, dtype=binding.dtype_name, shape=shape)

    with Device(0):
        load_plugins(trt, ())
        engine = load_plan(trt, job.plan)
        found = Interface(trt, engine)
        inputs, outputs = tuple(map(spec, found.inputs)), tuple(map(spec, found.outputs))
    return DescribeResult(
        bindings=Bindings(inputs=inputs, outputs=outputs), profiles=tuple(map(str, found.profiles))
    )
