"""The part of a recipe that says which model to open, and how it is called."""

from __future__ import annotations

from dataclasses import dataclass, field

from trtbuild.recipe import Recipe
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
    """Only the error of a failed export depends on it, so it is in no cache key."""
    device: int = field(compare=False)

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
        )
