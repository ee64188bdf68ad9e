"""The inputs that a stored build was checked on. Neither the model nor its data is needed."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.session import Session
from trtbuild.data import state
from trtbuild.data.generated import generate
from trtbuild.data.hard import HARD, hardened
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.points import Point, check_points
from trtbuild.records.accuracy import CaseCheck
from trtbuild.records.manifest import Manifest


def answered(manifest: Manifest, graph: gs.Graph, samples: Path | None) -> list[Case]:
    """With the answers of the build's own graph. Raises CannotLoad if no CPU runs that."""
    session = Session(emulated(graph))
    stored = load_cases(samples) if samples and manifest.accuracy[0].cases else []
    shapes = manifest.accuracy[0].cases or _unanswered(manifest)
    cases, specs = [], with_kinds(manifest.bindings.inputs, {})
    for index, checked in enumerate(progress.track("running onnxruntime", shapes)):
        point = Point(checked.kind, checked.profile, checked.sizes)
        if checked.method == "shapes":
            cases.append(Case(point, stored[index].inputs if stored else {}))
            continue
        inputs = stored[index].inputs if stored else generate(specs, point.sizes, index + 1)
        if point.kind in HARD and not stored:
            inputs = hardened(point.kind, inputs, specs, point.sizes) or inputs
        if point.continues:
            inputs = inputs | state.fed_back(specs, cases[-1].expected)
        cases.append(Case(point, inputs, session(inputs)))
    return cases


def _unanswered(manifest: Manifest) -> list[CaseCheck]:
    """The usual shapes, for a build whose source gave no reference and so lists none."""
    points = check_points([p.dimensions for p in manifest.profiles if p.is_the_recipes])
    return [CaseCheck(**asdict(point)) for point in points]
