"""Checks a `split` or `kv_cache` build end to end, calling its graphs as `Engine` calls them."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated, emulated_plan
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import Mismatch, check_cases
from trtbuild.cache.store import Cache
from trtbuild.data import Arrays, archive, state_values
from trtbuild.engine.runtime.chain import Chain, Link
from trtbuild.engine.runtime.decoder_loop import DecoderLoop
from trtbuild.engine.worker.engine_calls import CallsJob, CallsResult
from trtbuild.engine.worker.process import run_job
from trtbuild.errors import RecipeError, listed
from trtbuild.graph import random_ops, walk
from trtbuild.graph.io import files
from trtbuild.graph.ops import Ops
from trtbuild.pipeline.checks import replay
from trtbuild.pipeline.stages.plan import TF32
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.accuracy import Stage, StageCheck
from trtbuild.records.build_view import BuildView
from trtbuild.records.generation import LOGITS
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest

Paths = Mapping[str, Path]
"""Where each of a build's files is, by file name."""
_FIXES = {
    "whole": "each part is within its limits, and their errors add up: keep more layers in "
    "higher precision with `keep`, or choose a higher `precision`",
    "engine": "the graphs are right on the CPU, so a plan is at fault. Try a higher `precision` or "
    "another TensorRT release, and run `trtbuild selftest`",
}


class _EmulatedCache:
    """Holds a decoder's KV cache for `DecoderLoop`, and runs its ONNX graphs on the CPU."""

    def __init__(
        self, decoder: Session, inputs: Sequence[TensorSpec], encoder: Session | None
    ) -> None:
        self._decoder, self._inputs, self._encoder = decoder, inputs, encoder
        self._held: Arrays = {}

    def start(self, rows: int, context: Mapping[str, Any]) -> None:
        encoded = self._encoder(dict(context)) if self._encoder else {}
        self._held = encoded | state_values.initial(self._inputs, {"batch": rows})

    def step(self, piece: Arrays, like: Any) -> Any:
        outputs = self._decoder(piece | self._held)
        self._held |= state_values.fed_back(self._inputs, outputs)
        return outputs[LOGITS]


def _has_tf32(part: Manifest) -> bool:
    """Return whether a part's precision check has emulated TF32. An fp32 part has no such check."""
    is_left_out = any(each.name == TF32 for each in part.left_out)
    return bool(part.precision and part.recipe["builder"]["tf32"] and not is_left_out)


def emulation_of(
    manifest: Manifest, paths: Paths, *, with_gpu_error: bool = False
) -> Chain | DecoderLoop:
    """Return a callable that acts like the build's `Engine`, but runs its ONNX files on the CPU.

    `with_gpu_error` adds an estimate of a plan's own rounding, which a reference must not have.
    """

    def session(part: Manifest) -> Session:
        graph = files.load(paths[part.files["onnx"].name])
        if with_gpu_error:
            return Session(emulated_plan(graph, tf32=_has_tf32(part)))
        return Session(emulated(graph))

    parts = BuildView(manifest).parts
    sessions = list(map(session, parts))
    if manifest.generation is None:
        return Chain(
            [Link.of(*pair) for pair in zip(sessions, parts, strict=True)], manifest.bindings
        )
    encoder = sessions[0] if manifest.generation.has_encoder else None
    cache = _EmulatedCache(sessions[-1], parts[-1].bindings.inputs, encoder)
    return DecoderLoop(manifest.generation, cache, list(encoder.dtypes) if encoder else [])


def emulate(
    manifest: Manifest, paths: Paths, cases: Sequence[Case], *, with_gpu_error: bool = False
) -> Iterator[Arrays]:
    """Run the build's ONNX files end to end on the CPU, and yield each test case's outputs.

    Raises RunFailed if the inputs of a test case are rejected.
    """
    series = emulation_of(manifest, paths, with_gpu_error=with_gpu_error)
    for case in progress.track("calling the parts together", cases):
        if not case.point.continues:
            series.reset()
        try:
            yield series(case.inputs)
        except RecipeError as error:
            raise RunFailed(str(error)) from error


def reference_cases(manifest: Manifest, paths: Paths) -> list[Case]:
    """Load the build's saved test inputs, and run its ONNX files to get the expected outputs."""
    return _answered(manifest, paths, load_cases(paths[manifest.files["samples"].name]))


def cases_for_the_plans(manifest: Manifest, paths: Paths) -> list[Case]:
    """Return the `reference_cases`, and calls that reach every profile of a decoder's plan."""
    saved = load_cases(paths[manifest.files["samples"].name])
    return _answered(manifest, paths, [*saved, *replay.in_each_decoder_profile(manifest, saved[0])])


