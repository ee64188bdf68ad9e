"""Runs a plan through Polygraphy, which shares no code with us, and then as `Engine` runs it.

Each keeps its contexts and buffers, while the shapes grow and then shrink.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild import progress
from trtbuild.data import Array, Arrays, archive
from trtbuild.engine.gpu import driver_version
from trtbuild.engine.library import load_plan, load_plugins, log_of, refit, stream_weights
from trtbuild.engine.runtime.bindings import Binding, Interface
from trtbuild.engine.runtime.calls import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.kv_cache import KvCache
from trtbuild.engine.runtime.loaded import LoadedPlan
from trtbuild.engine.runtime.padding import BucketPicker
from trtbuild.engine.runtime.state import State
from trtbuild.engine.worker import cuda_runtime
from trtbuild.engine.worker.jobs import CallJob, Job, Ran, Run, RunJob
from trtbuild.errors import AccuracyError, RecipeError, first_line, require
from trtbuild.records.buckets import Padding
from trtbuild.records.generation import CACHE, LOGITS, NEW, PAST, TOKENS


def handle(trt: Any, job: RunJob) -> Ran:
    with Device(0) as device:
        caller = caller_of(trt, job, device)
        interface = caller.interface
        if any(spec.kind == CACHE for spec in job.specs):
            return _with_a_cache(caller, job)
        cases = [typed(arrays, interface) for arrays in archive.load(job.inputs)[0]]
        runs = _schedule(cases, interface)
        results = _by_polygraphy(caller.plan, cases, runs)
        chosen = [interface.narrowest(interface.extents(arrays)) for arrays in cases]
        own = [run.case for run in runs if run.profile == chosen[run.case]]
        for case in progress.track("running the plan as `Engine` does", own):
            results.append(_replayed(caller, cases[case]))
            runs.append(Run(case=case, profile=caller.latest_profile, runner="Engine"))
        state = State(job.specs, job.profiles[0].dimensions if job.profiles else {}, device)
        for case in job.steps:
            given = {name: each for name, each in cases[case].items() if name not in state.names}
            results.append(caller(given, state))
            runs.append(Run(case=case, profile=caller.latest_profile, runner="Engine with state"))
        caller.plan.keep_kernels()
    archive.save(job.outputs, results)
    return Ran(runs=tuple(runs))


def _with_a_cache(caller: Caller, job: RunJob) -> Ran:
    """The cache never leaves the GPU, so only the logits come back."""
    cache, results, runs = KvCache(caller, job.specs), [], []
    dtypes = {each.name: each.dtype for each in caller.interface.inputs}
    encoded = [s.name for s in job.specs if s.kind != CACHE and s.name not in (TOKENS, PAST, NEW)]
    for case, arrays in enumerate(progress.track("running the plan", archive.load(job.inputs)[0])):
        if case not in job.steps[1:]:
            held = cache.hold(
                {name: np.asarray(arrays[name], dtypes[name], "C") for name in encoded}
            )
            cache.prepare(len(arrays[TOKENS]), held)
        results.append({LOGITS: cache.step(arrays, arrays[TOKENS])})
        runs.append(Run(case=case, profile=caller.latest_profile, runner="Engine with a cache"))
    caller.plan.keep_kernels()
    archive.save(job.outputs, results)
    return Ran(runs=tuple(runs))


def _by_polygraphy(plan: LoadedPlan, cases: Sequence[Arrays], runs: Sequence[Run]) -> list[Arrays]:
    require("runtime", "polygraphy")
    cuda_runtime.expose_for_driver(driver_version() // 1000)
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.exception import PolygraphyException

    trt, engine, interface = plan.trt, plan.engine, plan.interface
    results: list[Arrays] = []
    try:
        with TrtRunner(plan.kernels.context_of(engine) if plan.kernels else engine) as runner:
            for run in progress.track("running the plan", runs):
                if runner.context.active_optimization_profile != run.profile:
                    runner.set_profile(run.profile)
                raw = runner.infer(cases[run.case], check_inputs=False, return_raw_buffers=True)
                results.append({o.name: _copied(raw[o.name], o) for o in interface.outputs})
    except PolygraphyException as error:
        reason = log_of(trt).last_error() if log_of(trt).errors else first_line(error)
        shapes = dict(interface.extents(cases[runs[len(results) % len(runs)].case]))
        raise AccuracyError(f"the plan fails to run on {shapes}: {reason}") from error
    return results


def _replayed(caller: Caller, inputs: Arrays) -> Arrays:
    """The buffers are spoilt before each call, so that one that writes nothing cannot pass."""
    for _ in range(caller.plan.calls_before_recording + 2):  # one is recorded, and one replayed
        for buffer in caller.buffers.values():
            buffer.fill(0xFF, caller.stream)
        results = caller(inputs)
    return results


def engine_of(trt: Any, job: Job) -> Any:
    options = job.options
    load_plugins(trt, options.plugins)
    dla_core = options.dla.core if options.dla else None
    engine = load_plan(trt, job.plan, host_code=options.version_compatible, dla_core=dla_core)
    if options.strip_weights:
        refit(trt, engine, job.onnx)
    stream_weights(engine)
    return engine


def caller_of(trt: Any, job: CallJob, device: Device, *, eager: bool = False) -> Caller:
    kernels = [job.kernels] if job.kernels else []
    plan = LoadedPlan(trt, engine_of(trt, job), device, graphs=True, eager=eager, kernels=kernels)
    return Caller(plan, ladder_of(job))


def ladder_of(job: CallJob) -> BucketPicker:
    return BucketPicker(job.specs, job.profiles, job.padding or Padding())


def typed(arrays: Arrays, interface: Interface) -> Arrays:
    names = [binding.name for binding in interface.inputs]
    if set(names) != arrays.keys():
        raise RecipeError(f"the plan takes {', '.join(names)}; the model takes {', '.join(arrays)}")
    return {each.name: np.asarray(arrays[each.name], each.dtype, "C") for each in interface.inputs}


def _copied(raw: Any, binding: Binding) -> Array:
    """Polygraphy reuses its buffers, and has no bfloat16 array of its own."""
    shape = tuple(raw.shape)
    return np.frombuffer(raw.array, binding.dtype, math.prod(shape)).reshape(shape).copy()


def _schedule(cases: Sequence[Arrays], interface: Interface) -> list[Run]:
    """Every case in every profile that holds it, from small to large and back."""
    extents = [interface.extents(arrays) for arrays in cases]
    for each in extents:
        if interface.narrowest(each) is None:
            raise RecipeError(interface.misfit(each), key=("profiles",))
    growing = sorted(range(len(cases)), key=lambda i: sum(a.size for a in cases[i].values()))
    runs = []
    for profile, bounds in enumerate(interface.profiles):
        held = [index for index in growing if bounds.holds(extents[index])]
        runs += [Run(case=index, profile=profile) for index in (*held, *held[-2::-1])]
    return runs
