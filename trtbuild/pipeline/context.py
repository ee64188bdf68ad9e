"""What all the stages of one command share: the recipe, the cache and the machine."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property

from trtbuild.cache.store import Cache
from trtbuild.engine.gpu import find_gpu
from trtbuild.errors import RecipeError
from trtbuild.pipeline.exporting import revisions
from trtbuild.pipeline.prefetch import Prefetcher
from trtbuild.recipe import Recipe, secrets
from trtbuild.recipe.paths import argument_paths, named_paths
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.records.manifest import Gpu
from trtbuild.targets.target import Target, resolve


@dataclass(frozen=True)
class BuildContext:
    recipe: Recipe
    cache: Cache
    prefetcher: Prefetcher = field(default_factory=Prefetcher)

    def __post_init__(self) -> None:
        self.cache.declare(path for _, path in named_paths(self.recipe))
        arguments = (path for _, path in argument_paths(self.recipe))
        # An argument may be any text. Unlike Path.is_file, this does not raise on a long one.
        self.cache.declare(path.absolute() for path in arguments if os.path.isfile(path))  # noqa: PTH113

    @cached_property
    def target(self) -> Target:
        return resolve(self.recipe.target)

    @cached_property
    def gpu(self) -> Gpu | None:
        return find_gpu(self.recipe.builder.device)

    def pinned_recipe(self) -> Recipe:
        """Return the recipe with its Hugging Face model, if any, pinned to an exact commit."""
        if missing := secrets.placeholder_keys(self.recipe.as_json()):
            raise RecipeError(
                f"`{dotted(missing[0])}` is a secret, which trtbuild does not store",
                fix=f"add `--set {dotted(missing[0])}=...`, or build from a recipe that has it",
                key=missing[0],
            )
        return revisions.pinned(self.cache, self.recipe)
