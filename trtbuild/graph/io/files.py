"""Loads and saves ONNX files as graphsurgeon graphs, including models over 2 GB."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from trtbuild.data import Array, Arrays
from trtbuild.errors import RecipeError, first_line, fix_for_unreadable
from trtbuild.graph.io.protos import external_tensors
from trtbuild.graph.io.skeleton import LARGEST_INLINE, Skeleton, external, weight_info
from trtbuild.tracking import file_reads

LARGEST_SINGLE_FILE = (1 << 31) - (1 << 26)  # protobuf's 2 GB limit, minus room for the nodes
_ALIGNMENT = 1 << 12


def read(path: Path) -> Skeleton:
    """Read and validate an ONNX file, loading its external data and inlining its functions."""
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise DecodeError("the file has no graph")
        for tensor in external_tensors(model):
            file_reads.note(_file_of(tensor, path))
        weights = _take_weights(model, path.parent)
        external_data_helper.load_external_data_for_model(model, str(path.parent))
        # A protobuf message releases the memory of deleted weights only when it is rebuilt.
        model = onnx.load_model_from_string(model.SerializeToString())
        if model.functions:
            onnx.checker.check_model(model)  # The inliner crashes on a recursive function.
            model = onnx.inliner.inline_local_functions(model)
    except OSError as error:
        raise RecipeError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise RecipeError(
            f"{path} is not a usable ONNX file: {first_line(error)}",
            fix=fix_for_unreadable(path),
        ) from error
    return Skeleton(model, weights)


def load(path: Path) -> gs.Graph:
    return read(path).to_graph()


def save(graph: gs.Graph, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Save a graph as one ONNX file. Over 2 GB, the weights go into a second file, `PATH.data`."""
    skeleton = Skeleton.of(graph)
    onnx.helper.set_model_props(skeleton.model, dict(metadata or {}))
    if sum(values.nbytes for values in skeleton.weights.values()) > LARGEST_SINGLE_FILE:
        _write_with_external_data(skeleton, path)
        return
    # Protobuf merges concatenated messages, so weights can be written one by one to save memory.
    with path.open("wb") as file:
        file.write(skeleton.with_initializers([]).SerializeToString())
        for name, values in skeleton.weights.items():
            part = onnx.ModelProto()
            part.graph.initializer.append(numpy_helper.from_array(values, name))
            file.write(part.SerializeToString())


def save_with_external_data(graph: gs.Graph, path: Path) -> None:
    """Save a graph with its weights in a second file, `PATH.data`.

    This form is several times quicker to write and to load, since protobuf never copies a weight.
    """
    _write_with_external_data(Skeleton.of(graph), path)


def _file_of(tensor: onnx.TensorProto, model: Path) -> Path:
    """Return the path of a tensor's external data file.

    Raises RecipeError if the file is missing, truncated, or outside the model's folder.
    """
    info, folder = external_data_helper.ExternalDataInfo(tensor), model.parent.resolve()
    file = (folder / info.location).resolve()
    if not file.is_relative_to(folder):
        raise RecipeError(
            f"{model} keeps weights in {info.location}, which is outside its folder",
            fix="if you trust the model, copy that file into the model's folder; do not link to it",
        )
    if not file.is_file():
        raise RecipeError(
            f"{model} keeps weights in {info.location}, which is missing",
            fix="copy that file along with the model",
        )
    least = info.length or min(math.prod(tensor.dims), 1)  # The length is optional.
    if file.stat().st_size < (info.offset or 0) + least:
        fix = fix_for_unreadable(file) or "copy it again"
        raise RecipeError(f"{model} keeps weights in {info.location}, which is cut short", fix=fix)
    return model.parent / info.location  # Not resolved, since a symlink may be retargeted later.


def _write_with_external_data(skeleton: Skeleton, path: Path) -> None:
    location, tensors = f"{path.name}.data", []
    with path.with_name(location).open("wb") as file:
        for name, values in skeleton.weights.items():
            if values.dtype == object:  # ONNX has no external form for strings.
                tensors.append(numpy_helper.from_array(values, name))
                continue
            offset = file.seek(math.ceil(file.tell() / _ALIGNMENT) * _ALIGNMENT)
            length = file.write(_raw_data(values))
            tensors.append(external(name, values, location=location, offset=offset, length=length))
    path.write_bytes(skeleton.with_initializers(tensors).SerializeToString())


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Return whether ONNX stores this type as numpy does. It packs some others, such as int4."""
    return dtype.isbuiltin == 1 and not dtype.hasobject


def _raw_data(values: Array) -> bytes | memoryview:
    if _is_plain(values.dtype):
        return np.ascontiguousarray(values).data
    return numpy_helper.from_array(values).raw_data


def _values(tensor: onnx.TensorProto, folder: Path) -> Array:
    """Return an initializer's values, from the message itself or from its file in `folder`."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if external_data_helper.uses_external_data(tensor) and _is_plain(dtype):
        info = external_data_helper.ExternalDataInfo(tensor)
        size = info.length or -1
        data = np.fromfile(folder / info.location, np.uint8, size, offset=info.offset or 0)
        data.flags.writeable = False  # Copies of a graph share their weights.
        return data.view(dtype).reshape(tensor.dims)
    scratch = onnx.TensorProto()  # `to_array` leaves the data in the tensor, so use a copy.
    scratch.CopyFrom(tensor)
    return numpy_helper.to_array(scratch, str(folder))


def _take_weights(model: onnx.ModelProto, folder: Path) -> Arrays:
    """Remove the large initializers from `model`, and return them as arrays by name.

    Each is replaced by a graph input of the same name. An original input that has a default value
    (an initializer of the same name) is treated as a weight, and no longer as a model input.
    """
    graph, weights = model.graph, {}
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in defaults]
    small = []
    known_types = onnx.helper.get_all_tensor_dtypes()
    for tensor in graph.initializer:
        if tensor.data_type not in known_types:
            raise ValueError(f"the weight `{tensor.name}` has the unknown type {tensor.data_type}")
        if math.prod(tensor.dims) <= LARGEST_INLINE:
            small.append(tensor)
            continue
        weights[tensor.name] = _values(tensor, folder)
        inputs.append(weight_info(tensor.name, weights[tensor.name]))
    del graph.input[:], graph.initializer[:]
    graph.input.extend(inputs)
    graph.initializer.extend(small)
    model.ir_version = max(model.ir_version, 4)  # IR 3 requires initializers to be inputs too.
    return weights
