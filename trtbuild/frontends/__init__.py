"""The model as the user has it. Only this package imports torch and the model libraries."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from trtbuild.errors import require
from trtbuild.frontends.source import Source
from trtbuild.recipe.settings import ExportSettings


def open_source(settings: ExportSettings) -> AbstractContextManager[Source]:
    if settings.model.onnx:
        from trtbuild.frontends.onnx import OnnxSource

        return nullcontext(OnnxSource(settings.model.onnx, settings))
    if settings.model.huggingface:
        require("huggingface", "transformers")
    if settings.model.sentence_transformers:
        require("sentence-transformers", "sentence_transformers")
    if settings.model.diffusers:
        require("diffusers", "diffusers")
    if settings.model.timm:
        require("timm", "timm")
    require("torch", "torch", "onnxscript", "safetensors")
    from trtbuild.frontends.torch.source import open_torch_source

    return open_torch_source(settings)
