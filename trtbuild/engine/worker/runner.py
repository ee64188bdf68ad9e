"""Runs a plan for the accuracy check: first through Polygraphy, then the way `Engine` does.

Polygraphy shares no code with trtbuild, so it is an independent check. Both runners reuse their
contexts and buffers while the input shapes grow and then shrink. This exposes a plan that wrongly
reads data left over from an earlier call. TensorRT-RTX's specialized kernels are run last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild import progress
from trtbuild.data import Array, Arrays, archive
from trtbuild.engine.gpu import driver_version
from trtbuild.engine.library import log_of
from trtbuild.engine.runtime.bindings import Binding, Interface
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.gpu_decoder import GpuDecoder
from trtbuild.engine.runtime.loaded_plan import LoadedPlan
from trtbuild.engine.runtime.state import State
from trtbuild.engine.worker import cuda_runtime, replays
from trtbuild.engine.worker.jobs import Run, RunJob, Runner, RunResult
from trtbuild.engine.worker.loading import load_caller, with_plan_dtypes
from trtbuild.errors import AccuracyError, RecipeError, TrtbuildError, first_line, require
from trtbuild.records.generation import CACHE, LOGITS, NEW, PAST, TOKENS

_REPEAT_S = 1.0  # The test cases share this time for repeating their calls.


class _KernelCrashed(Exception):
    def __init__(self, run: Run, status: str) -> None:
        self.result = RunResult(runs=(run,), crash=status)


def handle(trt: Any, job: RunJob) -> RunResult:
    with Device(0) as device:
        caller = load_caller(trt, job, device)
        has_kv_cache = any(spec.kind == CACHE for spec in job.specs)
        try:
            runs, results = _run_decoder(caller, job) if has_kv_cache else _run_plan(caller, job)
        except _KernelCrashed as crashed:
            return crashed.result
        caller.plan.keep_kernels()
    archive.save(job.outputs, results)
    return RunResult(runs=tuple(runs))


def _run_plan(caller: Caller, job: RunJob) -> tuple[list[Run], list[Arrays]]:
    interface = caller.interface
    cases = [with_plan_dtypes(arrays, interface) for arrays in archive.load(job.inputs)[0]]
    runs = _schedule(cases, interface)
    results = _by_polygraphy(caller.plan, cases, runs)
    chosen = [interface.narrowest(interface.extents(arrays)) for arrays in cases]
    caller.calls_before_unpadding = math.inf  # Polygraphy has run the unpadded shapes.
    to_repeat = [run.case for run in runs if run.profile == chosen[run.case]]
    for case in progress.track("running the plan as `Engine` does", to_repeat):
        with _noting_a_crash(caller, case, Runner.ENGINE):
            replayed = _replayed(caller, cases[case], _REPEAT_S / len(to_repeat))
        results += replayed
        runs += [_latest_run(caller, case, Runner.ENGINE)] * len(replayed)
    state = State(job.specs, job.profiles[0].dimensions if job.profiles else {}, caller.device)
    for case in job.steps:
        given = {name: each for name, each in cases[case].items() if name not in state.names}
        with _noting_a_crash(caller, case, Runner.ENGINE_WITH_STATE):
            results.append(caller(given, state))
        runs.append(_latest_run(caller, case, Runner.ENGINE_WITH_STATE))
    # Mainline TensorRT compiles no kernels now, and each of its CUDA graphs has its own context.
    if caller.plan.kernels and (ends := _ends(cases, chosen, interface)):
        caller.plan.kernels.write(saved := job.outputs.with_suffix(".kernels"))
        for step in (_run_after_smaller_calls, _run_specialized):
            for run, result in step(caller.plan, saved, cases, ends):
                runs.append(run)
                results.append(result)
    return runs, results


def _run_after_smaller_calls(
    plan: LoadedPlan, kernels: Path, cases: Sequence[Arrays], ends: Sequence[tuple[int, int]]
) -> Iterator[tuple[Run, Arrays]]:
    """Replay each largest shape's CUDA graph after its context has run the smallest shape.

    A graph that still reads its sizes from the context then leaves part of its work undone.
    Specialization is off, since the kernels that it compiles in the background can hide that.
    """
    caller = _reloaded(plan, kernels, graphs=True, specialization="NONE")
    for smallest, largest in ends:
        with _noting_a_crash(caller, largest, Runner.ENGINE_AFTER_SMALLER):
            _capture(caller, cases[largest])
            caller(cases[smallest])
            result = _call_on_garbage(caller, cases[largest])
        yield _latest_run(caller, largest, Runner.ENGINE_AFTER_SMALLER), result


def _run_specialized(
    plan: LoadedPlan, kernels: Path, cases: Sequence[Arrays], ends: Sequence[tuple[int, int]]
) -> Iterator[tuple[Run, Arrays]]:
    """Run each smallest and largest shape on the kernels that are specialized for it.

    TensorRT-RTX compiles those in the background, so a short check may never run them, though a
    server does.
    """
    caller = _reloaded(plan, kernels, graphs=False, specialization="EAGER")
    distinct = list(dict.fromkeys(case for pair in ends for case in pair))
    for case in progress.track("running specialized kernels", distinct):
        with _noting_a_crash(caller, case, Runner.SPECIALIZED):
            result = caller(cases[case])
        yield _latest_run(caller, case, Runner.SPECIALIZED), result


def _reloaded(plan: LoadedPlan, kernels: Path, **options: Any) -> Caller:
    """Return a caller with new execution contexts, which start from the saved `kernels`."""
    again = LoadedPlan(
        plan.trt, plan.engine, plan.device, kernels=[kernels], scratch=plan.scratch, **options
    )
    return Caller(again)


def _ends(
    cases: Sequence[Arrays], chosen: Sequence[int | None], interface: Interface
) -> list[tuple[int, int]]:
    """Return the smallest and the largest test case of each profile that is dynamic."""
    ends = []
    for profile, bounds in enumerate(interface.profiles):
        if bounds.width > 1 and (held := [i for i in _by_size(cases) if chosen[i] == profile]):
            ends.append((held[0], held[-1]))
    return ends


def _by_size(cases: Sequence[Arrays]) -> list[int]:
    return sorted(range(len(cases)), key=lambda i: sum(a.size for a in cases[i].values()))


def _run_decoder(caller: Caller, job: RunJob) -> tuple[list[Run], list[Arrays]]:
    """Run a decoder with a KV cache. The cache stays on the GPU, so only logits are returned."""
    decoder, results, runs = GpuDecoder(caller, job.specs), [], []
    dtypes = {each.name: each.dtype for each in caller.interface.inputs}
    encoded = [s.name for s in job.specs if s.kind != CACHE and s.name not in (TOKENS, PAST, NEW)]
    for case, arrays in enumerate(progress.track("running the plan", archive.load(job.inputs)[0])):
        if case not in job.steps[1:]:
            from_encoder = {name: np.asarray(arrays[name], dtypes[name], "C") for name in encoded}
            decoder.prepare(len(arrays[TOKENS]), decoder.hold(from_encoder))
        with _noting_a_crash(caller, case, Runner.ENGINE_WITH_CACHE):
            results.append({LOGITS: decoder.step(arrays, arrays[TOKENS])})
        runs.append(_latest_run(caller, case, Runner.ENGINE_WITH_CACHE))
    return runs, results


def _latest_run(caller: Caller, case: int, runner: Runner) -> Run:
    return Run(case=case, profile=caller.latest_profile, runner=runner)


@contextmanager
def _noting_a_crash(caller: Caller, case: int, runner: Runner) -> Iterator[None]:
    """Raise _KernelCrashed in place of any error that a kernel's crash causes inside the block."""
    try:
        yield
    except TrtbuildError as error:
        if status := caller.device.crash():
            raise _KernelCrashed(_latest_run(caller, case, runner), status) from error
        raise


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
        failed = runs[len(results) % len(runs)]
        if status := plan.device.crash():
            raise _KernelCrashed(failed, status) from error
        reason = log_of(trt).last_error() if log_of(trt).errors else first_line(error)
        shapes = dict(interface.extents(cases[failed.case]))
        raise AccuracyError(f"the plan failed to run on the shapes {shapes}: {reason}") from error
    return results


