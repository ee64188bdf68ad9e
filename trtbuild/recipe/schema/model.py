"""Defines the recipe's `model`, `inputs` and `profiles` sections."""

from __future__ import annotations

import re
from collections.abc import Callable
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator
from pydantic_core import to_jsonable_python

from trtbuild.recipe.key_paths import strings_in
from trtbuild.recipe.schema.fields import (
    DType,
    FilePath,
    Many,
    Plain,
    PythonObject,
    Repository,
    Section,
    Size,
    absolute,
    folded,
    is_reference,
    reference,
)
from trtbuild.recipe.schema.libraries import LIBRARIES, Library, NameAndArgs, download_args
from trtbuild.recipe.schema.program import CommandLine, ModuleText

Outputs = tuple[str, ...] | dict[str, str]
Kind = Annotated[
    Literal[
        "data",
        "integers",
        "mask",
        "padding",
        "bias",
        "positions",
        "timesteps",
        "lengths",
        "offsets",
        "boundaries",
        "indices",
    ],
    BeforeValidator(folded),
]
COUNTING_KINDS = ("lengths", "offsets", "boundaries", "indices")
Extent = Annotated[int, Field(ge=0, lt=1 << 31)]
TARGET = "_target_"
"""The key that turns a mapping in `args` into an object, as in Hydra's configs."""


class Weights(Section):
    file: FilePath
    """A checkpoint: .pt, .pth, .ckpt or .safetensors."""
    key: str | None = None
    """The dotted path to one state dict inside the checkpoint, such as `ema.module`."""
    ignore: Annotated[tuple[str, ...], Many] = ()
    """Patterns of tensor names that are not loaded, such as `aux_head.*`."""
    into: str | None = None
    """The dotted path of the submodule that the checkpoint is for. By default the whole model."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str | PathLike) else value

    @model_serializer(mode="wrap")
    def _as_a_path(self, dump: Callable[[Weights], dict[str, Any]]) -> Any:
        """Serialize `weights` as a plain path, not a mapping, if it has only a `file`."""
        fields = dump(self)
        return fields if self.key or self.ignore or self.into else fields["file"]


class PrepareCall(Section):
    method: str
    """The method's dotted path. `*.NAME` calls NAME on every submodule that has it."""
    args: dict[str, Plain] = Field(default_factory=dict)
    """Arguments to the method."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"method": value.strip().removesuffix("()")} if isinstance(value, str) else value


class PeftAdapter(Section):
    name: Repository
    """A PEFT adapter's folder or hub name. For diffusers, also a LoRA's .safetensors file."""
    scale: float = 1.0
    """The strength of a LoRA: the factor on its change to the weights."""
    args: dict[str, Plain] = Field(default_factory=dict)
    """Where to find the adapter's files: `revision`, `subfolder`, `weight_name` or `token`."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Model(Section):
    torch: str | None = None
    """A class, factory or instance (`file.py:attr` or `package.module:attr`), or a saved
    TorchScript or torch.export file."""
    onnx: FilePath | None = None
    """An ONNX file."""
    huggingface: Repository | None = None
    """A transformers checkpoint: a hub name or a folder."""
    sentence_transformers: Repository | None = None
    """A sentence-transformers checkpoint. The plan returns its sentence embedding."""
    diffusers: Repository | None = None
    """One diffusers model. `args: {subfolder: unet}` picks it from a pipeline's checkpoint."""
    timm: str | None = None
    """A timm model name."""
    ultralytics: FilePath | None = None
    """An Ultralytics checkpoint, such as best.pt. It is a pickle, so it needs `unpickle`."""
    program: CommandLine | None = None
    """A Python script and its arguments. It runs until it first calls `module`, the model."""
    module: ModuleText | None = None
    """The class of the module to take from `program`. `Tower#2` is the second one that is called,
    and `Denoiser.body` is a submodule."""
    class_: str | None = Field(None, alias="class")
    """The transformers or diffusers class; by default the checkpoint's own architecture."""
    method: str | None = None
    """The method or submodule to call, by its dotted path. By default `forward`."""
    root: FilePath | None = None
    """The folder that is on `sys.path`, and is the working directory, while the model's Python
    loads. By default the recipe's folder, or that of the `program`'s script."""
    args: dict[str, Plain] = Field(default_factory=dict)
    """Arguments to the class, the factory, `from_pretrained` or `create_model`. A mapping with
    `_target_: package.Class` becomes an object of that class."""
    adapter: PeftAdapter | None = None
    """A PEFT or LoRA adapter, which is merged into the weights."""
    weights: Weights | None = None
    """A checkpoint's path, or a mapping with its `file` and the `key` of the weights in it."""
    prepare: Annotated[tuple[PrepareCall, ...], Many] = ()
    """Methods to call after the weights are loaded, in order, such as `deploy` or `fuse`."""
    replace: dict[str, PythonObject] = Field(default_factory=dict)
    """Functions, methods or classes to swap during the export, as `package.module.name:
    file.py:name`. The export is still checked against the model without them."""
    unpickle: bool = False
    """Allow arbitrary pickled objects in the model's files. Loading such objects runs code."""

    @field_validator("torch", mode="before")
    @classmethod
    def _object_or_saved_file(cls, value: Any) -> Any:
        is_file = isinstance(value, str) and re.search(r"[./\\][^:]*$", value.strip())
        if is_file and not is_reference(value) and not value.strip().endswith(".py"):
            return absolute(value)
        return reference(value)

    @field_validator("replace")
    @classmethod
    def _has_dotted_keys(cls, entries: dict[str, str]) -> dict[str, str]:
        wrong = [name for name in entries if not re.fullmatch(r"[\w-]+([./:][\w-]+)+", name)]
        if wrong:
            raise ValueError(
                f"`{wrong[0]}` does not name a function, method or class with its module; write "
                "it like `package.module.function` or `package.module.Class.method`"
            )
        return entries

    @model_validator(mode="after")
    def _has_one_source(self) -> Model:
        keys = [field.alias or n for n, field in Model.model_fields.items() if getattr(self, n)]
        sources = [library.key for library in LIBRARIES]
        given = [key for key in sources if key in keys]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"a model needs exactly one of {', '.join(sources)}; it has {found}")
        for key in keys:
            if key not in (self.source, *self.library.allowed_keys):
                raise ValueError(f"`{key}` has no meaning beside `{self.source}`; remove `{key}`")
        if self.program and not self.module:
            raise ValueError("a `program` needs a `module`: the class of the module to build")
        return self

    @property
    def library(self) -> Library:
        """The row of `LIBRARIES` for the library that the model comes from."""
        return next(library for library in LIBRARIES if getattr(self, library.key))

    @property
    def source(self) -> str:
        """The key that says where the model comes from, such as `torch` or `huggingface`."""
        return self.library.key

    @property
    def name(self) -> str:
        """The model's hub name, path or `file.py:attr`, as given under a key such as `torch`."""
        return str(getattr(self, self.source))

    @property
    def checkpoint(self) -> str | None:
        """The hub name or folder for `from_pretrained`, or None for other kinds of model."""
        return self.name if self.library.takes_checkpoint else None

    @property
    def checkpoint_args(self) -> dict[str, Any]:
        """The `args` that say how to download the checkpoint's files, such as `revision`."""
        return download_args(self.args)

    @property
    def processor(self) -> NameAndArgs | None:
        """The name and `args` that load the model's tokenizer or image processor, if it has one."""
        return self.library.processor(self.name, self.args) if self.library.processor else None

    @property
    def names_python(self) -> bool:
        """Whether the recipe names Python to import: a model, a `_target_` or a replacement."""
        arguments = [self.args, *(call.args for call in self.prepare)]
        has_objects = any(key[-1] == TARGET for key, _ in strings_in(arguments))
        is_code = bool(self.program or (self.torch and is_reference(self.torch)))
        return is_code or has_objects or bool(self.replace)

    @property
    def runs_python(self) -> bool:
        """Whether loading the model runs the user's code, or code that comes with a checkpoint."""
        is_code = self.names_python or bool(self.prepare)
        return is_code or self.unpickle or bool(self.args.get("trust_remote_code"))


