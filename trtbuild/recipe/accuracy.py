"""The `data` and `verify` sections: what a result is checked on, and how close it must be."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trtbuild.recipe.fields import Section, absolute, folded, is_reference, reference

RANDOM = "random"


def _data_source(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if folded(value) == RANDOM:
        return RANDOM
    return reference(value) if is_reference(value) else absolute(value)


Data = Annotated[str, BeforeValidator(_data_source)]


class OutputLimits(Section):
    tolerance: float | None = Field(None, ge=0)
    """The largest relative L2 error or, for integers, share of elements that differ."""


class Verify(OutputLimits):
    export_tolerance: float | None = Field(None, ge=0)
    """The tolerance of the fp32 stages that come before a lower precision."""
    outputs: dict[str, OutputLimits] = Field(default_factory=dict)
    """Limits for single outputs."""
    require_engine: bool = False
    """Fail a build that could not run its plan."""
    max_gflops: float = Field(200, gt=0)
    """A max shape that costs more than this is checked on the CPU by shape inference."""
