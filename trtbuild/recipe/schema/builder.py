"""Defines the `builder` section, which holds the options for TensorRT itself."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, field_validator

from trtbuild.recipe.schema.fields import AnyCase, Bytes, FilePath, Many, Section, folded


def _capability(value: Any) -> str:
    """Normalize a compute capability such as `sm_89` or `89` to `8.9`."""
    text = re.sub(r"^sm_?|\.", "", str(value).strip().lower())
    if not re.fullmatch(r"current|\d{2,3}", text):
        raise ValueError(f"`{value}` is not a compute capability; write it like 8.9, or `current`")
    return text if text == "current" else f"{text[:-1]}.{text[-1]}"


_BucketSizes = Annotated[
    tuple[Annotated[int, Field(ge=1, strict=True)], ...],
    Many,
    Field(min_length=1),
    AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
]
Buckets = Literal["off", "auto"] | dict[str, _BucketSizes]
_BUCKETS_BY_DIMENSION = TypeAdapter(dict[str, _BucketSizes])
_CHANGES_THE_GRAPH = object()
"""Marks a builder option that also affects the ONNX graph, so changing it rebuilds the graph."""


class Dla(Section):
    core: int = Field(0, ge=0)
    """The DLA core to build for."""
    gpu_fallback: bool = False
    """Let layers that the DLA cannot run go to the GPU."""


class Builder(Section):
    workspace: Bytes | None = None
    """The most scratch memory that a layer may use, such as `4GiB`."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """Higher levels search longer for fast kernels. TensorRT's default is 3."""
    specialize: bool | None = None
    """Add a fixed-shape profile for each opt shape, which runs faster. On by default for `rtx`."""
    buckets: Buckets = "off"
    """Fixed shapes that the runtime's `Engine` pads inputs up to: a list of sizes for each
    dimension, `auto` or `off`."""
    size_grid: bool | None = None
    """Let `Engine` pad calls of many shapes up to a few sizes, where that changes no result. On by
    default for `rtx`."""
    repeat_ranges: bool = False
    """Repeat each dynamic profile at the end, so that Triton prefers the fixed-shape profiles."""
    tf32: Annotated[bool, _CHANGES_THE_GRAPH] = True
    """Let fp32 matmuls and convolutions round their inputs to TF32's 10-bit mantissa."""
    sparsity: bool = False
    """Use sparse kernels for weights that have a 2:4 pattern."""
    timing_cache: FilePath | None = None
    """A file of kernel timings, read before the build and updated after it."""
    aux_streams: int | None = Field(None, ge=0, lt=1 << 31)
    """The most extra CUDA streams that the plan may use."""
    version_compatible: bool = False
    """Make a plan that later TensorRT releases can load."""
    hardware_compatibility: Annotated[
        Literal["none", "ampere_plus", "same_compute_capability"], AnyCase
    ] = "none"
    """Make a plan that other GPU models can load."""
    compute_capabilities: Annotated[
        tuple[Annotated[str, BeforeValidator(_capability)], ...], Many
    ] = ()
    """The GPUs that an `rtx` plan is for, such as `[8.6, 8.9]`, or `current`."""
    refit: bool = False
    """Allow the plan's weights to be replaced later."""
    strip_weights: bool = False
    """Leave the weights out of the plan. They are refitted from the ONNX file on loading."""
    weight_streaming: bool = False
    """Allow weights to stay in host memory."""
    layer_details: bool = False
    """Keep each layer's description in the plan, for profilers."""
    plugins: Annotated[tuple[FilePath, ...], Many] = ()
    """Plugin libraries to load."""
    dla: Dla | None = None
    """Build for a Jetson's DLA."""
    device: int = Field(0, ge=0)
    """The index of the GPU to build and run on."""
    timeout: float | None = Field(None, gt=0)
    """Seconds after which the builder is stopped."""

    @field_validator("buckets", mode="before", json_schema_input_type=Buckets | Literal[False])
    @classmethod
    def _parse_buckets(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return _BUCKETS_BY_DIMENSION.validate_python(value) or "off"
        if (word := "off" if value is False else folded(value)) not in ("off", "auto"):
            raise ValueError(
                f"`{value!s:.60}` does not describe buckets; write `auto`, `off`, or sizes by "
                "dimension, as in {batch: [1, 4, 8]}"
            )
        return word

    @field_validator("workspace")
    @classmethod
    def _has_a_unit(cls, size: int) -> int:
        if size < 1 << 20:
            raise ValueError(
                f"a workspace of {size} bytes is too little; give a unit, such as `{size}MiB`"
            )
        return size

    def for_the_graph(self) -> Builder:
        """Return a copy with defaults for all options except those that affect the ONNX graph."""
        fields = Builder.model_fields
        kept = {n: v for n, v in self if _CHANGES_THE_GRAPH in fields[n].metadata}
        # The graph depends only on whether there are buckets, so new sizes rebuild just the plan.
        return Builder(**kept, buckets="off" if self.buckets == "off" else "auto")
