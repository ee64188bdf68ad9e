"""Loads a job's plan in the worker process, for the jobs that run or time it."""

from __future__ import annotations

from typing import Any

import numpy as np

from trtbuild.data import Arrays
from trtbuild.engine.library import load_plan, load_plugins, refit, stream_weights
from trtbuild.engine.runtime.bindings import Interface
from trtbuild.engine.runtime.bucket_picker import BucketPicker
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.loaded_plan import LoadedPlan, Specialization
from trtbuild.engine.worker.jobs import CallJob, Job
from trtbuild.errors import RecipeError
from trtbuild.records.buckets import Padding


def load_engine(trt: Any, job: Job) -> Any:
    options = job.options
    load_plugins(trt, options.plugins)
    dla_core = options.dla.core if options.dla else None
    engine = load_plan(trt, job.plan, host_code=options.version_compatible, dla_core=dla_core)
    if options.strip_weights:
        refit(trt, engine, job.onnx)
    stream_weights(engine)
    return engine


def load_caller(
    trt: Any, job: CallJob, device: Device, *, specialization: Specialization = "LAZY"
) -> Caller:
    kernels = [job.kernels] if job.kernels else []
    engine = load_engine(trt, job)
    plan = LoadedPlan(
        trt, engine, device, graphs=True, specialization=specialization, kernels=kernels
    )
    return Caller(plan, bucket_picker_of(job))


def bucket_picker_of(job: CallJob) -> BucketPicker:
    return BucketPicker(job.specs, job.profiles, job.padding or Padding())


def with_plan_dtypes(arrays: Arrays, interface: Interface) -> Arrays:
    """Return the inputs as contiguous arrays of the plan's dtypes."""
    names = [binding.name for binding in interface.inputs]
    if set(names) != arrays.keys():
        raise RecipeError(
            f"the plan's inputs are {', '.join(names)}, but the model's are {', '.join(arrays)}"
        )
    return {each.name: np.asarray(arrays[each.name], each.dtype, "C") for each in interface.inputs}
