"""The phrases that the terminal and the report files share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

from rich import filesize

from trtbuild.errors import listed
from trtbuild.profiles.optimization import describe
from trtbuild.recipe import secrets
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.buckets import Footprint
from trtbuild.records.build_view import BuildView
from trtbuild.records.graph import PassReport, TensorSpec
from trtbuild.records.manifest import Manifest, PlanProfile

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Remove secrets, and the characters that steer a terminal or that XML cannot hold."""
    return _UNPRINTABLE.sub("\ufffd", secrets.hidden(text))


def headline(manifest: Manifest) -> str:
    gpu = f" on {manifest.gpu.name}" if manifest.gpu else ""
    return f"{manifest.recipe['precision']} for {manifest.target}{gpu}"


def interface_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if manifest.hub:
        yield "model", str(manifest.hub)
    yield from (("input", line) for line in _tensor_lines(manifest.bindings.inputs))
    yield from (("output", line) for line in _tensor_lines(manifest.bindings.outputs))
    if facts := manifest.generation:
        yield (
            "cache",
            f"{facts.capacity} tokens a row, fed in pieces of at most {facts.longest_piece}",
        )
    yield from ((f"profile {index}", line) for index, line in enumerate(profile_lines(manifest)))
    yield from (("buckets", line) for line in _bucket_lines(manifest))


def sample_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    for each in manifest.samples:
        kinds = ", ".join(f"{count} {suffix}".strip() for suffix, count in each.suffixes.items())
        read = f"read {sum(each.suffixes.values())} of {each.files} file(s)"
        text = f"{read}: {kinds}" if kinds else read
        if each.subfolders:
            text += f", with those in {listed(each.subfolders, 3)}"
        yield "samples", text if each.key == "data" else f"for calibration, {text}"


def warnings_of(manifest: Manifest) -> list[str]:
    parts = BuildView(manifest).named_parts
    of_parts = (f"{name}: {each}" for name, part in parts.items() for each in part.warnings)
    return [*manifest.warnings, *of_parts]


def _tensor_lines(specs: Sequence[TensorSpec]) -> Iterator[str]:
    groups: dict[object, list[TensorSpec]] = {}
    for spec in specs:
        cache = re.fullmatch(r"(past|present|cross)_(key|value)_\d+", spec.name)
        groups.setdefault((cache[1], spec.shape) if cache else spec.name, []).append(spec)
    for first, *others in groups.values():
        text = str(first)
        if first.fed_by:
            text += f", state fed by {first.fed_by}"
        elif first.kind:
            text += f", {first.kind}" if first.of is None else f", {first.kind} of {first.of}"
            text += " (guessed)" if first.is_guessed else ""
        yield f"{text}, and {len(others)} like it" if others else text


def profile_lines(manifest: Manifest) -> tuple[str, ...]:
    return tuple(describe(each.dimensions) + _roles(each) for each in manifest.profiles)


def _roles(profile: PlanProfile) -> str:
    roles = [f"exact, from {profile.specializes}"] * (profile.specializes is not None)
    roles += [f"a copy of {profile.repeats}"] * (profile.repeats is not None)
    if profile.pads_from is not None:
        lowest = {n: s for n, s in profile.pads_from.items() if s < profile.dimensions[n].max}
        roles.append(f"bucket, padded from {describe(lowest)}" if lowest else "bucket")
    return f" ({'; '.join(roles)})" if roles else ""


def _bucket_lines(manifest: Manifest) -> Iterator[str]:
    for name, reason in manifest.padding.refused.items() if manifest.padding else ():
        yield f"`{name}` is never padded, since {reason}"
    if manifest.bucket_cost:
        own, plain = manifest.bucket_cost.with_buckets, manifest.bucket_cost.without_buckets
        yield f"{_footprint(own)}; without them, {_footprint(plain)}"
    if manifest.padding and manifest.recipe["builder"]["buckets"] == "auto":
        chosen = [each.dimensions for each in manifest.profiles if each.pads_from is not None]
        rungs = {n: sorted({c[n].max for c in chosen}) for n in manifest.padding.dimensions}
        line = json.dumps(rungs if chosen else "off")
        how = "by timing" if manifest.gpu else "with no GPU to time them"
        yield f"{len(chosen)} chosen {how}. To list the sizes under `builder`:\nbuckets: {line}"


def _footprint(each: Footprint) -> str:
    plan = f"a plan of {filesize.decimal(each.plan_bytes)}"
    if each.device_memory is None:
        return plan
    return (
        f"{plan}, {filesize.decimal(each.device_memory)} on the GPU, {each.warm_up_s:.1f} s warm-up"
    )


def pass_notes(report: PassReport, *, declined: bool) -> list[str]:
    notes = ["skipped"] if report.skipped else list(report.changes)
    return notes + [f"left alone, since {each}" for each in report.declined if declined]


def check_details(check: StageCheck) -> str:
    valued = [case for case in check.cases if case.method == "values"]
    details = [f"{len(valued)} run(s)"] if valued else []
    if check.samples_read is not None:
        details.append(f"{check.samples_read} sample(s) read, {check.samples_judged} judged")
    if check.worst_error is not None:
        details.append(f"worst error {check.worst_error:.2g}")
    if check.allowances:
        details.append(f"allowed for {', '.join(check.allowances)}")
    if found := check.detections:
        details.append(str(found) if found.expected else "no clear detection")
    for sizes in dict.fromkeys(describe(c.sizes) for c in check.cases if c.method == "shapes"):
        how = "ran, but has no reference" if check.stage == "engine" else "by shape inference only"
        details.append(f"{sizes} {how}")
    if (
        check.stage == "engine"
        and check.status == "not run"
        and not check.note.startswith("it ran")
    ):
        details.append("the plan was not run")
    return "; ".join([*details, check.note] if check.note else details)