class Input(Section):
    shape: tuple[Size, ...] | None = None
    """The size of each axis: a number, a dimension's name, or arithmetic such as `past + new`."""
    dtype: DType | None = None
    """The element type. By default the one that the model declares, or else float32."""
    range: tuple[float, float] | None = None
    """The bounds of generated sample values. For integers the upper end is exclusive."""
    values: tuple[Size, ...] | None = None
    """The contents of a shape-tensor input, each a number or the name of a dimension."""
    kind: Kind | None = None
    """What the values mean, so that valid samples can be generated. By default it is guessed from
    the input's name and from the graph."""
    of: Size | None = None
    """For the kinds `lengths`, `offsets`, `boundaries` and `indices`: the dimension that the values
    count or index along."""
    value: Plain = None
    """A fixed value for this input. It is built into the plan, so the caller does not send it."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, value: Any) -> Any:
        """Treat null keys as unset, except `value: null`, which passes None to the model."""
        if not isinstance(value, dict):
            return value
        known = cls.model_fields.keys() - {"value"}
        return {key: item for key, item in value.items() if item is not None or key not in known}

    @model_serializer(mode="wrap")
    def _omit_unset_value(self, dump: Callable[[Input], dict[str, Any]]) -> dict[str, Any]:
        fields = {key: item for key, item in dump(self).items() if key != "value"}
        return fields | {"value": to_jsonable_python(self.value)} if self.is_constant else fields

    @property
    def is_constant(self) -> bool:
        return "value" in self.model_fields_set

    @model_validator(mode="after")
    def _of_needs_a_counting_kind(self) -> Input:
        if self.of is not None and self.kind not in COUNTING_KINDS:
            raise ValueError(
                f"`of` needs the input's `kind` to be one of: {', '.join(COUNTING_KINDS)}"
            )
        return self

    @field_validator("range")
    @classmethod
    def _ascends(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] >= bounds[1]:
            raise ValueError(
                f"the lower end must be below the upper end, but the range is {list(bounds)}"
            )
        return bounds


class Span(Section):
    """The range of sizes of one dimension in one optimization profile."""

    min: Extent
    opt: Extent
    max: Extent
    step: int = Field(1, ge=1)
    """Valid sizes are min, min + step, min + 2 step, and so on."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict | Span):
            return value
        sizes = value if isinstance(value, list | tuple) else [value] * 3
        if len(sizes) != 3:
            raise ValueError(
                f"this dimension has {len(sizes)} sizes; write one size, or three: [min, opt, max]"
            )
        return dict(zip(("min", "opt", "max"), sizes, strict=True))

    @model_validator(mode="after")
    def _is_ordered(self) -> Span:
        if not self.min <= self.opt <= self.max:
            raise ValueError(
                f"a dimension needs min <= opt <= max, but this one has {self.min}, {self.opt}, "
                f"{self.max}"
            )
        for name, size in (("opt", self.opt), ("max", self.max)):
            if (size - self.min) % self.step:
                raise ValueError(
                    f"{name} {size} is not min {self.min} plus a multiple of the step, {self.step}"
                )
        return self

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}/{self.opt}/{self.max}"

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.step)

    def holds(self, size: int) -> bool:
        return self.min <= size <= self.max and (size - self.min) % self.step == 0


Profile = dict[str, Span]
