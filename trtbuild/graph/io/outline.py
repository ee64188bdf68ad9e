"""Summarizes an ONNX file (inputs, outputs, ops, opset) without reading its external weights."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trtbuild.errors import ModelError
from trtbuild.graph.io import protos
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Outline:
    inputs: tuple[TensorSpec, ...]
    """The inputs, with their dimension names as in the file, even placeholders such as `unk__1`."""
    outputs: tuple[TensorSpec, ...]
    unranked: frozenset[str]
    """The names of the inputs whose rank the file does not give."""
    nodes: tuple[tuple[str, str], ...]
    """The (name, op type) of each node."""
    opset: int
    producer: str
    parameters: int
    external_files: tuple[str, ...]

    @property
    def ops(self) -> Counter[str]:
        return Counter(op for _, op in self.nodes)

    @property
    def is_quantized(self) -> bool:
        return any(re.search("uantizeLinear|^QLinear|Integer$", op) for op in self.ops)

    def declared(self, named: Collection[str] = ()) -> list[TensorSpec]:
        """Return the input specs, with placeholder dimension names such as `unk__1` set to None.

        A placeholder that is listed in `named` is kept.
        """

        def seen(size: int | str | None) -> int | str | None:
            made_up = isinstance(size, str) and re.fullmatch(r"unk__.*|\?|none|-?\d+", size, re.I)
            return None if made_up and size not in named else size

        return [s.model_copy(update={"shape": tuple(map(seen, s.shape))}) for s in self.inputs]


def read_outline(path: Path) -> Outline:
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        model = onnx.ModelProto()
    if not model.graph.output:
        from trtbuild.graph.io import files

        # This raises an error that says what is wrong with the file.
        model = files.read(path).model
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    places = (entry for tensor in protos.external_tensors(model) for entry in tensor.external_data)
    return Outline(
        inputs=tuple(map(_spec, inputs)),
        outputs=tuple(map(_spec, graph.output)),
        unranked=frozenset(i.name for i in inputs if not i.type.tensor_type.HasField("shape")),
        nodes=tuple((node.name, node.op_type) for node in protos.nodes(graph)),
        opset=max(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0
        ),
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        parameters=sum(math.prod(tensor.dims) for tensor in protos.constants(model)),
        external_files=tuple(dict.fromkeys(e.value for e in places if e.key == "location")),
    )


def _spec(info: onnx.ValueInfoProto) -> TensorSpec:
    if info.type.WhichOneof("value") not in ("tensor_type", None):
        raise ModelError(
            f"`{info.name}` is not a tensor, but a plan's inputs and outputs must be tensors",
            fix="export the model with plain tensors in place of sequences, maps and optionals",
        )
    tensor = info.type.tensor_type
    shape = [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or None
        for size in tensor.shape.dim
    ]
    is_typed = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if is_typed else "unknown"
    return TensorSpec(name=info.name, dtype=dtype, shape=tuple(shape))
