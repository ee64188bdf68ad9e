"""Defines a recipe's `kv_cache` section, which builds a text generator with a KV cache."""

from __future__ import annotations

from typing import Any

from pydantic import Field, model_validator

from trtbuild.recipe.schema.fields import Section


class KvCacheOptions(Section):
    length: int = Field(ge=2, le=1 << 17)
    """The capacity of the KV cache: the most tokens in one sequence, including its prompt."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_length(cls, value: Any) -> Any:
        if isinstance(value, int):
            raise ValueError(
                f"the value is `{value}`, but must be a mapping with the cache's capacity, as in "
                "`kv_cache: {length: 2048}`"
            )
        return value