def _replayed(caller: Caller, inputs: Arrays, seconds: float) -> list[Arrays]:
    """Call the plan until it replays a CUDA graph, and then repeat the call for `seconds`.

    Return the first replay's outputs and, if later ones differ, those that differ most.
    """
    _capture(caller, inputs)
    return replays.extremes(partial(_call_on_garbage, caller, inputs), seconds)


def _capture(caller: Caller, inputs: Arrays) -> None:
    for _ in range(caller.plan.calls_before_recording + 1):  # The last of these captures the graph.
        _call_on_garbage(caller, inputs)


def _call_on_garbage(caller: Caller, inputs: Arrays) -> Arrays:
    """Call the plan with its buffers overwritten, so that earlier outputs cannot pass as new."""
    for buffer in caller.buffers.values():
        buffer.fill(0xFF, caller.stream)
    return caller(inputs)


def _copied(raw: Any, binding: Binding) -> Array:
    """Copy an output out of Polygraphy's reused buffer, as raw bytes so that bfloat16 works."""
    shape = tuple(raw.shape)
    return np.frombuffer(raw.array, binding.dtype, math.prod(shape)).reshape(shape).copy()


def _schedule(cases: Sequence[Arrays], interface: Interface) -> list[Run]:
    """List the runs to make: each test case in each optimization profile that covers it.

    Within a profile, the test cases go from the smallest to the largest, and back again.
    """
    extents = [interface.extents(arrays) for arrays in cases]
    for each in extents:
        if interface.narrowest(each) is None:
            raise RecipeError(interface.describe_mismatch(each), key=("profiles",))
    growing, runs = _by_size(cases), []
    for profile, bounds in enumerate(interface.profiles):
        covered = [index for index in growing if bounds.holds(extents[index])]
        runs += [Run(case=index, profile=profile) for index in (*covered, *covered[-2::-1])]
    return runs
