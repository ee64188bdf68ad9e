"""Predicts which optimization profile Triton would pick for a request.

The prediction decides which of a plan's profiles are listed in `config.pbtxt`.
"""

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
        """Return the indices of the optimization profiles to list in Triton's config.

        trtbuild may have appended a copy of a profile to the plan. The original is then left out,
        since Triton breaks ties by the lowest index, and would prefer it to a fixed-shape profile.
        """
        copied = {each.repeats for each in self.profiles}
        return [index for index in range(len(self.profiles)) if index not in copied]

    def never_picked(self) -> list[int]:
        """Return the indices of fixed-shape profiles that Triton would skip even at their shape."""
        offered = self.offered()
        exact = (index for index in offered if self.profiles[index].is_exact)
        return [
            i for i in exact if self.pick(corner(self.profiles[i].dimensions, "opt"), offered) != i
        ]

    def a_shape_for(self, index: int, listed: Sequence[int]) -> Sizes:
        """Return dimension sizes that make Triton pick profile `index` from the `listed` profiles.

        The profile's opt, min and max sizes are tried in that order. If none works, return opt.
        """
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
        """Return how far a request's `sizes` are from the opt shape of profile `index`.

        Triton picks the profile with the smallest sum of absolute differences. This reproduces an
        off-by-one in its backend, which compares each axis of the opt shape with the previous axis
        of the request.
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
