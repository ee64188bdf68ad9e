"""The shapes at which a model is exported and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.profiles.optimization import Sizes, corner, describe
from trtbuild.recipe.model import Profile, Span


@dataclass(frozen=True)
class Point:
    kind: str
    """`min`, `opt`, `max`, `odd`, `max DIMENSION`, `branch`, `sample`, `step N` or a hard kind."""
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

    def __str__(self) -> str:
        return f"{self.label} ({describe(self.sizes)})" if self.sizes else "its fixed shape"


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


def hard_point(profiles: Sequence[Profile], batch: object) -> Point:
    """A cheap shape for the hard samples: the fewest rows, each long enough to be padded."""

    def size(span: Span, wanted: int) -> int:
        return next((each for each in _first_sizes(span) if each >= wanted), _first_sizes(span)[-1])

    profile = profiles[0] if profiles else {}
    return Point("hard", 0, {n: size(span, 1 if n == batch else 8) for n, span in profile.items()})


def step_point(number: int, sizes: Sizes) -> Point:
    return Point(f"step {number}", 0, sizes)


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
