"""Looks up each output's accuracy limits: from the recipe, or the defaults for its precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trtbuild.accuracy.arithmetic import Arithmetic, lowered
from trtbuild.accuracy.tensors.quantities import class_axis
from trtbuild.data import Array
from trtbuild.errors import Key, RecipeError
from trtbuild.recipe.precision import Precision, lowest
from trtbuild.recipe.schema.accuracy import Criteria, OutputLimits
from trtbuild.records.manifest import Bindings
from trtbuild.tracking import usercode

DEFAULT_TOLERANCE = {
    Precision.FP32: 1e-3,
    Precision.TF32: 5e-3,
    Precision.FP16: 1e-2,
    Precision.BF16: 5e-2,
    Precision.INT8: 0.2,
    Precision.FP8: 0.2,
    Precision.INT4: 0.4,
}


@dataclass(frozen=True)
class Limits:
    """Holds the tolerances and other accuracy limits that a graph or a plan must meet."""

    arithmetic: Arithmetic | Precision
    """The lowest precision of each output, or one precision for all of them."""
    criteria: Criteria
    scale: float = 1
    """A factor on every tolerance."""
    _functions: dict[str, Callable[[Array, Array], float]] = field(default_factory=dict)

    @classmethod
    def of_build(cls, bindings: Bindings, arithmetic: Precision, criteria: Criteria) -> Limits:
        """Return the accuracy limits for a finished build, from its saved records.

        `arithmetic` is the precision to assume for an output that has none recorded.
        """
        by_output = {each.name: each.arithmetic or arithmetic for each in bindings.outputs}
        return cls(by_output, criteria)

    def with_tf32(self) -> Limits:
        """Return the limits of a plan that may round the operands of fp32 matmuls to TF32."""
        if isinstance(self.arithmetic, Precision):
            return replace(self, arithmetic=lowest(self.arithmetic, Precision.TF32))
        return replace(self, arithmetic=lowered(self.arithmetic, [Precision.TF32]))

    def scaled(self, factor: float) -> Limits:
        return replace(self, scale=self.scale * factor)

    def for_edge_case(self) -> Limits:
        """Return the limits for synthetic edge cases, which are never tighter than the defaults."""
        return _EdgeCaseLimits(self.arithmetic, self.criteria, self.scale)

    def of(self, output: str) -> OutputLimits:
        """Return one output's limits. Those under `verify.outputs` override the general ones."""
        specific = self.criteria.outputs.get(output, OutputLimits())
        pairs = (*self.criteria, *specific)
        given = {k: v for k, v in pairs if v is not None and k in OutputLimits.model_fields}
        return OutputLimits.model_construct(**given)

    def precision(self, output: str) -> Precision:
        """Return the lowest precision that an output is computed in. Integers count as fp32."""
        return lowest(self._arithmetic_of(output), Precision.FP32)

    def is_exact(self, output: str) -> bool:
        """Return whether an output must match exactly: it is integer-only, with no limits set."""
        is_named = output in self.criteria.outputs
        return self._arithmetic_of(output) == Precision.EXACT and not is_named

    def default_tolerance(self, output: str) -> float:
        return DEFAULT_TOLERANCE[self.precision(output)]

    def tolerance(self, output: str) -> float:
        if self.is_exact(output) and not self.criteria.metric:
            return 0
        given = self.of(output).tolerance
        return self.scale * (self.default_tolerance(output) if given is None else given)

    def key(self, output: str, limit: str) -> Key:
        """Return the recipe key that sets this limit for this output, for use in an error."""
        is_specific = getattr(self.criteria.outputs.get(output), limit, None) is not None
        return ("verify", "outputs", output, limit) if is_specific else ("verify", limit)

    def axis(self, output: str, rank: int) -> int:
        """Return the output's axis of classes or channels."""
        axis = self.of(output).axis
        if axis is not None and not -rank <= axis < rank:
            raise RecipeError(
                f"output `{output}` has {rank} dimension(s), so it has no axis {axis}",
                key=self.key(output, "axis"),
            )
        return class_axis(rank) if axis is None else axis

    def users_error(self, output: str, actual: Array, expected: Array) -> float:
        """Call the user's `verify.metric` on an output, and return its result."""
        key, metric = self.key(output, "metric"), str(self.of(output).metric)
        if metric not in self._functions:
            with usercode.imported(metric, key) as function:
                self._functions[metric] = function
        with usercode.blaming_user(f"the metric of `{output}`", key):
            return float(self._functions[metric](actual.copy(), expected.copy()))

    def _arithmetic_of(self, output: str) -> Precision:
        if isinstance(self.arithmetic, Precision):
            return self.arithmetic
        return self.arithmetic.get(output, Precision.FP32)


class _EdgeCaseLimits(Limits):
    def of(self, output: str) -> OutputLimits:
        asked = super().of(output)
        tolerance = max(asked.tolerance or 0, self.default_tolerance(output))
        return OutputLimits.model_construct(tolerance=tolerance, metric=asked.metric)
