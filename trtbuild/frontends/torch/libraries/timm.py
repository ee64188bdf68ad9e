"""A timm model, with the input that its pretrained configuration states."""

from __future__ import annotations

import inspect

from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.calling.adapter import Loaded
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode


def load(settings: SourceSettings) -> Loaded:
    model = settings.model
    with usercode.blaming_user(f"loading {model.timm}", ("model", "timm")):
        import timm

        module = timm.create_model(model.timm, **{"pretrained": not model.weights, **model.args})
    channels, height, width = module.pretrained_cfg["input_size"]
    if size := model.args.get("img_size"):  # timm leaves the pretrained size in `pretrained_cfg`
        height, width = (size, size) if isinstance(size, int) else size
    shape = ("batch", model.args.get("in_chans", channels), height, width)
    name = next(iter(inspect.signature(module.forward).parameters))
    return Loaded(module.eval(), [TensorSpec(name=name, dtype="float32", shape=shape)])
