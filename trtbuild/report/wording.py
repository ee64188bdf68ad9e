"""Builds the phrases that the terminal summary and the report files share."""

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
from trtbuild.records.graph import ConvertedFlow, PassReport, TensorSpec
from trtbuild.records.manifest import Manifest, PlanProfile

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Make `text` safe to print or to put in a report.

    Secrets are hidden. Control characters, such as terminal escapes, and other characters that XML
    forbids become U+FFFD.
    """
    return _UNPRINTABLE.sub("\ufffd", secrets.hidden(text))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 run" or "3 runs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def headline(manifest: Manifest) -> str:
    gpu = f" on {manifest.gpu.name}" if manifest.gpu else ""
    return f"{manifest.recipe['precision']} for {manifest.target}{gpu}"


def interface_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yield (label, text) summary rows for a build's inputs, outputs, profiles and buckets."""
    if manifest.hub:
        yield "model", str(manifest.hub)
    yield from (("input", line) for line in _tensor_lines(manifest.bindings.inputs))
    yield from (("output", line) for line in _tensor_lines(manifest.bindings.outputs))
    if generation := manifest.generation:
        chunks = f"prefilled in chunks of up to {generation.longest_piece}"
        yield "KV cache", f"{generation.capacity} tokens per sequence, {chunks}"
    yield from ((f"profile {index}", line) for index, line in enumerate(profile_lines(manifest)))
    yield from (("buckets", line) for line in _bucket_lines(manifest))
    if manifest.padding is None:
        return
    for grid in manifest.padding.grids:
        counts = " and ".join(f"{len(sizes)} sizes of {name}" for name, sizes in grid.sizes.items())
        yield "size grid", f"`Engine` pads calls in profile {grid.profile} up to {counts}"


def sample_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yield (label, text) summary rows that count the sample data files read, by file extension."""
    for each in manifest.samples:
        kinds = ", ".join(f"{count} {suffix}".strip() for suffix, count in each.suffixes.items())
        read = f"read {sum(each.suffixes.values())} of {counted(each.files, 'file')}"
        text = f"{read}: {kinds}" if kinds else read
        if each.subfolders:
            text += f", including the subfolders {listed(each.subfolders, 3)}"
        yield "samples", text if each.key == "data" else f"for calibration, {text}"


def warnings_of(manifest: Manifest) -> list[str]:
    """Return a build's warnings. If it has several plans, each plan's warnings are included."""
    parts = BuildView(manifest).named_parts
    of_parts = (f"{name}: {each}" for name, part in parts.items() for each in part.warnings)
    return [*manifest.warnings, *of_parts]


def _tensor_lines(specs: Sequence[TensorSpec]) -> Iterator[str]:
    """Yield a line for each tensor. KV cache tensors of the same shape share one line."""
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
        yield f"{text}, and {len(others)} more like it" if others else text


def profile_lines(manifest: Manifest) -> tuple[str, ...]:
    return tuple(describe(each.dimensions) + _roles(each) for each in manifest.profiles)


def _roles(profile: PlanProfile) -> str:
    """Return a note to print after an optimization profile, such as " (a copy of 0)", or "".

    The note says which profile trtbuild derived this one from, and whether it is a bucket: a fixed
    shape that smaller inputs are padded up to.
    """
    roles = []
    if profile.specializes is not None:
        roles.append(f"exact, from {profile.specializes}")
    if profile.repeats is not None:
        roles.append(f"a copy of {profile.repeats}")
    if profile.pads_from is not None:
        lowest = {n: s for n, s in profile.pads_from.items() if s < profile.dimensions[n].max}
        roles.append(f"bucket, padded from {describe(lowest)}" if lowest else "bucket")
    return f" ({'; '.join(roles)})" if roles else ""


def _bucket_lines(manifest: Manifest) -> Iterator[str]:
    if manifest.padding and manifest.recipe["builder"]["buckets"] != "off":
        for name, reason in manifest.padding.refused.items():
            yield f"`{name}` is never padded, since {reason}"
    if cost := manifest.bucket_cost:
        yield f"{_footprint(cost.with_buckets)}; without them, {_footprint(cost.without_buckets)}"
    if manifest.padding and manifest.recipe["builder"]["buckets"] == "auto":
        chosen = [each.dimensions for each in manifest.profiles if each.pads_from is not None]
        sizes = {n: sorted({c[n].max for c in chosen}) for n in manifest.padding.dimensions}
        line = json.dumps(sizes if chosen else "off")
        how = "by timing" if manifest.gpu else "without timing, as there is no GPU"
        yield f"{len(chosen)} chosen {how}. To pin them, add this under `builder`:\nbuckets: {line}"


def _footprint(each: Footprint) -> str:
    plan = f"a plan of {filesize.decimal(each.plan_bytes)}"
    if each.device_memory is None:
        return plan
    return (
        f"{plan}, {filesize.decimal(each.device_memory)} on the GPU, {each.warm_up_s:.1f} s warm-up"
    )


def pass_notes(report: PassReport, *, declined: bool) -> list[str]:
    """Return lines that say what one graph rewrite pass changed.

    With `declined`, the lines also say why the pass left other nodes unchanged.
    """
    notes = ["skipped"] if report.skipped else list(report.changes)
    return notes + [f"not applied, since {each}" for each in report.declined if declined]


def conversion_note(flow: ConvertedFlow) -> str:
    """Say in a line what a Python branch or loop became, and how the checks went through it."""
    op = {"Where": "a select", "If": "an If", "Loop": "a Loop"}[flow.op]
    decided_by = "data" if flow.on_data else "a size"
    note = f"{flow.function} ({flow.line}): `{flow.keyword}` on {decided_by} as {op}"
    if flow.trips:
        counts = f"{len(flow.trips)} trip counts, from {flow.trips[0]} to {flow.trips[-1]}"
        return f"{note}; checked at {counts if flow.trips[1:] else counted(flow.trips[0], 'trip')}"
    if len(flow.sides) == 1:
        return f"{note}; checked only where it is {str(flow.sides[0]).lower()}"
    return f"{note}; {'checked both ways' if flow.sides else 'not reached'}"


def check_details(check: StageCheck) -> str:
    """Summarize the accuracy check of one build stage in a line: what ran, and the worst error."""
    compared = [case for case in check.cases if case.method == "values"]
    details = [counted(len(compared), "run")] if compared else []
    if check.samples_read is not None:
        details.append(f"{check.samples_judged} of {counted(check.samples_read, 'sample')} checked")
    if check.worst_error is not None:
        details.append(f"worst error {check.worst_error:.2g}")
    if check.allowances:
        details.append(f"allowances used: {', '.join(check.allowances)}")
    if detections := check.detections:
        details.append(
            str(detections) if detections.expected else "no confident detections to compare"
        )
    for sizes in dict.fromkeys(describe(c.sizes) for c in check.cases if c.method == "shapes"):
        how = (
            "ran, but was not compared"
            if check.stage == "engine"
            else "checked by shape inference only"
        )
        details.append(f"{sizes} {how}")
    return "; ".join([*details, check.note] if check.note else details)
