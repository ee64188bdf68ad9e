"""Decides whether an output is right."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtbuild.accuracy import detections, metrics
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparison import Comparison
from trtbuild.accuracy.detectors import Detector
from trtbuild.accuracy.heads import Head
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.accuracy.meaning import ONE_HEAD, Reading
from trtbuild.accuracy.quantities import Layout, finite
from trtbuild.data import Array, Arrays
from trtbuild.recipe.fields import QUANTIZED
from trtbuild.records.accuracy import OutputCheck, Tally
from trtbuild.records.generation import LOGITS, PAST
from trtbuild.records.graph import count_of

_WORST = 1e9
_FAILED = 2.0  # the share of a limit that has no scale, once it is missed
_WORTH_SETTLING = 0.1  # of a limit; the precision search aims no lower
_NEAR_TIE = 4  # tolerances, of the spread of a row's logits
_NOISE_ALLOWED = 4  # times the reference's own
_STRAY_ELEMENTS = 2  # of one class, which may be ties that the graph does not show
_SMALLEST_CLASS = 16  # elements; a rarer class is judged as if it had this many


class _Finding(NamedTuple):
    share: float
    """Of one limit. Above 1 it is a problem."""
    problem: str


def judge_case(case: Case, actual: Arrays, limits: Limits) -> list[OutputCheck]:
    actual = as_long_as_counted(actual, case.expected)
    if (detector := limits.detector(case)) is None:
        return _judge_arrays(case, actual, limits)
    others = {name: each for name, each in case.expected.items() if name not in detector.outputs}
    found = _judge_detections(case, actual, detector, limits)
    return [found, *_judge_arrays(replace(case, expected=others), actual, limits)]


def as_long_as_counted(actual: Arrays, expected: Arrays) -> Arrays:
    """Without the padding of the outputs whose length varies in the source."""
    cut = dict(actual)
    for name in expected:
        if (key := count_of(name)) in actual and key not in expected:
            cut[name] = actual[name][tuple(map(slice, actual[key].tolist()))]
    return cut


def _judge_detections(
    case: Case, actual: Arrays, detector: Detector, limits: Limits
) -> OutputCheck:
    """A share of detections is judged over all cases. One case fails only if it is far off."""
    name = detector.outputs[0]
    check = OutputCheck(name=name, error=None, tolerance=limits.tolerance(name))
    try:
        if not all(np.isfinite(actual[each]).all() for each in detector.outputs):
            raise ValueError("holds NaN or infinity")
        pairs = list(zip(detector.pictures(actual), detector.pictures(case.expected), strict=True))
    except ValueError as error:
        return check.model_copy(update={"problem": str(error), "used_share": _WORST})
    if case.is_hard:  # on a flat picture most scores tie
        return check
    found = sum(
        (detections.tally(*pair, detector.thresholds, check.tolerance) for pair in pairs), Tally()
    )
    update: dict[str, object] = {"detections": found, "error": found.error / max(found.matched, 1)}
    if found.lost + found.gained > max(_STRAY_ELEMENTS, found.expected / 2):
        update |= {"problem": f"differs in its {found}", "used_share": _FAILED}
    return check.model_copy(update=update)


def _judge_arrays(case: Case, actual: Arrays, limits: Limits) -> list[OutputCheck]:
    if not case.is_hard:
        return _judge_outputs(case.expected, actual, limits, case.reading)
    # Quantized ranges and a user's metric are made for real data, which a hard case is not.
    is_quantized = limits.precision in QUANTIZED
    compared = {n: v for n, v in case.expected.items() if not (is_quantized or limits.of(n).metric)}
    if reading := case.reading:
        compared = {n: v for n, v in compared.items() if not reading.is_a_toss_up(n)}
    # No real call has only zeros cached before it, and the steps reach far positions too.
    if limits.verify.task.chooses_tokens and np.any(case.inputs.get(PAST, 0)):
        compared = {}
    checks = _judge_outputs(compared, actual, limits.for_hard_case(compared), case.reading)
    by_name = {check.name: check for check in checks}
    return [
        by_name.get(name) or _judge_finite(name, actual[name], expected, limits)
        for name, expected in case.expected.items()
    ]


def _judge_finite(name: str, actual: Array, expected: Array, limits: Limits) -> OutputCheck:
    is_sound = np.isfinite(actual).all()
    problem = None if is_sound else _gross_problem(actual, expected)
    share = _WORST if problem else 0
    return OutputCheck(
        name=name, error=None, tolerance=limits.tolerance(name), used_share=share, problem=problem
    )


def _judge_outputs(
    expected: Arrays, actual: Arrays, limits: Limits, reading: Reading | None
) -> list[OutputCheck]:
    """Ties and noise cost further runs, so they are looked into only if they matter."""

    def judged(name: str, reference: Array) -> OutputCheck:
        return judge(name, actual[name], reference, limits, reading)

    checks = {name: judged(name, values) for name, values in expected.items()}
    if reading is None:
        return list(checks.values())
    names = [name for name in checks if not limits.of(name).metric]
    decided = [name for name in names if reading.is_decided(name)]
    if any(checks[name].used_share > _WORTH_SETTLING for name in decided):
        tolerance = min(DEFAULT_TOLERANCE[limits.precision], *map(limits.tolerance, decided))
        expected = reading.across_ties(actual, expected, limits.precision, tolerance)
        checks |= {name: judged(name, expected[name]) for name in decided}
    for name in names:
        if checks[name].problem and checks[name].error and name in reading.meaning.layouts:
            noise = reading.noise(limits.precision).get(name)
            if noise is not None and noise.shape == expected[name].shape:
                reach = _NOISE_ALLOWED * noise
                step = np.clip(finite(actual[name]) - finite(expected[name]), -reach, reach)
                checks[name] = judged(name, expected[name] + step)
    return list(checks.values())


def judge(
    name: str, actual: Array, expected: Array, limits: Limits, reading: Reading | None = None
) -> OutputCheck:
    tolerance, metric = limits.tolerance(name), limits.of(name).metric
    check = OutputCheck(name=name, error=None, tolerance=tolerance)
    if problem := _gross_problem(actual, expected):
        return check.model_copy(update={"problem": problem, "used_share": _WORST})
    measures, quantity = [], ""
    if expected.dtype.kind in "biu":  # index 7 is no closer to 8 than to 700
        error = metrics.mismatch_share(actual, expected)
        findings = list(_integer_findings(actual, expected, error, tolerance))
        is_blank = bool(expected.any())
    else:
        if chooses_tokens := limits.verify.task.chooses_tokens and name == LOGITS:
            actual, expected = _centred(actual), _centred(expected)
        comparison = _comparison(name, actual, expected, limits, reading)
        error = float(comparison.errors.max(initial=0))
        quantity = comparison.worst_quantity()
        findings = list(_float_findings(comparison, quantity, limits.precision, tolerance))
        measures = list(_asked_for(name, actual, expected, limits))
        is_blank = error > 0.5
        if chooses_tokens:
            findings.append(_token_finding(actual, expected, tolerance))
    if metric:
        error, quantity = limits.users_error(name, metric, actual, expected), ""
        excess = f"scores {error:.3g} by your metric, and the tolerance is {tolerance:.3g}"
        findings = [_Finding(share_of(error, tolerance), excess)]
    if is_blank and not actual.any():
        findings.insert(0, _Finding(_FAILED, "is all zeros"))
    findings += [finding for _, _, finding in measures if finding]
    return check.model_copy(
        update={
            "error": error if math.isfinite(error) else None,
            "quantity": quantity or None,
            "used_share": max(finding.share for finding in findings),
            "metrics": {measure: value for measure, value, _ in measures},
            "problem": next((each.problem for each in findings if each.share > 1), None),
        }
    )


def share_of(error: float, allowed: float) -> float:
    """How much of a limit an error uses. An error that is not a number misses every limit."""
    if error <= allowed:
        return error / allowed if error > 0 else 0.0
    return min(error / allowed, _WORST) if error > allowed > 0 else _WORST


def _gross_problem(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if np.isnan(actual).any():
        return "holds NaN"
    infinite = np.isinf(actual) | np.isinf(expected)
    if (wrong := actual[infinite][actual[infinite] != expected[infinite]]).size:
        return "holds infinity" if np.isinf(wrong).any() else "has lost an infinity"
    return None  # a mask's minus infinity may be the right answer


def _comparison(
    name: str, actual: Array, expected: Array, limits: Limits, reading: Reading | None
) -> Comparison:
    if reading:
        layout, sources = reading.meaning.layouts[name], reading.sources(name, expected.shape)
    else:
        layout, sources = Layout.of([Head()], [(expected, ONE_HEAD)], [expected]), ONE_HEAD
    dead_band = min(limits.tolerance(name), DEFAULT_TOLERANCE[limits.precision])
    return Comparison(actual, expected, layout, sources, limits.precision, dead_band)


def _float_findings(
    comparison: Comparison, quantity: str, precision: str, tolerance: float
) -> Iterator[_Finding]:
    error, where = float(comparison.errors.max(initial=0)), quantity and f" in {quantity}"
    yield _Finding(
        share_of(error, tolerance),
        f"is off by {error:.3g} (relative L2){where}, and the tolerance is {tolerance:.3g}",
    )
    if lost := comparison.lost_channel(DEFAULT_TOLERANCE[precision]):
        yield _Finding(_FAILED, f"has lost channel {lost[1]} of axis {lost[0]}")
    for each in comparison.worst_slices():
        allowed = tolerance * (2 + 4 / math.sqrt(each.size))  # short slices vary more by chance
        yield _Finding(
            share_of(each.error, allowed),
            f"is off by {each.error:.3g} at index {each.index} of axis {each.axis}, "
            f"and one slice may be by {allowed:.3g}",
        )


def _centred(logits: Array) -> Array:
    """No softmax sees a row's offset, and a large one would hide the errors that it does see."""
    return logits.astype(np.float32) - finite(logits).mean(-1, keepdims=True, dtype=np.float32)


