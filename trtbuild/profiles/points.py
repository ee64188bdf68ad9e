"""Chooses the shapes at which a model is exported and checked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtbuild.profiles.optimization import Sizes, corner, describe, round_up
from trtbuild.recipe.schema.model import Profile, Span

_MOST_TRIED = 4096
_BISECTIONS = 5


@dataclass(frozen=True)
class Point:
    """One input shape to test the model at: its name, profile index and dimension sizes."""

    kind: str
    """The shape's or the edge case's name in docs/verification.md, such as `opt` or `step 3`."""
    profile: int
    sizes: Sizes

    @property
    def label(self) -> str:
        return f"profile {self.profile} {self.kind}" if self.sizes else self.kind

    @property
    def is_step(self) -> bool:
        """Return whether this is one of the consecutive calls that check a stateful model."""
        return self.kind.startswith("step ")

    @property
    def continues(self) -> bool:
        """Return whether this call of a stateful model takes its state from the previous call."""
        return self.is_step and self.kind != "step 1"

    @property
    def calls(self) -> int:
        """Return how many times in a row a stateful model is called with this test case's inputs.

        This is 1, unless `kind` names a range of calls: `step 17 to 2576` gives 2560.
        """
        first, _, last = self.kind.removeprefix("step ").partition(" to ")
        return int(last) - int(first) + 1 if self.is_step and last else 1

    def __str__(self) -> str:
        if self.sizes:
            return f"{self.label} ({describe(self.sizes)})"
        return "its fixed shape" if self.kind == "opt" else f"its fixed shape ({self.kind})"


def check_points(profiles: Sequence[Profile]) -> list[Point]:
    """Return the shapes to test: each profile's opt, min and max, and one small, unusual shape."""
    points: list[Point] = []
    for index, profile in enumerate(profiles or [{}]):
        shapes = {kind: corner(profile, kind) for kind in ("opt", "min", "max")}
        shapes["odd"] = small_sizes(profile)
        for kind, sizes in shapes.items():
            if not any(point.profile == index and point.sizes == sizes for point in points):
                points.append(Point(kind, index, sizes))
    return points


def edge_case_point(profiles: Sequence[Profile], batch: object, rows: int = 1) -> Point:
    """Return a small shape at which to test edge cases, such as all-zero inputs.

    The dimension named `batch` gets a size of about `rows`, and the others a size of about 8.
    """

    def size(span: Span, wanted: int) -> int:
        return next((each for each in _first_sizes(span) if each >= wanted), _first_sizes(span)[-1])

    profile = profiles[0] if profiles else {}
    sizes = {name: size(span, rows if name == batch else 8) for name, span in profile.items()}
    return Point("edge case", 0, sizes)


def step_point(number: int, sizes: Sizes) -> Point:
    return Point(f"step {number}", 0, sizes)


def equal_points(profile: Profile, index: int, seen: Sequence[Sizes]) -> list[Point]:
    """Return small test shapes in which two dynamic dimensions have the same size.

    A broadcast or a reshape that picks the wrong axis may fail only when two sizes are equal. A
    pair of dimensions is skipped if it is equal in one of the shapes in `seen` already.
    """
    points: list[Point] = []
    for one, other in itertools.combinations(profile, 2):
        if any(sizes[one] == sizes[other] > 1 for sizes in (*seen, *(p.sizes for p in points))):
            continue
        low, span = max(profile[one].min, profile[other].min, 2), profile[one]
        candidates = range(round_up(low, span), span.max + 1, span.step)
        if size := next(filter(profile[other].holds, candidates[:_MOST_TRIED]), None):
            points.append(Point("equal", index, small_sizes(profile) | {one: size, other: size}))
    return points


def largest_affordable(
    start: Sizes, profile: Profile, is_affordable: Callable[[Sizes], bool]
) -> Sizes:
    """Return the largest sizes, from `start` to the profile's max, that a CPU can afford to run.

    All dimensions grow together, and a bisection finds roughly where `is_affordable` turns false.
    """

    def at(progress: float) -> Sizes:
        sizes = {}
        for name, span in profile.items():
            wanted = max(start[name], 1) ** (1 - progress) * span.max**progress
            sizes[name] = start[name] + int((wanted - start[name] + 1e-6) // span.step) * span.step
        return sizes

    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_affordable(at(middle)) else (low, middle)
    return at(low) if low else start


def single_max_points(point: Point, profile: Profile) -> list[Point]:
    """Return cheaper test shapes to replace a max shape: one dimension at max, the rest at min."""
    smallest = corner(profile, "min")
    return [
        Point(f"max {name}", point.profile, smallest | {name: size})
        for name, size in point.sizes.items()
        if size != smallest[name]
    ]


def export_sizes(profiles: Sequence[Profile]) -> Sizes:
    """Return sizes near opt to trace the model at, avoiding 0, 1, equal sizes and opt itself.

    Tracing treats 0 and 1 as constants and equal sizes as one dimension. Models may also have
    shortcuts for their usual shape.
    """
    return max(
        map(_near_opt, profiles or [{}]), key=lambda sizes: sum(s > 1 for s in sizes.values())
    )


def _near_opt(profile: Profile) -> Sizes:
    sizes: Sizes = {}
    for name, span in profile.items():
        sizes[name] = min(
            filter(span.holds, (span.opt + steps * span.step for steps in range(-4, 5))),
            key=lambda s: (s < 2, s in sizes.values(), s == span.opt, abs(s - span.opt)),
        )
    return sizes


def small_sizes(profile: Profile) -> Sizes:
    """Return small, unusual sizes: where possible distinct, odd, and not the min, opt or max."""
    sizes: Sizes = {}
    for name, span in profile.items():
        sizes[name] = min(
            _first_sizes(span),
            key=lambda size: (
                size in (span.min, span.opt, span.max),
                size // span.step % 2 == 0,
                size in sizes.values(),
            ),
        )
    return sizes


def _first_sizes(span: Span) -> range:
    return span.sizes[:16]
