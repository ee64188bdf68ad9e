"""Groups a module's recorded calls by the graph that they need. Each group becomes one recipe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trtbuild.data import Arrays
from trtbuild.errors import first_line
from trtbuild.frontends.torch.calling.arguments import containers_in
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.programs.calls import NeedsTorch, tensors_in
from trtbuild.programs.recording import samples
from trtbuild.programs.recording.dimensions import CallShapes, Dimensions
from trtbuild.programs.recording.recorder import (
    MOST_NUMBER_SETS,
    MOST_RECIPES,
    TOO_MANY_GRAPHS,
    CallGroup,
    RecordedCall,
    RecordedModule,
    numbers_in,
)
from trtbuild.programs.rehearsal import rehearse
from trtbuild.programs.shapes import profile_entry

_WIDENED = {"float16": "float32", "bfloat16": "float32"}


@dataclass(frozen=True)
class Variant:
    """The calls to a module that one plan can take: the same inputs, and the same constants."""

    dtypes: dict[str, str]
    """Each input's dtype in the fp32 model."""
    constants: dict[str, Any]
    """The constants that differ from the arguments' defaults."""
    seen: Counter[CallShapes]
    samples: list[Callable[[], Arrays]]
    containers: dict[str, Any]
    is_in_fp16: bool
    """Whether all float inputs and outputs are float16, so that the plan's bindings can be too."""
    numbers: tuple[str, ...] = ()
    """The inputs that the program passes as Python numbers."""

    def recipe_keys(self, dimensions: Dimensions) -> dict[str, Any]:
        """Return the keys of a recipe that describe these calls."""
        inputs: dict[str, Any] = {
            name: {"shape": dimensions.shapes[name]}
            | ({} if dtype == "float32" else {"dtype": dtype})
            for name, dtype in self.dtypes.items()
        }
        profile = {name: profile_entry(span) for name, span in dimensions.profile.items()}
        return {
            "inputs": inputs | {name: {"value": value} for name, value in self.constants.items()},
            "profiles": [profile] if profile else [],
            "bindings": {"float32": "float16"} if self.is_in_fp16 else {},
        }


def variants_of(recorded: RecordedModule) -> list[Variant]:
    """Return the plans that a module needs, or raise NeedsTorch if plans cannot stand in for it."""
    if recorded.obstacle:
        raise NeedsTorch(recorded.obstacle)
    found = [each for group in recorded.groups.values() for each in _split(recorded, group)]
    if len(found) > MOST_RECIPES:
        raise NeedsTorch(TOO_MANY_GRAPHS)
    return found


def _split(recorded: RecordedModule, group: CallGroup) -> Iterator[Variant]:
    """Yield a variant for each set of Python numbers or, if there are many, one for them all."""
    kept = group.samples.kept()
    if len(group.shapes) <= MOST_NUMBER_SETS:
        for numbers, seen in group.shapes.items():
            chosen = [each for each in kept if numbers_in(each.outline) == numbers]
            yield _variant(recorded, chosen, seen, ())
    else:
        yield _variant(recorded, kept, group.seen, tuple(sorted(group.varying)))


def _variant(
    recorded: RecordedModule,
    calls: list[RecordedCall],
    seen: Counter[CallShapes],
    numbers: tuple[str, ...],
) -> Variant:
    with calls[0].restored() as call:
        try:
            result = rehearse(recorded.module, recorded.forward, call)
        except NeedsTorch:
            raise
        except Exception as error:  # This is the user's code, which may raise anything.
            raise NeedsTorch(f"fails when a call is made again: {first_line(error)}") from error
    floats = (t for t in (*call.tensors.values(), *tensors_in(result)) if t.is_floating_point())
    dtypes = {name: dtype_name(each) for name, each in call.tensors.items()}
    dtypes |= {name: _dtype_of(call.constants[name]) for name in numbers}
    defaults = recorded.reader.defaults
    return Variant(
        dtypes={name: _WIDENED.get(dtype, dtype) for name, dtype in dtypes.items()},
        constants={
            name: value
            for name, value in call.constants.items()
            if name not in numbers and not (name in defaults and defaults[name] == value)
        },
        seen=Counter({(*shapes, *[()] * len(numbers)): n for shapes, n in seen.items()}),
        samples=[partial(_arrays, each, numbers) for each in calls],
        containers=containers_in(call.arguments),
        is_in_fp16=set(map(dtype_name, floats)) == {"float16"} and not numbers,
        numbers=numbers,
    )


def _arrays(call: RecordedCall, numbers: tuple[str, ...]) -> Arrays:
    values = {name: call.outline.constants[name] for name in numbers}
    return samples.read(call.file.path) | {n: np.array(v, _dtype_of(v)) for n, v in values.items()}


def _dtype_of(number: int | float) -> str:
    return "int64" if isinstance(number, int) else "float32"