def _token_finding(actual: Array, expected: Array, tolerance: float) -> _Finding:
    """The best token may change only for one whose logit nearly ties with it."""
    chosen, best = actual.argmax(-1), expected.argmax(-1)
    gaps = expected.max(-1) - np.take_along_axis(expected, chosen[..., None], -1)[..., 0]
    shares = gaps / (finite(expected).std(-1) + 1e-30)
    row = int(shares.argmax())
    return _Finding(
        share_of(float(shares.flat[row]), _NEAR_TIE * tolerance),
        f"chooses token {chosen.flat[row]} in row {row}, where the source puts {best.flat[row]} "
        f"ahead of it by {gaps.flat[row]:.3g}",
    )


def _integer_findings(
    actual: Array, expected: Array, error: float, tolerance: float
) -> Iterator[_Finding]:
    excess = f"differs in {error:.1%} of its integers, and {tolerance:.1%} may"
    yield _Finding(share_of(error, tolerance), excess)
    if error:
        classes, wrong, counts = metrics.class_errors(actual, expected)
        shares = (wrong - _STRAY_ELEMENTS) / np.maximum(counts, _SMALLEST_CLASS)
        worst = shares.argmax()
        yield _Finding(
            share_of(float(shares[worst]), 2 * tolerance),
            f"has class {classes[worst]} wrong in {wrong[worst]} elements, "
            f"and the reference has {counts[worst]} of that class",
        )


def _asked_for(
    name: str, actual: Array, expected: Array, limits: Limits
) -> Iterator[tuple[str, float, _Finding | None]]:
    """The name and value of each measure that the recipe asks for, and how it meets its limit."""
    asked = limits.of(name)
    if not expected.size or not expected.ndim:
        return
    axis = limits.axis(name, expected.ndim)
    if (least := asked.cosine) is not None:
        value = metrics.cosine(finite(actual), finite(expected), axis)
        miss = f"has a cosine of {value:.6g}, and needs {least:.6g}"
        yield "cosine", value, _Finding(share_of(1 - value, 1 - least + 1e-12), miss)
    if (most := asked.worst_channel) is not None:
        errors = metrics.channel_errors(finite(actual), finite(expected), axis)
        value = float(errors.max())
        miss = f"is off by {value:.3g} in channel {errors.argmax()}, and {most:g} may be"
        yield "worst_channel", value, _Finding(share_of(value, most), miss)
    if asked.top_k is not None:
        value = metrics.top_k_agreement(finite(actual), finite(expected), asked.top_k.k, axis)
        yield "top_k", value, None
