"""Works out a torch model's inputs and its call, from the recipe and what its library knows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtbuild.data import state
from trtbuild.errors import RecipeError
from trtbuild.frontends.torch import arguments, buffers, saved
from trtbuild.frontends.torch.adapter import Invocation, Loaded
from trtbuild.frontends.torch.arrays import to_numpy
from trtbuild.profiles.signature import complete, refine, with_state
from trtbuild.recipe.model import Input
from trtbuild.recipe.settings import ExportSettings
from trtbuild.records.graph import TensorSpec


def of(module: Any, model: Loaded, settings: ExportSettings) -> tuple[list[TensorSpec], Invocation]:
    method = settings.model.method
    takes = arguments.parameters(arguments.find_method(module, method))
    hints = {spec.name: spec for spec in (*model.hints, *model.optional)}
    constants = {
        name: arguments.constant(name, given, takes.get(name), hints.get(name))
        for name, given in settings.inputs.items()
        if given.is_constant
    }
    listed = {name: each for name, each in settings.inputs.items() if name not in constants}
    held = [
        buffers.find(module, name, output, [*listed])
        for name, output in settings.state.items()
        if not (name.partition(".")[0] in takes and name in (*listed, *hints))
        and not (name in listed and name not in dict(buffers.candidates(module)))
    ]
    described = {each.name: listed.pop(each.name, Input()) for each in held}
    if isinstance(module, saved.Program):
        inputs = refine([spec for spec in module.inputs if spec.name not in constants], listed)
    else:
        inputs = [complete(n, each, hints.get(n)) for n, each in _given(listed, model).items()]
        inputs = [spec for spec in inputs if spec.name not in constants]
    inputs += [_as_input(each.name, each.release(module), described[each.name]) for each in held]
    invocation = Invocation(
        inputs=[spec.name for spec in inputs],
        outputs=settings.outputs,
        method=method,
        constants=constants,
        derived=model.derived,
        buffers=held,
        convert=model.convert,
    )
    return with_state(inputs, settings.state), invocation


def names_given(inputs: Mapping[str, Input], model: Loaded) -> Sequence[str]:
    """Every argument that the call will have: the plan's inputs, and the constants."""
    listed = {name: each for name, each in inputs.items() if not each.is_constant}
    return list(dict.fromkeys([*_given(listed, model), *inputs]))


def _given(listed: dict[str, Input], model: Loaded) -> dict[str, Input]:
    """A recipe that lists only optional inputs adds them to the usual ones."""
    if listed.keys() <= {spec.name for spec in model.optional}:
        return {spec.name: Input() for spec in model.hints} | listed
    return listed


def _as_input(name: str, value: Any, given: Input) -> TensorSpec:
    """A buffer has the shape and the first value that the model gave it, unless the recipe says."""
    if not torch.is_tensor(value):
        if given.shape is None:
            raise RecipeError(
                f"`{name}` holds no tensor before the first call, so its shape is not known",
                fix=f"it starts as zeros, once you add:\ninputs:\n  {name}: {{shape: [...]}}",
                key=("state", name),
            )
        return complete(name, given)
    start = to_numpy(value)
    initial = state.as_initial(start)
    return complete(
        name,
        given,
        TensorSpec(name=name, dtype=start.dtype.name, shape=start.shape, initial=initial),
    )
