"""Saves and restores the inputs that a build was checked on, so `verify` needs no model or data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases, save_cases
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.data import state_values
from trtbuild.data.edge_cases import EDGE_CASES, SCALE_GUESSES, make_edge_case
from trtbuild.data.fitting import Sample, fit
from trtbuild.data.generated import generate
from trtbuild.graph import input_usage
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.optimization import corner
from trtbuild.profiles.points import Point, check_points, small_sizes
from trtbuild.records.build_view import BuildView
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest

_MOST_SAMPLES_STORED = 64


def save_inputs(path: Path, cases: Sequence[Case]) -> None:
    """Save the test cases' inputs, so that `verify` can run on a machine without the data set."""
    samples = [case for case in cases if case.point.kind == "sample"]
    count = min(len(samples), _MOST_SAMPLES_STORED)
    kept = {id(samples[index * len(samples) // count]) for index in range(count)}
    stored = (case for case in cases if case.point.kind != "sample" or id(case) in kept)
    save_cases(path, [Case(case.point, case.inputs) for case in stored])


def answered(manifest: Manifest, graph: gs.Graph, samples: Path | None) -> list[Case]:
    """Return the build's test cases, with expected outputs from running `graph` on the CPU.

    The inputs come from the file `samples`, or else are generated. Raises CannotLoad if onnxruntime
    cannot load the graph.
    """
    session, specs = Session(emulated(graph)), with_kinds(manifest.bindings.inputs, {})
    checked = manifest.accuracy[0].cases
    too_costly = [Point(c.kind, c.profile, c.sizes) for c in checked if c.method == "shapes"]
    if samples and checked:
        asked = load_cases(samples)
    else:
        asked = list(_generated(manifest, specs, graph, too_costly))
    cases: list[Case] = []
    for case in progress.track("running onnxruntime", asked):
        if case.point in too_costly:
            cases.append(case)
            continue
        inputs, outputs = case.inputs, cases[-1].expected if cases else {}
        try:
            for _ in range(case.point.calls):
                if case.point.continues:
                    inputs = inputs | state_values.fed_back(specs, outputs)
                outputs = session(inputs)
        except RunFailed:
            if not case.is_edge_case:  # A model may reject an edge case that is generated anew.
                raise
        else:
            cases.append(replace(case, inputs=inputs, expected=outputs))
    return cases


def in_each_decoder_profile(manifest: Manifest, prompt: Case) -> Iterator[Case]:
    """Yield a prompt and a decode step for each profile of a decoder's plan, if there is one.

    The saved calls, of which `prompt` is the first, all have one batch size. But each profile has
    kernels and weights of its own, and may be wrong alone. The calls follow the prompt's text,
    since rounding errors can be much larger on pad tokens, or on a sequence's first token.
    """
    if (generation := manifest.generation) is None:
        return
    view = BuildView(manifest)
    samples, specs = [Sample("", prompt.inputs, {})], view.interface.inputs
    length = next(str(spec.shape[1]) for spec in specs if spec.name == generation.tokens)
    of_the_encoder = corner(view.parts[0].profiles[0].dimensions, "opt")
    for index, profile in enumerate(view.parts[-1].profiles):
        sizes = of_the_encoder | small_sizes(profile.dimensions)
        if sizes[length] == 1:  # The step that follows the prompt runs in this profile.
            sizes[length] = prompt.inputs[generation.tokens].shape[1]
        yield Case(Point("step 1", index, sizes), fit(samples, specs, sizes))
        if sizes[length] < generation.capacity:
            tokens = fit(samples, specs, sizes | {length: sizes[length] + 1})[generation.tokens]
            step = Point("step 2", index, sizes | {length: 1})
            yield Case(step, {generation.tokens: tokens[:, -1:]})


def _generated(
    manifest: Manifest, specs: Sequence[TensorSpec], graph: gs.Graph, too_costly: Sequence[Point]
) -> Iterator[Case]:
    """Generate test inputs at the shapes that the manifest says were checked.

    If it lists none, the shapes are derived from the optimization profiles.
    """
    points = [Point(each.kind, each.profile, each.sizes) for each in manifest.accuracy[0].cases]
    profiles = [each.dimensions for each in manifest.profiles if each.is_the_recipes]
    for seed, point in enumerate(points or check_points(profiles), 1):
        inputs = {} if point in too_costly else generate(specs, point.sizes, seed)
        if point.kind in EDGE_CASES:
            changed = (
                input_usage.unconstrained_inputs(graph, specs)
                if point.kind in SCALE_GUESSES
                else specs
            )
            inputs = make_edge_case(point.kind, inputs, changed, point.sizes) or inputs
        yield Case(point, inputs)
