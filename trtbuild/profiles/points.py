"""The shapes at which a model is exported and checked."""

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
    kind: str
    """The shape's or the edge case's name in docs/verification.md, such as `opt` or `step 3`."""
    profile: int
    sizes: Sizes

    @property
    def label(self) -> str:
        return f"profile {self.profile} {self.kind}" if self.sizes else self.kind

    @property
    def is_step(self) -> bool:
        """Whether it is one of the calls in a row that check a model with state."""
        return self.kind.startswith("step ")

    @property
    def continues(self) -> bool:
        """Whether its state is what the case before gave."""
        return self.is_step and self.kind != "step 1"

    @property
    def calls(self) -> int:
        """How many calls in a row get its inputs: more than one for `step 17 to 2576`."""
        first, _, last = self.kind.removeprefix("step ").partition(" to ")
        return int(last) - int(first) + 1 if self.is_step and last else 1

    def __str__(self) -> str:
        if self.sizes:
            return f"{self.label} ({describe(self.sizes)})"
        return "its fixed shape" if self.kind == "opt" else f"its fixed shape ({self.kind})"


def check_points(profiles: Sequence[Profile]) -> list[Point]:
    """Opt, min, max and an odd size of every profile, without repeats."""
    points: list[Point] = []
    for index, profile in enumerate(profiles or [{}]):
        shapes = {kind: corner(profile, kind) for kind in ("opt", "min", "max")}
        shapes["odd"] = small_sizes(profile)
        for kind, sizes in shapes.items():
            if not any(point.profile == index and point.sizes == sizes for point in points):
                points.append(Point(kind, index, sizes))
    return points


def edge_case_point(profiles: Sequence[Profile], batch: object, rows: int = 1) -> Point:
    """A cheap shape for the hard samples: the fewest rows, each long enough to be padded."""

    def size(span: Span, wanted: int) -> int:
        return next((each for each in _first_sizes(span) if each >= wanted), _first_sizes(span)[-1])

    profile = profiles[0] if profiles else {}
    sizes = {name: size(span, rows if name == batch else 8) for name, span in profile.items()}
    return Point("edge case", 0, sizes)


def step_point(number: int, sizes: Sizes) -> Point:
    return Point(f"step {number}", 0, sizes)


def equal_points(profile: Profile, index: int, seen: Sequence[Sizes]) -> list[Point]:
    """Return a small shape for each pair of dimensions that can be equal, and are not in `seen`.

    A broadcast or a reshape that picks the wrong axis may fail at no other shape.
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
    """Grow the sizes of `start` toward their max, all at one rate, as far as the cost allows."""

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


def edges(point: Point, profile: Profile) -> list[Point]:
    """Cheaper stand-ins for a max shape: each dimension at its max, the others at their min."""
    smallest = corner(profile, "min")
    return [
        Point(f"max {name}", point.profile, smallest | {name: size})
        for name, size in point.sizes.items()
        if size != smallest[name]
    ]


def export_sizes(profiles: Sequence[Profile]) -> Sizes:
    """A shape near opt with nothing special about it.

    Tracing takes 0 and 1 for constants and equal sizes for one, and models have shortcuts and
    caches for the shape that they usually get.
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
    """Small sizes that nothing was tuned for: odd multiples of the step, no two alike."""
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
    return range(span.min, span.max + 1, span.step)[:16]
