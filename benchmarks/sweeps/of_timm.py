"""The smallest model of each family in timm's registry, with random weights, in fp16."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import timm
import torch
from safetensors.torch import save_model

from benchmarks.sweeps.judging import Skipped, build, judge, settle, skipping_if_it_fails

_MOST_PARAMETERS = 150_000_000
_MOST_WEIGHED = 12


def subjects() -> list[str]:
    return sorted(timm.list_modules())


@torch.no_grad()
def examine(family: str, folder: Path) -> str:
    with skipping_if_it_fails("torch cannot run it"):
        torch.manual_seed(0)
        model = timm.create_model(name := _smallest(family)).eval()
        image_shape = model.pretrained_cfg["input_size"]
        settle(model, lambda: model(torch.randn(4, *image_shape)))
        save_model(model, str(weights := folder / "weights.safetensors"))
    recipe = {"model": {"timm": name, "weights": str(weights)}, "precision": "fp16"}
    manifest = build(recipe | {"profiles": [{"batch": [1, 1, 4]}]}, folder)
    (given,), (result,) = manifest.bindings.inputs, manifest.bindings.outputs
    expected = {result.name: model(images := torch.randn(2, *image_shape))}
    return f"{name}: {judge(manifest, folder, {given.name: images.numpy()}, expected)}"


def _smallest(family: str) -> str:
    """Return the smallest of a dozen models that are spread over the family.

    The `test_` models are left out, since they are toys for timm's own tests.
    """
    names, counts = timm.list_models(module=family, exclude_filters="test_*"), {}
    for name in names[:: len(names) // _MOST_WEIGHED + 1]:
        with suppress(Exception), torch.device("meta"):
            counts[name] = sum(each.numel() for each in timm.create_model(name).parameters())
    if min(counts.values(), default=0) > _MOST_PARAMETERS:
        raise Skipped("its smallest model is too large")
    return min(counts, key=counts.__getitem__) if counts else names[0]
