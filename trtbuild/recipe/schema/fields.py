"""Defines the field types of a recipe, which accept common spellings such as `FP16` or `4 GB`."""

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
    """The base class of every mapping in a recipe. It is frozen, and rejects unknown keys.

    A key that is written with no value (YAML null) keeps its default.
    """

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
    """Strip and lower-case a string. Return any other value unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


def dtype_name(value: Any) -> Any:
    """Normalize a dtype such as `half` or `torch.float16` to its numpy name."""
    if not isinstance(value, str):
        return value
    name = folded(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _precision_name(value: Any) -> Any:
    return _PRECISION_ALIASES.get(folded(value), folded(value)) if isinstance(value, str) else value


def absolute(value: Any) -> Any:
    """Make a path absolute. A relative path starts from the folder of its recipe file."""
    return resolve(value, value) if isinstance(value, str) else value


def _folder_or_hub_name(value: Any) -> Any:
    """Make a local folder's path absolute, and leave a Hugging Face hub name unchanged."""
    is_local = isinstance(value, str) and (
        value.startswith((".", "~")) or Path(absolute(value)).exists()
    )
    return absolute(value) if is_local else value


def resolve(origin: str, path: str) -> str:
    """Make `path` absolute, starting from the folder of the recipe file that `origin` came from.

    `origin` is a string from the YAML reader, which remembers that folder.
    """
    folder = getattr(origin, "folder", Path.cwd())
    written = path.strip().replace("\\", "/")
    return os.path.normpath(folder / os.path.expanduser(written))  # noqa: PTH111 (Path's can raise)


def is_reference(value: str) -> bool:
    """Return whether a string has the form `file.py:attr` or `package.module:attr`."""
    return re.fullmatch(r"(.+\.py|[\w.]{2,}):[\w.]+", value.strip()) is not None


def reference(value: Any) -> Any:
    """Validate `file.py:attr` or `package.module:attr`, and make the file's path absolute."""
    if not isinstance(value, str | int | float):
        return value
    if not isinstance(value, str) or not is_reference(value):
        raise ValueError(f"`{value}` does not name a Python object; write `file.py:name`")
    source, _, attribute = value.strip().rpartition(":")
    return f"{resolve(value, source) if source.endswith('.py') else source}:{attribute}"


def _byte_count(value: Any) -> Any:
    """Convert a size such as `4GiB` to bytes. Every unit is a power of 1024."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", folded(value))
    if not match:
        raise ValueError(f"`{value}` is not a size; write it like `4GiB` or `512 MB`")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _size(value: Any) -> Any:
    """Validate one entry of a shape, which is a number, a dimension name or arithmetic on names."""
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, str) and not re.fullmatch(r"\s*(-1|\?|none|)\s*", value.lower()):
        return value.strip()
    if type(value) is int and value >= 0:
        return value
    raise ValueError(f"`{value}` is not a size; write a number, or a name such as `batch`")


def one_or_many(value: Any) -> Any:
    """Wrap a single value in a list, so that a recipe can omit the brackets."""
    return [value] if isinstance(value, str | int | float | dict) else value


def _plain(value: Any) -> Any:
    """Convert the YAML reader's string subclasses to plain `str` and `int` for the user's code."""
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
RepairForm = Literal["barrier", "copy", "rewrite", "fp32"]
FilePath = Annotated[Path, BeforeValidator(absolute)]
Repository = Annotated[str, BeforeValidator(_folder_or_hub_name)]
PythonObject = Annotated[str, BeforeValidator(reference)]
Bytes = Annotated[int, BeforeValidator(_byte_count), Field(gt=0, lt=1 << 62)]
Size = Annotated[int | str, BeforeValidator(_size)]
Plain = Annotated[Any, BeforeValidator(_plain)]
Many = BeforeValidator(one_or_many)
AnyCase = BeforeValidator(folded)
