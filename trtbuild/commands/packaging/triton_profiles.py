"""Predicts which profile Triton picks for a request, to decide which ones its config lists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import PlanProfile


@dataclass(frozen=True)
class ProfileChooser:
    """Reproduces the rule by which Triton's TensorRT backend picks an optimization profile."""

    inputs: Sequence[TensorSpec]
    profiles: Sequence[PlanProfile]
    batch: str | None
    """The dimension along which Triton batches, if it does."""

    def offered(self) -> list[int]:
        """Return the profiles to list. A copy replaces its original, which would win ties."""
        copied = {each.repeats for each in self.profiles}
        return [index for index in range(len(self.profiles)) if index not in copied]

    def never_picked(self) -> list[int]:
        """Return the exact profiles that Triton would not pick, even for their one shape."""
        offered = self.offered()
        exact = (index for index in offered if self.profiles[index].is_exact)
        return [
            i for i in exact if self.pick(corner(self.profiles[i].dimensions, "opt"), offered) != i
        ]

    def a_shape_for(self, index: int, listed: Sequence[int]) -> Sizes:
        """Return this profile's opt, min or max shape, preferring one that Triton routes to it."""
        corners = [corner(self.profiles[index].dimensions, at) for at in ("opt", "min", "max")]
        return next((each for each in corners if self.pick(each, listed) == index), corners[0])

    def pick(self, sizes: Sizes, listed: Sequence[int]) -> int | None:
        holding = (
            index
            for index in sorted(listed)
            if all(s.min <= sizes[n] <= s.max for n, s in self.profiles[index].dimensions.items())
        )
        return min(holding, key=lambda index: self._distance(sizes, index), default=None)

    def _distance(self, sizes: Sizes, index: int) -> int:
        """Return Triton's distance from a request to a profile's opt shape.

        The backend's comparison is shifted by one: it pairs each axis of the opt shape with the
        previous axis of the request.
        """
        opt, rows = corner(self.profiles[index].dimensions, "opt"), sizes.get(self.batch or "", 1)
        pairs = (
            pair
            for spec in self.inputs
            for pair in zip(
                (*spec.values_at(opt), *spec.shape_at(opt)),
                (*spec.values_at(sizes), rows, *spec.shape_at(sizes)),
                strict=False,
            )
        )
        return sum(abs(one - other) for one, other in pairs)
