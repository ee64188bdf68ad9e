"""Translates RNN, GRU and LSTM layers directly to the ONNX ops, for the dynamo exporter.

That exporter cannot trace a packed sequence, and needs seconds for each ordinary layer.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

# These are the indices of torch's gates, listed in ONNX's gate order.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


class PaddedSequence(NamedTuple):
    """Stands in for PackedSequence during export, as a padded tensor and its sequence lengths.

    The batch is not sorted by length, since ONNX's recurrent ops accept any order.
    """

    steps: Tensor
    lengths: Tensor


@contextmanager
def translating_layers(model: nn.Module) -> Iterator[None]:
    """Patch torch's recurrent layers and packing functions for the duration of an export."""
    layers = (part for part in model.modules() if isinstance(part, nn.RNN | nn.GRU | nn.LSTM))
    weights = {layer: _weights(layer) for layer in layers if not layer.proj_size}
    with ExitStack() as patches:
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            forward = partialmethod(_forward, kind.forward, weights)
            patches.enter_context(mock.patch.object(kind, "forward", forward))
        for name, replacement in (("pack_padded_sequence", _pack), ("pad_packed_sequence", _pad)):
            original = getattr(nn.utils.rnn, name)
            for module in list(sys.modules.values()):  # Models usually import these by name.
                if isinstance(module, ModuleType) and vars(module).get(name) is original:
                    patches.enter_context(mock.patch.object(module, name, replacement))
        yield


def _pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: Any = 0) -> Any:
    return PaddedSequence(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths))


def _pad(
    sequence: PaddedSequence,
    batch_first: bool = False,
    padding_value: float = 0,
    total_length: Any = None,
) -> tuple[Tensor, Tensor]:
    """Replace `pad_packed_sequence`.

    Without `total_length`, the result keeps the length that the input had before packing, since a
    plan's shapes cannot depend on data.
    """
    steps, lengths = sequence
    step = torch.arange(steps.shape[0] if total_length is None else total_length)
    steps = steps[step.clamp(max=steps.shape[0] - 1)]
    is_padding = (step[:, None] >= lengths)[(..., *[None] * (steps.dim() - 2))]
    steps = steps.masked_fill(is_padding, padding_value)
    return steps.transpose(0, 1) if batch_first else steps, lengths.long()


def _forward(layer: Any, original: Any, weights: Any, input: Any, hx: Any = None) -> Any:
    is_packed = isinstance(input, PaddedSequence)
    if layer not in weights or not (is_packed or input.dim() == 3):
        return original(layer, input, hx)
    swaps = layer.batch_first and not is_packed
    steps, lengths = input if is_packed else (input.transpose(0, 1) if swaps else input, None)
    lengths = None if lengths is None else lengths.int()
    kind, directions = layer.mode.partition("_")[0], 1 + layer.bidirectional
    first_states = () if hx is None else hx if kind == "LSTM" else (hx,)
    last_states = []
    for depth, layer_weights in enumerate(weights[layer]):
        given = [state[depth * directions : (depth + 1) * directions] for state in first_states]
        steps, *states = _onnx_layer(layer, kind, steps, [*layer_weights, lengths, *given])
        steps = steps.transpose(1, 2).flatten(2)
        last_states.append(states)
    last = tuple(torch.cat(states) for states in zip(*last_states, strict=True))
    output = (
        PaddedSequence(steps, lengths) if is_packed else steps.transpose(0, 1) if swaps else steps
    )
    return output, last if kind == "LSTM" else last[0]


def _onnx_layer(layer: Any, kind: str, steps: Tensor, operands: list[Any]) -> Any:
    directions = 1 + layer.bidirectional
    attributes: dict[str, Any] = {
        "hidden_size": layer.hidden_size,
        "direction": "bidirectional" if layer.bidirectional else "forward",
    }
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if kind == "RNN":
        attributes["activations"] = [layer.nonlinearity.title()] * directions
    state = [directions, steps.shape[1], layer.hidden_size]
    shapes = [[steps.shape[0], *state], state, state][: 3 if kind == "LSTM" else 2]
    return torch.onnx.ops.symbolic_multi_out(
        kind, [steps, *operands], attributes, dtypes=[steps.dtype] * len(shapes), shapes=shapes
    )


def _weights(layer: Any) -> list[list[Tensor | None]]:
    """Return ONNX's W, R and B tensors for each layer of the stack.

    They are computed before the trace, so that they become constants in the graph.
    """
    order = list(_GATES[layer.mode.partition("_")[0]])

    def stacked(name: str) -> Tensor:
        names = [name, f"{name}_reverse"][: 1 + layer.bidirectional]
        both = torch.stack([getattr(layer, each).detach() for each in names])
        return both.unflatten(1, (len(order), -1))[:, order].flatten(1, 2)

    return [
        [
            stacked(f"weight_ih_l{n}"),
            stacked(f"weight_hh_l{n}"),
            torch.cat([stacked(f"bias_{x}h_l{n}") for x in "ih"], 1) if layer.bias else None,
        ]
        for n in range(layer.num_layers)
    ]