def _answered(manifest: Manifest, paths: Paths, cases: Sequence[Case]) -> list[Case]:
    answers = emulate(manifest, paths, cases)
    return [replace(case, expected=found) for case, found in zip(cases, answers, strict=True)]


def check_on_the_cpu(
    manifest: Manifest, paths: Paths, criteria: Criteria, cases: Sequence[Case]
) -> StageCheck:
    limits = Limits.of_build(manifest.bindings, manifest.arithmetic, criteria)
    cases = with_output_analysis(manifest, paths, cases)
    return _judged("whole", cases, emulate(manifest, paths, cases, with_gpu_error=True), limits)


def with_output_analysis(manifest: Manifest, paths: Paths, cases: Sequence[Case]) -> list[Case]:
    """Return the test cases with an analysis of each output, which decides how it is compared.

    The analysis needs a single graph, so the graphs of a `split` build are joined first. The test
    cases of a `kv_cache` build are returned unchanged.
    """
    if manifest.generation:
        return list(cases)
    graphs = [files.load(paths[each.files["onnx"].name]) for each in BuildView(manifest).parts]
    made: dict[str, gs.Tensor] = {}
    for graph in graphs:
        for tensor in graph.inputs:
            if (earlier := made.setdefault(tensor.name, tensor)) is not tensor:
                op = Ops(graph, f"{tensor.name}/joined")
                tensor.name += "/passed"
                op.replace(tensor, op.cast(earlier, walk.dtype_of(tensor)))
        made |= {tensor.name: tensor for tensor in graph.outputs}
    whole = graphs[-1]
    whole.nodes = [node for graph in graphs for node in graph.nodes]
    whole.inputs = [made[spec.name] for spec in manifest.bindings.inputs if spec.name in made]
    whole.outputs = [made[spec.name] for spec in manifest.bindings.outputs]
    walk.tidy(whole)
    return analyze_outputs(whole, cases)


def check_on_the_gpu(
    manifest: Manifest,
    paths: Paths,
    criteria: Criteria,
    builder: Builder,
    cases: Sequence[Case],
    cache: Cache,
) -> StageCheck:
    """Call the build's plans through `Engine` in a child process, and check the outputs."""
    scratch = cache.scratch()
    for file in manifest.plans:
        shutil.copyfile(paths[file.name], scratch / file.name)
    (described := scratch / f"{manifest.name}.json").write_text(
        manifest.model_dump_json(), encoding="utf-8"
    )
    archives = {name: scratch / f"{name}.npz" for name in ("inputs", "outputs")}
    job = CallsJob(
        module=manifest.tensorrt_module,
        options=builder,
        onnx=Path(),
        plan=described,
        cache=cache.folder,
        **archives,
    )
    dtypes = {
        s.name: s.dtype for each in BuildView(manifest).parts[::-1] for s in each.bindings.inputs
    }
    sent = [{n: v.astype(dtypes.get(n, v.dtype)) for n, v in case.inputs.items()} for case in cases]
    archive.save(job.inputs, sent, [case.point.continues for case in cases])
    run_job(job, CallsResult)
    noisy = _incomparable_outputs(manifest, paths)
    cases = [case.without(noisy) for case in with_output_analysis(manifest, paths, cases)]
    if not any(case.expected for case in cases):
        names = listed(sorted(noisy & _outputs(manifest)))
        note = f"it ran, but was not compared, as random numbers or a plugin decide {names}"
        return StageCheck(stage="engine", status="not run", note=note)
    limits = Limits.of_build(manifest.bindings, manifest.arithmetic, criteria)
    limits = limits.with_tf32() if builder.tf32 else limits
    return _judged("engine", cases, archive.load(job.outputs)[0], limits)


def _judged(
    stage: Stage, cases: Sequence[Case], results: Iterable[Arrays], limits: Limits
) -> StageCheck:
    try:
        return check_cases(cases, results, limits).require_passed(stage)
    except Mismatch as error:
        error.fix, error.key = _FIXES[stage], ("precision",)
        raise


def _outputs(manifest: Manifest) -> set[str]:
    return {spec.name for spec in manifest.bindings.outputs}


def _incomparable_outputs(manifest: Manifest, paths: Paths) -> set[str]:
    """Return the outputs that depend on a random op or a plugin, and so cannot be compared.

    In a `split` build, that op may be in an earlier graph than the output.
    """
    found: set[str] = set()
    if manifest.generation:
        return found
    for part in BuildView(manifest).parts:
        if found & {spec.name for spec in part.bindings.inputs}:
            found |= _outputs(part)
        else:
            graph = files.load(paths[part.files["onnx"].name])
            found |= random_ops.reached(graph) | plugins.reached(graph)
    return found
