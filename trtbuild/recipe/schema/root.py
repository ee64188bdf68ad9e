"""Defines `Recipe`, the top level of a recipe file, and the checks that span its sections."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trtbuild.errors import Key, TrtbuildError
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import (
    Calibration,
    Criteria,
    Data,
    OutputUse,
    Verify,
    is_generator,
)
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.fields import (
    DType,
    FloatPrecision,
    Many,
    PythonObject,
    RecipePrecision,
    RepairForm,
    Section,
    folded,
)
from trtbuild.recipe.schema.images import Images
from trtbuild.recipe.schema.kv_cache import KvCacheOptions
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.schema.model import Input, Model, Outputs, Profile
from trtbuild.recipe.schema.processing import Postprocess, Preprocess
from trtbuild.recipe.yaml.document import SourceLine, locate

_AS_TEXT = ConfigDict(coerce_numbers_to_str=True)
_SUGGESTED_PATH = re.compile(r"\b(root|file|adapter|diffusers|huggingface): (/[^,}`\n]+)")
_NAMES: TypeAdapter[Outputs] = TypeAdapter(Annotated[tuple[str, ...], Many], config=_AS_TEXT)
_RENAMES: TypeAdapter[Outputs] = TypeAdapter(dict[str, str], config=_AS_TEXT)


class Passes(Section):
    skip: Annotated[tuple[str, ...], Many] = ()
    """Names of built-in passes to leave out."""
    only: dict[str, Annotated[tuple[str, ...], Many]] = Field(default_factory=dict)
    """For a speed pass, the only nodes that it rewrites, on any target. `--tune` prints this."""
    extra: Annotated[tuple[PythonObject, ...], Many] = ()
    """Your own passes, each `file.py:function`."""


class Recipe(Section):
    name: str
    """The name of the output files, without their suffix. By default the recipe file's name."""
    model: Model
    """Where the model comes from."""
    inputs: dict[str, Input] = Field(default_factory=dict)
    """The model's inputs, keyed by the argument name of forward() or by the ONNX input name."""
    outputs: Outputs = ()
    """The plan's outputs. A list gives names to the items of a returned tuple, or selects fields
    of a returned dict or outputs of an ONNX model. A mapping selects and renames them."""
    state: dict[str, str] = Field(default_factory=dict)
    """Maps each input or buffer that carries state to the output that feeds it on the next call."""
    preprocess: dict[str, Preprocess] = Field(default_factory=dict)
    """Image preprocessing to build into the plan, keyed by the model input that it produces."""
    postprocess: Postprocess = Postprocess()
    """Steps that the plan applies to the model's outputs, such as NMS."""
    kv_cache: KvCacheOptions | None = None
    """Builds a generative transformers model with a KV cache."""
    split: Annotated[tuple[str, ...], Many, Field(max_length=7)] = ()
    """Tensors that hold a data-dependent size. The graph is split into separate plans after
    each."""
    profiles: Annotated[tuple[Profile, ...], Many] = ()
    """TensorRT's optimization profiles, in order. Each gives a range to every named dimension."""
    data: Data | None = None
    """.npz or .npy files, `file.py:generator`, images, text, audio or `random`."""
    precision: RecipePrecision = Precision.FP32
    """The precision to compute in."""
    keep: dict[str, FloatPrecision] = Field(default_factory=dict)
    """Module paths, node names or op types to hold at a higher precision."""
    calibration: Calibration = Calibration()
    """How the value ranges for quantization are measured."""
    bindings: dict[str, DType] = Field(default_factory=dict)
    """The plan's input and output dtypes, by model dtype or by tensor name."""
    target: str = "auto"
    """`auto`, `rtx`, `tensorrt`, or a release such as `tensorrt-10.3`."""
    passes: Passes = Passes()
    """Graph passes to skip or add."""
    repairs: dict[str, Annotated[RepairForm, BeforeValidator(folded)]] = Field(default_factory=dict)
    """Workarounds for TensorRT bugs, by node name in the final graph: `barrier` and `copy` stop
    the node from being fused, `rewrite` replaces it with equivalent ops, and `fp32` computes it in
    fp32."""
    builder: Builder = Builder()
    """Options for TensorRT."""
    verify: Verify = Verify()
    """How closely the plan's outputs must match the source model's."""

    _places: dict[Key, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _default_data_to_calibration(cls, value: Any) -> Any:
        """Default `data` to `calibration.data`, so that accuracy is checked on real samples."""
        calibration = value.get("calibration") if isinstance(value, dict) else None
        if isinstance(calibration, dict) and value.get("data") is None:
            return value | {"data": calibration.get("data")}
        return value

    @field_validator("name")
    @classmethod
    def _is_a_file_stem(cls, name: str) -> str:
        if not re.fullmatch(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]{0,149}', name):
            raise ValueError(
                f"`{name}` cannot name a file in the output folder; use letters, digits, - and _"
            )
        return name

    @field_validator("outputs", mode="before", json_schema_input_type=Outputs | str)
    @classmethod
    def _are_distinct(cls, value: Any) -> Outputs:
        outputs = (_RENAMES if isinstance(value, dict) else _NAMES).validate_python(value)
        names = list(outputs.values() if isinstance(outputs, dict) else outputs)
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"the recipe names an output twice, as `{repeated[0]}`; give each output a "
                "different name"
            )
        return outputs

    @field_validator("preprocess")
    @classmethod
    def _has_its_defaults(cls, steps: dict[str, Preprocess], info: ValidationInfo) -> Any:
        is_hub = "model" in info.data and info.data["model"].processor is not None
        return {name: each.with_defaults(has_processor=is_hub) for name, each in steps.items()}

    @field_validator("data", "calibration")
    @classmethod
    def _uses_the_models_processor(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Calibration) and isinstance(value.data, Media):
            data = _with_model_preprocessing(value.data, info.data)
            return value.model_copy(update={"data": data})
        return _with_model_preprocessing(value, info.data) if isinstance(value, Media) else value

    @field_validator("kv_cache", "split")
    @classmethod
    def _has_no_conflicting_keys(cls, value: Any, info: ValidationInfo) -> Any:
        keys = info.data
        is_cache = info.field_name == "kv_cache"
        others = ("outputs", "state", "preprocess") if is_cache else ("state", "kv_cache")
        if value and (clash := next(filter(keys.get, others), None)):
            raise ValueError(
                f"`{info.field_name}` cannot go together with `{clash}`; remove one of the two"
            )
        if is_cache and value and "model" in keys:
            if not keys["model"].library.supports_kv_cache or keys["model"].method:
                raise ValueError(
                    "a KV cache needs a whole transformers model; use `model.huggingface`, with "
                    "no `method`"
                )
            if keys.get("postprocess", Postprocess()).nms:
                raise ValueError(
                    "a KV cache cannot go together with `postprocess`; remove one of the two"
                )
        if not is_cache and (repeated := [name for name in value if value.count(name) > 1]):
            raise ValueError(
                f"the list names a tensor twice, `{repeated[0]}`; remove one of the two entries"
            )
        return value

    @field_validator("builder")
    @classmethod
    def _allows_several_plans(cls, builder: Builder, info: ValidationInfo) -> Builder:
        if info.data.get("kv_cache") or info.data.get("split"):
            for name in ("strip_weights", "buckets", "size_grid"):
                if getattr(builder, name) not in (None, False, "off"):
                    raise ValueError(
                        f"`{name}` cannot go together with `kv_cache` or `split`; remove it"
                    )
        return builder

    @field_validator("target", mode="before")
    @classmethod
    def _is_a_target(cls, value: Any) -> str:
        name = re.sub(r"^tensorrt[-_ ]rtx", "rtx", folded(str(value)))
        if not re.fullmatch(r"auto|rtx(-\d+\.\d+)?|tensorrt(-8\.6|-[1-9]\d(\.\d+)?)?", name):
            raise ValueError(
                f"`{value}` is not a target; write auto, rtx, tensorrt, or a release such as "
                "tensorrt-10.3 or tensorrt-8.6"
            )
        return name

    @property
    def has_parts(self) -> bool:
        return bool(self.kv_cache or self.split)

    @property
    def keys_that_change_the_call(self) -> list[str]:
        """The keys in use that give the plan other inputs or outputs than its model has."""
        keys = [key for key in ("kv_cache", "split", "preprocess") if getattr(self, key)]
        return [*keys, "postprocess"] if self.postprocess.nms else keys

    @property
    def runs_python(self) -> bool:
        generates = is_generator(self.data) or is_generator(self.calibration.data)
        return self.model.runs_python or generates or bool(self.passes.extra or self.verify.metrics)

    @property
    def criteria(self) -> Criteria:
        """The accuracy limits for the final graph and for the plan."""
        is_bgr = any(each.channel_order == "bgr" for each in self.preprocess.values())
        task = OutputUse(self.postprocess.nms, is_bgr, chooses_tokens=self.kv_cache is not None)
        return Criteria.model_construct(**dict(self.verify), task=task)

    @property
    def criteria_before_lowering(self) -> Criteria:
        """The accuracy limits for the fp32 graph, before it is converted to fp16, int8 or the like.

        If the recipe asks for a lower precision, these limits ignore `verify.tolerance`, since a
        tolerance that is meant for int8 would hide a wrong export.
        """
        verify = self.verify
        if self.precision == Precision.FP32 and verify.export_tolerance is None:
            return self.criteria
        task = self.criteria.task
        return Criteria(tolerance=verify.export_tolerance, max_gflops=verify.max_gflops, task=task)

    def with_changes(self, changes: Mapping[str, Any]) -> Recipe:
        """Return a copy with new values at some dotted keys, such as `builder.aux_streams`."""
        recipe = self
        for key, value in changes.items():
            section, _, name = key.partition(".")
            if name:
                value = getattr(recipe, section).model_copy(update={name: value})
            recipe = recipe.model_copy(
                update={section: Precision(value) if key == "precision" else value}
            )
        return recipe

    def as_json(self, *, without: Collection[str] = ()) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=set(without))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add the recipe's file and line to any error that names one of the recipe's keys."""
        try:
            yield
        except TrtbuildError as error:
            if error.key and not error.where:
                error.where = place = locate(self._places, error.key)
                error.fix = error.fix and _with_relative_paths(error.fix, place)
            raise


def _with_relative_paths(fix: str, place: str) -> str:
    """Make the paths in a suggested recipe line, such as `root: /a/b`, relative to that recipe.

    `place` is the recipe's line that the error points at.
    """
    folder = place.file.parent if isinstance(place, SourceLine) else Path.cwd()
    return _SUGGESTED_PATH.sub(lambda m: f"{m[1]}: {os.path.relpath(m[2], folder)}", fix)


def _with_model_preprocessing(data: Media, keys: dict[str, Any]) -> Media:
    """Return image, text or audio `data` that is set up to be preprocessed as the model expects.

    It gets the model's own tokenizer or processor. If the recipe builds `preprocess` into the plan,
    images stay raw pixels instead. `keys` holds the recipe's fields that are validated so far.
    """
    model: Model | None = keys.get("model")
    if isinstance(data, Images) and keys.get("preprocess"):
        return data.as_sent_to(next(iter(keys["preprocess"].values())))
    # A library that takes no checkpoint, such as timm, has no tokenizer or audio processor.
    if model and model.processor and (model.checkpoint or isinstance(data, Images)):
        return data.with_processor_of(*model.processor)
    return data
