"""The keys that make a recipe more than one call of one graph: `kv_cache` and `split`."""

from __future__ import annotations

from typing import Any

from pydantic import Field, model_validator

from trtbuild.recipe.schema.fields import Section


class KvCacheOptions(Section):
    length: int = Field(ge=2, le=1 << 17)
    """The most tokens that a row can hold, its prompt included."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_length(cls, value: Any) -> Any:
        if isinstance(value, int):
            raise ValueError("give its capacity, as in `kv_cache: {length: 2048}`")
        return value
