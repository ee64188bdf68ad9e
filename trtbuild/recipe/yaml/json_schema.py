"""Generates the JSON Schema of a recipe file from the pydantic models."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from trtbuild.recipe.schema.root import Recipe

SCHEMA_FILE = "recipe.schema.json"
Schema = dict[str, Any]
_EXTENT = {"type": "integer", "minimum": 0}
_THREE = {"type": "array", "items": _EXTENT, "minItems": 3, "maxItems": 3}
# Maps a validator's function name to the shorthand forms that it accepts besides the field's type.
_SHORTHANDS: dict[str, Callable[[Schema], list[Schema]]] = {
    "one_or_many": lambda schema: [schema["items"]],
    "_from_shorthand": lambda _: [_EXTENT, _THREE],
    "_byte_count": lambda _: [{"type": "string", "pattern": r"^[\d.]+\s*[kKmMgGtT]?(i?[bB])?$"}],
    "_from_a_path": lambda _: [{"type": "string"}],
    "_from_a_name": lambda _: [{"type": "string"}],
    "_command_line": lambda _: [{"type": "string"}, {"type": "array"}],
    "_capability": lambda _: [{"type": "number"}],
}
_READ_BEFORE_VALIDATION = {
    "extends": {
        "type": "string",
        "description": "A recipe to start from. Mappings merge; lists and scalars replace.",
    },
    "matrix": {
        "type": "object",
        "additionalProperties": {"type": "array", "minItems": 1},
        "description": "One build for each combination of these dotted keys' values.",
    },
}


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        plain = super().function_before_schema(schema)
        shorthands = _SHORTHANDS.get(schema["function"]["function"].__name__)
        return {"anyOf": [plain, *shorthands(plain)]} if shorthands else plain

    def model_schema(self, schema: Any) -> Schema:
        result = super().model_schema(schema)
        if "anyOf" in result:  # Next to `anyOf`, `additionalProperties` would forbid every key.
            result["anyOf"][0]["additionalProperties"] = result.pop("additionalProperties")
        return result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        """Omit non-scalar defaults from the schema, since editors paste them on autocomplete."""
        is_scalar = isinstance(schema.get("default"), str | int | float)
        return (
            super().default_schema(schema) if is_scalar else self.generate_inner(schema["schema"])
        )


def schema_text() -> str:
    schema = Recipe.model_json_schema(schema_generator=_Generator)
    schema["properties"] |= _READ_BEFORE_VALIDATION
    del schema["required"]  # A file may be incomplete, as the base or the child of another.
    heading = {"$schema": _Generator.schema_dialect, "title": "trtbuild recipe"}
    return json.dumps(heading | schema | heading, indent=1) + "\n"
