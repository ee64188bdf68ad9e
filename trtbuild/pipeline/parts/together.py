"""Checks the parts of a build together, called as their user calls them."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.check import Mismatch, compare
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.session import RunFailed, Session
from trtbuild.data import Arrays, archive, state
from trtbuild.engine.runtime.chain import Chain, Link
from trtbuild.engine.runtime.generation import Generating
from trtbuild.engine.worker.calls import Called, CallsJob
from trtbuild.engine.worker.process import run_job
from trtbuild.errors import RecipeError, listed
from trtbuild.graph import files, noise
from trtbuild.recipe import Recipe
from trtbuild.records.accuracy import Stage, StageCheck
from trtbuild.records.generation import LOGITS
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest

Paths = Mapping[str, Path]
"""By file name."""
_FIXES = {
    "whole": "each part is within its limits, and their errors add up: hold more layers with "
    "`keep`, or choose a higher `precision`",
    "engine": "the graphs are right on the CPU, so a plan is at fault. Try a higher `precision` or "
    "another TensorRT release, and run `trtbuild selftest`",
}


class _EmulatedCache:
    def __init__(
        self, decoder: Session, inputs: Sequence[TensorSpec], encoder: Session | None
    ) -> None:
        self._decoder, self._inputs, self._encoder = decoder, inputs, encoder
        self._held: Arrays = {}

    def start(self, rows: int, context: Mapping[str, Any]) -> None:
        encoded = self._encoder(dict(context)) if self._encoder else {}
        self._held = encoded | state.initial(self._inputs, {"batch": rows})

    def step(self, piece: Arrays, like: Any) -> Any:
        outputs = self._decoder(piece | self._held)
        self._held |= state.fed_back(self._inputs, outputs)
        return outputs[LOGITS]


def emulation_of(manifest: Manifest, paths: Paths) -> Chain | Generating:
    """What `Engine` would be for this build, with its ONNX files in place of its plans."""
    parts = manifest.each_part
    sessions = [Session(emulated(files.load(paths[each.files["onnx"].name]))) for each in parts]
    if manifest.generation is None:
        return Chain(
            [Link.of(*pair) for pair in zip(sessions, parts, strict=True)], manifest.bindings
        )
    encoder = sessions[0] if manifest.generation.has_encoder else None
    cache = _EmulatedCache(sessions[-1], parts[-1].bindings.inputs, encoder)
    return Generating(manifest.generation, cache, list(encoder.dtypes) if encoder else [])


def emulate(manifest: Manifest, paths: Paths, cases: Sequence[Case]) -> Iterator[Arrays]:
    series = emulation_of(manifest, paths)
    for case in progress.track("calling the parts together", cases):
        if not case.point.continues:
            series.reset()
        try:
            yield series(case.inputs)
        except (RunFailed, RecipeError) as error:
            raise Mismatch("whole", case, f"it fails to run: {error}") from error


def answered_again(manifest: Manifest, paths: Paths) -> list[Case]:
    """The build's own calls, answered by its ONNX files. Needs neither the model nor its data."""
    cases = load_cases(paths[manifest.files["samples"].name])
    answers = emulate(manifest, paths, cases)
    return [replace(case, expected=found) for case, found in zip(cases, answers, strict=True)]


def check_on_the_cpu(
    manifest: Manifest, paths: Paths, recipe: Recipe, cases: Sequence[Case]
) -> StageCheck:
    limits = Limits(manifest.arithmetic, recipe.verify)
    return _judged("whole", cases, emulate(manifest, paths, cases), limits)


def check_on_the_gpu(
    manifest: Manifest, paths: Paths, recipe: Recipe, cases: Sequence[Case], scratch: Path
) -> StageCheck:
    for file in manifest.plans:
        shutil.copyfile(paths[file.name], scratch / file.name)
    (described := scratch / f"{manifest.name}.json").write_text(
        manifest.model_dump_json(), encoding="utf-8"
    )
    archives = {name: scratch / f"{name}.npz" for name in ("inputs", "outputs")}
    job = CallsJob(
        module=manifest.tensorrt_module,
        options=recipe.builder,
        onnx=Path(),
        plan=described,
        **archives,
    )
    dtypes = {s.name: s.dtype for each in manifest.each_part[::-1] for s in each.bindings.inputs}
    sent = [{n: v.astype(dtypes.get(n, v.dtype)) for n, v in case.inputs.items()} for case in cases]
    archive.save(job.inputs, sent, [case.point.continues for case in cases])
    run_job(job, Called)
    noisy = _noisy(manifest, paths)
    cases = [
        replace(c, expected={n: v for n, v in c.expected.items() if n not in noisy}) for c in cases
    ]
    if not any(case.expected for case in cases):
        names = listed(sorted(noisy & _outputs(manifest)))
        note = f"it ran, but draws its own noise, so nothing compares with {names}"
        return StageCheck(stage="engine", status="not run", note=note)
    uses_tf32 = manifest.arithmetic == "fp32" and recipe.builder.tf32
    limits = Limits("tf32" if uses_tf32 else manifest.arithmetic, recipe.verify)
    return _judged("engine", cases, archive.load(job.outputs)[0], limits)


def _judged(
    stage: Stage, cases: Sequence[Case], results: Iterable[Arrays], limits: Limits
) -> StageCheck:
    try:
        checks = [compare(stage, *pair, limits) for pair in zip(cases, results, strict=True)]
    except Mismatch as error:
        error.fix, error.key = _FIXES[stage], ("precision",)
        raise
    return StageCheck(stage=stage, status="passed", cases=tuple(checks))


def _outputs(manifest: Manifest) -> set[str]:
    return {spec.name for spec in manifest.bindings.outputs}


def _noisy(manifest: Manifest, paths: Paths) -> set[str]:
    """The outputs that a part's own noise reaches, and all outputs of a part that reads one."""
    found: set[str] = set()
    for part in () if manifest.generation else manifest.each_part:
        if found & {spec.name for spec in part.bindings.inputs}:
            found |= _outputs(part)
        else:
            found |= noise.reached(files.load(paths[part.files["onnx"].name]))
    return found
