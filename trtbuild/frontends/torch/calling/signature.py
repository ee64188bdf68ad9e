"""Works out a torch model's inputs and how to call it, from the recipe and the model's library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from trtbuild.data import state_values
from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.calling import arguments, buffers
from trtbuild.frontends.torch.calling.adapter import Invocation
from trtbuild.frontends.torch.calling.arrays import to_numpy
from trtbuild.frontends.torch.loading import saved_models
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.profiles.signature import complete, refine, with_state
from trtbuild.recipe.schema.model import Input, Profile
from trtbuild.records.graph import TensorSpec


def of(
    module: Any, model: LoadedModel, settings: SourceSettings
) -> tuple[list[TensorSpec], Invocation]:
    """Return the specs of the plan's inputs, and the description of how to call the model."""
    method = settings.model.method
    parameters = arguments.parameters(arguments.find_method(module, method))
    hints = {spec.name: spec for spec in (*model.hints, *model.optional)}
    constants = {name: each for name, each in settings.inputs.items() if each.is_constant}
    listed = {name: each for name, each in settings.inputs.items() if name not in constants}
    state_buffers = [
        buffers.find(module, name, output, [*listed])
        for name, output in settings.state.items()
        if not (name.partition(".")[0] in parameters and name in (*listed, *hints))
        and not (name in listed and name not in dict(buffers.candidates(module)))
    ]
    described = {each.name: listed.pop(each.name, Input()) for each in state_buffers}
    if isinstance(module, saved_models.SavedProgram):
        inputs = refine([spec for spec in module.inputs if spec.name not in constants], listed)
    else:
        given = _with_default_inputs(listed, model)
        for each in model.companions:
            if each.main in given and each.main not in constants:
                main = complete(each.main, given[each.main], hints.get(each.main))
                hints[each.example.name] = each.spec_for(main)
                given.setdefault(each.example.name, Input())
        inputs = [
            complete(n, each, hints.get(n)) for n, each in given.items() if n not in constants
        ]
    _refuse_longer_sequences(inputs, model.longest_sequence, settings.profiles)
    inputs += [
        _buffer_spec(each.name, each.release(module), described[each.name])
        for each in state_buffers
    ]
    invocation = Invocation(
        inputs=[spec.name for spec in inputs],
        outputs=settings.outputs,
        method=method,
        constants={
            name: arguments.constant(name, each, parameters.get(name), hints.get(name), inputs)
            for name, each in constants.items()
        },
        buffers=state_buffers,
        convert=model.convert,
        containers=model.containers,
    )
    return with_state(inputs, settings.state), invocation


def _with_default_inputs(listed: dict[str, Input], model: LoadedModel) -> dict[str, Input]:
    """Return the inputs that the recipe lists, plus the model's default inputs where needed.

    The defaults, such as `input_ids`, are added if the recipe lists nothing, or lists only extras
    such as `token_type_ids`.
    """
    additions = {spec.name for spec in (*model.optional, *(c.example for c in model.companions))}
    if listed.keys() <= additions:
        return {spec.name: Input() for spec in model.hints} | listed
    return dict(listed)


def _refuse_longer_sequences(
    inputs: Sequence[TensorSpec], limit: int | None, profiles: Sequence[Profile]
) -> None:
    tokens = next((spec for spec in inputs if spec.name == "input_ids"), None)
    if not limit or tokens is None or not tokens.shape:
        return
    size = tokens.shape[-1]
    for index, profile in enumerate(profiles or [{}]):
        longest = profile[size].max if isinstance(size, str) and size in profile else size
        if isinstance(longest, int) and longest > limit:
            raise RecipeError(
                f"the plan would take {longest} tokens, but sentence-transformers' `encode` cuts "
                f"each text at the model's max_seq_length of {limit}",
                fix=f"write {limit} or less as the largest length, and truncate to that when you "
                "tokenize; or raise the limit with `args: {processor_kwargs: "
                f"{{model_max_length: {longest}}}}}`",
                key=("profiles", index, size) if isinstance(size, str) else ("inputs", tokens.name),
            )


def _buffer_spec(name: str, value: Any, given: Input) -> TensorSpec:
    """Return the input spec of a state buffer.

    The shape and initial value come from the model, unless the recipe overrides them.
    """
    if not torch.is_tensor(value):
        if given.shape is None:
            raise RecipeError(
                f"`{name}` holds no tensor before the first call, so its shape is not known",
                fix=f"give its shape (it starts as zeros):\ninputs:\n  {name}: {{shape: [...]}}",
                key=("state", name),
            )
        return complete(name, given)
    start = to_numpy(value)
    initial = state_values.as_initial(start)
    return complete(
        name,
        given,
        TensorSpec(name=name, dtype=start.dtype.name, shape=start.shape, initial=initial),
    )
