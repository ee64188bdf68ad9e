"""Holds the recipe keys that say which model to open and how to call it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from trtbuild.recipe import Recipe
from trtbuild.recipe.paths import root_of
from trtbuild.recipe.schema.kv_cache import KvCacheOptions
from trtbuild.recipe.schema.model import Input, Model, Outputs, Profile
from trtbuild.recipe.schema.processing import Postprocess, Preprocess


@dataclass(frozen=True)
class SourceSettings:
    model: Model
    inputs: dict[str, Input]
    outputs: Outputs
    profiles: tuple[Profile, ...]
    state: dict[str, str]
    preprocess: dict[str, Preprocess]
    postprocess: Postprocess
    kv_cache: KvCacheOptions | None
    target: str = field(compare=False)
    """This only affects the error message of a failed export, so it is left out of cache keys."""
    device: int = field(compare=False)
    root: Path = field(compare=False)
    """The folder in which the model loads. Cache keys hash the model that was loaded there."""

    @property
    def dimensions(self) -> set[str]:
        """The names of the dimensions that the profiles give sizes to."""
        return {name for profile in self.profiles for name in profile}

    @staticmethod
    def of(recipe: Recipe) -> SourceSettings:
        return SourceSettings(
            model=recipe.model,
            inputs=recipe.inputs,
            outputs=recipe.outputs,
            profiles=recipe.profiles,
            state=recipe.state,
            preprocess=recipe.preprocess,
            postprocess=recipe.postprocess,
            kv_cache=recipe.kv_cache,
            target=recipe.target,
            device=recipe.builder.device,
            root=root_of(recipe),
        )
