"""Loads a timm model, and takes its input shape from its pretrained config."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.loading import missing_weights
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.recipe.schema.model import Model
from trtbuild.records.graph import TensorSpec
from trtbuild.records.hub import HubLocation
from trtbuild.tracking import usercode

_KEY = ("model", "timm")


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    model = settings.model
    with (
        missing_weights.left_out_by_state_dicts() as unfilled,  # timm only logs missing weights.
        usercode.blaming_user(f"loading {model.name}", _KEY),
    ):
        import timm

        module = timm.create_model(model.name, **{"pretrained": not model.weights, **model.args})
    channels, height, width = module.pretrained_cfg["input_size"]
    if size := model.args.get("img_size"):  # `pretrained_cfg` does not reflect `img_size`.
        height, width = (size, size) if isinstance(size, int) else size
    shape = ("batch", model.args.get("in_chans", channels), height, width)
    name = next(iter(inspect.signature(module.forward).parameters))
    yield LoadedModel(
        module.eval(),
        [TensorSpec(name=name, dtype="float32", shape=shape)],
        missing=missing_weights.among(module, unfilled),
        is_pretrained=_is_pretrained(model),
    )


def hub_location(model: Model) -> HubLocation | None:
    """Return where timm downloads this model's weights from, or None if it does not use the hub."""
    prefix, _, hub_id = model.name.rpartition(":")
    files: tuple[str, ...] = ("config.json",)
    if not prefix:
        with usercode.blaming_user(f"loading {model.name}", _KEY):
            import timm

            registered = timm.models.get_pretrained_cfg(model.name)
            config = registered.to_dict() if registered else {}
            config |= model.args.get("pretrained_cfg_overlay") or {}
        if not _is_pretrained(model) or config.get("file") or "pretrained_cfg" in model.args:
            return None
        hub_id, file = config.get("hf_hub_id", ""), config.get("hf_hub_filename")
        file = file or "pytorch_model.bin"
        safe = PurePosixPath(file.replace("pytorch_model", "model")).with_suffix(".safetensors")
        files = (str(safe), file)
    if not hub_id or prefix.lower() not in ("", "hf-hub", "hf_hub"):
        return None
    repository, _, revision = hub_id.partition("@")
    return HubLocation(repository=repository, revision=revision or None, files=files)


def _is_pretrained(model: Model) -> bool:
    return bool(model.args.get("pretrained", not model.weights))
