"""Infers the inputs that a transformers model is usually called with, from its config."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from trtbuild import logs
from trtbuild.data.generated import generate
from trtbuild.frontends.torch.calling.arguments import parameters
from trtbuild.frontends.torch.calling.arrays import to_torch
from trtbuild.records.graph import TensorSpec

Shape = tuple[int | str, ...]
_TRIAL_SIZES = {
    "batch": 1,
    "sequence": 8,
    "height": 128,
    "width": 128,
    "samples": 16000,
    "frames": 200,  # No model has this many features, so the two axes cannot be confused.
}
_CHARACTERS = 128  # A model with no vocabulary reads code points.
_WIDTHS_OF_FEATURES = (
    "feature_projection_input_dim",
    "input_feat_per_channel",
    "num_mel_bins",
    "feature_size",
    "input_feat_size",
)


def usual_inputs(
    method: Any, config: Any, ranged: Collection[str]
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Infer the required and the optional inputs of a transformers model, and return both lists.

    The names alone do not settle this: `pixel_values` may be an image or a video, and some models
    need an image as well as text. So `method` is called on each combination, and the smallest one
    that runs is taken as required. `ranged` names the dimensions that the profiles make dynamic.
    """
    takes = list(parameters(method))
    candidates = {
        name: [TensorSpec(name=name, dtype="float32", shape=s) for s in shapes]
        for name in takes
        if (shapes := list(_shapes(name, config, ranged)))
    }
    has_tokens = "input_ids" in takes or _setting(config, "vocab_size", "text")
    tokens = _token_inputs(config) if has_tokens else {}
    if "input_ids" in takes:
        candidates["input_ids"] = [tokens["input_ids"]]
    mask = [tokens["attention_mask"]] if "attention_mask" in takes and tokens else []
    names = sorted(candidates, key=takes.index)
    choices = [
        [*specs, *(mask if "input_ids" in subset else [])]
        for count in (1, 2)
        for subset in itertools.combinations(names, count)
        for specs in itertools.product(*(candidates[name] for name in subset))
    ]
    working = (each for each in choices if len(choices) == 1 or _runs(method, each))
    needed = next(working, choices[0] if choices else [])
    known = tokens | {name: specs[0] for name, specs in candidates.items()}
    unused = set(takes) - {spec.name for spec in needed}
    return needed, [spec for name, spec in known.items() if name in unused]


def _setting(config: Any, name: str, part: str) -> Any:
    """Look up the attribute `name` in a transformers config, or else in its nested configs.

    `part` is `text`, `vision` or `audio`, and selects a sub-config such as `vision_config`.
    """
    holders = (f"{part}_config", "encoder", "encoder_config", "backbone_config")
    parts = (getattr(config, each, None) for each in holders)
    found = (getattr(each, name, None) for each in (config, *parts))
    return next((each for each in found if each is not None), None)


def _token_inputs(config: Any) -> dict[str, TensorSpec]:
    limits = {
        "input_ids": _setting(config, "vocab_size", "text") or _CHARACTERS,
        "attention_mask": 2,
        "token_type_ids": _setting(config, "type_vocab_size", "text") or 2,
        "position_ids": _setting(config, "max_position_embeddings", "text"),
    }
    return {
        name: TensorSpec(
            name=name,
            dtype="int64",
            shape=("batch", "sequence"),
            range=(0, limit) if limit and limit > 0 else None,
        )
        for name, limit in limits.items()
    }


def _shapes(name: str, config: Any, ranged: Collection[str]) -> Iterator[Shape]:
    """Yield the shapes that the argument `name` may have, the most likely first."""

    def audio(setting: str) -> Any:
        return _setting(config, setting, "audio")

    match name:
        case "pixel_values" | "pixel_values_videos":
            channels = _setting(config, "num_channels", "vision") or 3
            image = (channels, *_image_size(config, ranged))
            frames = _setting(config, "num_frames", "vision") or getattr(
                config, "frames_per_clip", 0
            )
            if frames:
                yield "batch", frames, *image
            yield "batch", *image
            yield "batch", 2, *image  # Keypoint matchers take a pair of images.
        case "input_values":
            if audio("num_mel_bins") and audio("max_length"):
                yield "batch", audio("max_length"), audio("num_mel_bins")
            yield "batch", "samples"
            yield "batch", audio("audio_channels") or 1, "samples"
        case "input_features":
            if audio("num_mel_bins") and audio("max_source_positions"):
                yield "batch", audio("num_mel_bins"), 2 * audio("max_source_positions")
            for width in filter(None, map(audio, _WIDTHS_OF_FEATURES)):
                yield "batch", "frames", width
                yield "batch", width, "frames"
        case "past_values" if length := getattr(config, "context_length", None):
            yield "batch", length, getattr(config, "num_input_channels", 1)
            yield "batch", length


def _image_size(config: Any, ranged: Collection[str]) -> Shape:
    size = _setting(config, "image_size", "vision")
    sizes = (size, size) if isinstance(size, int) else tuple(size or ())
    if len(sizes) != 2 or {"height", "width"} <= set(ranged):
        return "height", "width"
    return sizes


def trial_arguments(inputs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Return a small random tensor for each input spec, by name, for a trial call of the model."""
    return {name: to_torch(each) for name, each in generate(inputs, _TRIAL_SIZES, seed=0).items()}


def _runs(method: Any, inputs: Sequence[TensorSpec]) -> bool:
    arguments = trial_arguments(inputs)
    try:
        with torch.no_grad(), logs.python_silenced():
            method(**arguments)
    except Exception:  # A model can reject its inputs with any kind of error.
        return False
    return True
