"""Loads a diffusers model, and infers its inputs from its signature and its config."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch

from trtbuild.errors import RecipeError, suggest
from trtbuild.frontends import checkpoints
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.calling.arguments import find_method, parameters
from trtbuild.frontends.torch.libraries import hub, peft_adapters
from trtbuild.frontends.torch.loading import missing_weights
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode

_KEY = ("model", "diffusers")
_TEXT_WIDTHS = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
_CLIP_TOKENS, _TIME_IDS = 77, 6


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    model = checkpoints.with_base(settings.model)
    name, warnings = model.name, list[str]()
    checkpoints.require_one_model(model)
    hub.silence(diffusers)
    if not hasattr(diffusers, class_name := model.class_ or "AutoModel"):
        raise RecipeError(
            f"diffusers has no class `{class_name}`",
            fix=suggest(class_name, dir(diffusers)),
            key=("model", "class"),
        )
    with (
        usercode.blaming_user(f"loading {name}", _KEY),
        missing_weights.left_out_by_from_pretrained(diffusers.ModelMixin) as unfilled,
    ):
        hub.note_files(name, model)
        # With `low_cpu_mem_usage`, a weight that the checkpoint lacks has no memory at all.
        options = {"torch_dtype": torch.float32, "low_cpu_mem_usage": False} | model.args
        module = getattr(diffusers, class_name).from_pretrained(name, **options)
    if model.adapter:
        module = peft_adapters.merged_into_diffusers(module, model.adapter, warnings)
    takes = parameters(find_method(module, model.method))
    hints = list(_inputs(module.config, takes, settings.dimensions))
    missing = missing_weights.among(module, unfilled)
    yield LoadedModel(module, hints, warnings, convert=_with_moments, missing=missing)


def _inputs(config: Any, takes: Collection[str], ranged: Collection[str]) -> Iterator[TensorSpec]:
    """Yield the name, dtype and shape of each input of a diffusers model, based on its config.

    `takes` names the arguments of the method to export. `ranged` names the dimensions that the
    recipe's profiles make dynamic.
    """

    def floats(name: str, *shape: int | str, **more: Any) -> TensorSpec:
        return TensorSpec(name=name, dtype="float32", shape=("batch", *shape), **more)

    main, size = next(iter(takes)), config.get("sample_size")
    channels = config.get("latent_channels" if main == "z" else "in_channels")
    if main == "z" and isinstance(size, int):
        size //= 2 ** (len(config.get("block_out_channels", [0])) - 1)
    sizes = (size, size) if isinstance(size, int) else size
    if not sizes or {"height", "width"} <= set(ranged):
        sizes = ("height", "width")
    yield floats(main, channels, *sizes, range=(-1, 1) if main == "x" else None)
    if "timestep" in takes:
        yield floats("timestep", kind="timesteps")
    width = next(filter(None, map(config.get, _TEXT_WIDTHS)), None)
    if "encoder_hidden_states" in takes and isinstance(width, int):
        yield floats(
            "encoder_hidden_states", "tokens" if "tokens" in ranged else _CLIP_TOKENS, width
        )
    if "pooled_projections" in takes:
        yield floats("pooled_projections", config.pooled_projection_dim)
    classes = config.get("num_class_embeds") or config.get("num_embeds_ada_norm")
    if "class_labels" in takes and classes:
        yield TensorSpec(name="class_labels", dtype="int64", shape=("batch",), range=(0, classes))
    if config.get("addition_embed_type") == "text_time":
        times = _TIME_IDS * config.addition_time_embed_dim
        yield floats(
            "added_cond_kwargs.text_embeds", config.projection_class_embeddings_input_dim - times
        )
        yield floats("added_cond_kwargs.time_ids", _TIME_IDS, range=(0, 1024))


def _with_moments(result: Any) -> Any:
    """Replace a VAE's latent distribution with its mean and std, which the caller can sample."""
    latent = getattr(result, "latent_dist", None)
    return result if latent is None else {"mean": latent.mean, "std": latent.std}
