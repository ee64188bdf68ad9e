"""The kinds of value in a recipe, each read as people type it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trtbuild.recipe.precision import Precision
from trtbuild.recipe.yaml.document import IntegerKey, RecipeString

_DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp64": "float64",
    "double": "float64",
    "long": "int64",
}
_PRECISION_ALIASES = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


class Section(BaseModel):
    """A mapping in a recipe: frozen, with no unknown keys. An empty key keeps its default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {k: v for k, v in value.items() if v is not None or k not in known}


def folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def dtype_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = folded(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _precision_name(value: Any) -> Any:
    return _PRECISION_ALIASES.get(folded(value), folded(value)) if isinstance(value, str) else value


def absolute(value: Any) -> Any:
    """A path, taken from the folder of the file that holds it."""
    return _beside(value, value) if isinstance(value, str) else value


def _folder_or_hub_name(value: Any) -> Any:
    is_local = isinstance(value, str) and (
        value.startswith((".", "~")) or Path(absolute(value)).exists()
    )
    return absolute(value) if is_local else value


def _beside(origin: str, path: str) -> str:
    folder = getattr(origin, "folder", Path.cwd())
    written = path.strip().replace("\\", "/")
    return os.path.normpath(folder / os.path.expanduser(written))  # noqa: PTH111 (it never raises)


def is_reference(value: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]{2,}):[\w.]+", value.strip()) is not None


def reference(value: Any) -> Any:
    """`file.py:attr` with its file made absolute, or `package.module:attr`."""
    if not isinstance(value, str | int | float):
        return value
    if not isinstance(value, str) or not is_reference(value):
        raise ValueError(f"`{value}` names no Python object; write `file.py:name`")
    source, _, attribute = value.strip().rpartition(":")
    return f"{_beside(value, source) if source.endswith('.py') else source}:{attribute}"


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", folded(value))
    if not match:
        raise ValueError(f"`{value}` is not a size; write it like `4GiB` or `512 MB`")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _size(value: Any) -> Any:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, str) and not re.fullmatch(r"\s*(-1|\?|none|)\s*", value.lower()):
        return value.strip()
    if type(value) is int and value >= 0:
        return value
    raise ValueError(f"`{value}` is not a size; write a number, or a name such as `batch`")


def one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | dict) else value


def _plain(value: Any) -> Any:
    """Turn the recipe reader's own kinds of string into what Python code expects."""
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, IntegerKey):
        return int(value)
    return str(value) if isinstance(value, RecipeString) else value


DTypeName = Literal[
    "float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"
]
DTYPE_NAMES = get_args(DTypeName)
DType = Annotated[DTypeName, BeforeValidator(dtype_name)]
_Floats = Literal[Precision.FP32, Precision.FP16, Precision.BF16]
_Quantized = Literal[Precision.INT8, Precision.FP8, Precision.INT4]
RecipePrecision = Annotated[Literal[_Floats, _Quantized], BeforeValidator(_precision_name)]
FloatPrecision = Annotated[_Floats, BeforeValidator(_precision_name)]
FilePath = Annotated[Path, BeforeValidator(absolute)]
Repository = Annotated[str, BeforeValidator(_folder_or_hub_name)]
PythonObject = Annotated[str, BeforeValidator(reference)]
Bytes = Annotated[int, BeforeValidator(_byte_count), Field(gt=0, lt=1 << 62)]
Size = Annotated[int | str, BeforeValidator(_size)]
Plain = Annotated[Any, BeforeValidator(_plain)]
Many = BeforeValidator(one_or_many)
AnyCase = BeforeValidator(folded)
