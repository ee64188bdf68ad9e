"""The phrases that the terminal and the report files share."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trtbuild.profiles.optimization import describe
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import PassReport, TensorSpec
from trtbuild.records.manifest import Manifest

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without the characters that steer a terminal, or that XML cannot hold."""
    return _UNPRINTABLE.sub("\ufffd", text)


def headline(manifest: Manifest) -> str:
    gpu = f" on {manifest.gpu.name}" if manifest.gpu else ""
    return f"{manifest.recipe['precision']} for {manifest.target}{gpu}"


def interface_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    yield from (("input", f"{spec}{_meaning(spec)}") for spec in manifest.bindings.inputs)
    yield from (("output", str(spec)) for spec in manifest.bindings.outputs)
    yield from ((f"profile {index}", line) for index, line in enumerate(profile_lines(manifest)))


def _meaning(spec: TensorSpec) -> str:
    of = "" if spec.of is None else f" of {spec.of}"
    return f", {spec.kind}{of}{' (guessed)' * spec.is_guessed}" if spec.kind else ""


def profile_lines(manifest: Manifest) -> tuple[str, ...]:
    return tuple(
        describe(each.dimensions)
        + f" (exact, from {each.specializes})" * (each.specializes is not None)
        for each in manifest.profiles
    )


def pass_notes(report: PassReport, *, declined: bool) -> list[str]:
    notes = ["skipped"] if report.skipped else list(report.changes)
    return notes + [f"left alone, since {each}" for each in report.declined if declined]


def check_details(check: StageCheck) -> str:
    valued = [case for case in check.cases if case.method == "values"]
    details = [f"{len(valued)} run(s)"] if valued else []
    if check.worst_error is not None:
        details.append(f"worst error {check.worst_error:.2g}")
    for sizes in dict.fromkeys(describe(c.sizes) for c in check.cases if c.method == "shapes"):
        how = "ran, but has no reference" if check.stage == "engine" else "by shape inference only"
        details.append(f"{sizes} {how}")
    if check.stage == "engine" and check.status == "not run":
        details.append("the plan was not run")
    return "; ".join([*details, check.note] if check.note else details)
