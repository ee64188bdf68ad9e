"""The limits that a stage must meet: the recipe's own, or the defaults of its precision."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from trtbuild.accuracy import detectors
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.detectors import Detector
from trtbuild.data import Array
from trtbuild.errors import Key, RecipeError
from trtbuild.recipe import usercode
from trtbuild.recipe.accuracy import OutputLimits, Verify

DEFAULT_TOLERANCE = {
    "fp32": 1e-3,
    "tf32": 5e-3,
    "fp16": 1e-2,
    "bf16": 5e-2,
    "int8": 0.2,
    "fp8": 0.2,
    "int4": 0.4,
}


@dataclass(frozen=True)
class Limits:
    """The tolerances and other limits that one stage must meet."""

    precision: str
    """The coarsest arithmetic in that stage: a key of DEFAULT_TOLERANCE."""
    verify: Verify
    _functions: dict[str, Callable[[Array, Array], float]] = field(default_factory=dict)

    def of(self, output: str) -> OutputLimits:
        """The limits of one output, where its own override the general ones."""
        own = self.verify.outputs.get(output, OutputLimits())
        pairs = (*self.verify, *own)
        given = {k: v for k, v in pairs if v is not None and k in OutputLimits.model_fields}
        return OutputLimits.model_construct(**given)

    def tolerance(self, output: str) -> float:
        given = self.of(output).tolerance
        return DEFAULT_TOLERANCE[self.precision] if given is None else given

    def for_hard_case(self, outputs: Iterable[str]) -> Limits:
        """A recipe's limits describe its real data, so here they can only loosen the default."""
        default = DEFAULT_TOLERANCE[self.precision]
        own = {name: OutputLimits(tolerance=max(default, self.tolerance(name))) for name in outputs}
        return Limits(self.precision, Verify(outputs=own))

    def detector(self, case: Case) -> Detector | None:
        """A model's own NMS is held to its exact rows in fp32, and is matched below that."""
        if nms := self.verify.task.nms:
            found = detectors.of_recipe(nms, case.expected)
        elif case.reading and case.reading.meaning.detector and self.precision != "fp32":
            found = case.reading.meaning.detector
        else:
            return None
        is_whole = case.expected.keys() >= set(found.outputs)
        return found if is_whole and not self.of(found.outputs[0]).metric else None

    def key(self, output: str, limit: str) -> Key:
        is_own = getattr(self.verify.outputs.get(output), limit, None) is not None
        return ("verify", "outputs", output, limit) if is_own else ("verify", limit)

    def axis(self, output: str, rank: int) -> int:
        axis = self.of(output).axis
        if axis is not None and not -rank <= axis < rank:
            raise RecipeError(
                f"output `{output}` has {rank} dimension(s), so no axis {axis}",
                key=self.key(output, "axis"),
            )
        return (1 if rank >= 4 else -1) if axis is None else axis

    def users_error(self, output: str, metric: str, actual: Array, expected: Array) -> float:
        key = self.key(output, "metric")
        if metric not in self._functions:
            with usercode.imported(metric, key) as function:
                self._functions[metric] = function
        with usercode.blaming_user(f"the metric of `{output}`", key):
            return float(self._functions[metric](actual.copy(), expected.copy()))
