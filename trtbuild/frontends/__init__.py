"""The model as the user has it. Only this package imports torch, transformers and timm."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from trtbuild.errors import require
from trtbuild.frontends.source import Source
from trtbuild.recipe import Recipe


def open_source(recipe: Recipe) -> AbstractContextManager[Source]:
    if recipe.model.onnx:
        from trtbuild.frontends.onnx import OnnxSource

        return nullcontext(OnnxSource(recipe.model.onnx, recipe))
    if recipe.model.huggingface:
        require("huggingface", "transformers")
    if recipe.model.timm:
        require("timm", "timm")
    require("torch", "torch", "onnxscript", "safetensors")
    from trtbuild.frontends.torch.source import open_torch_source

    return open_torch_source(recipe)
