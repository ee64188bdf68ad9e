"""ONNX's node conformance cases, generated from the installed onnx package.

In scope is each case whose inputs and outputs are plain tensors of a dtype that a plan can bind,
less the `_expanded` twins and the training, ai.onnx.ml and random ops. An input that is a
parameter in any real model, such as `axes` or a weight, becomes a constant.
"""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import numpy_helper

from trtbuild.data import Arrays, archive

MODEL, ARRAYS = "model.onnx", "arrays.npz"

_BINDABLE = {T.FLOAT, T.FLOAT16, T.BFLOAT16, T.INT32, T.INT64, T.BOOL, T.UINT8, T.INT8}
_PARAMETERS = frozenset(
    """axes axis shape size sizes scales roi image_shape block_shape output_shape pads
    constant_value starts ends steps split repeats K k depth values count limit delta min max
    ratio training_mode dft_length frame_step frame_length window max_output_boxes_per_class
    iou_threshold score_threshold sample_rate lower_edge_hertz upper_edge_hertz
    W w R B P weight weights bias scale slope input_mean input_var""".split()
)


def folders(root: Path) -> list[Path]:
    """Return a folder for each case. The folders are written once for each onnx release."""
    root /= f"onnx-{onnx.__version__}"
    if not (root / "complete").exists():
        _write(root)
        (root / "complete").touch()
    return sorted(path.parent for path in root.glob(f"*/{MODEL}"))


def op_of(folder: Path) -> str:
    return "+".join(sorted({node.op_type for node in onnx.load(folder / MODEL).graph.node}))


def varied_first(cases: list[Path]) -> list[Path]:
    """Order the cases so that ops take turns, as do the attributes and dtypes within each op."""
    by_op: dict[str, dict[object, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for folder in cases:
        graph = onnx.load(folder / MODEL).graph
        attributes = frozenset((a.name, a.s) for a in graph.node[0].attribute)
        dtypes = tuple(info.type.tensor_type.elem_type for info in (*graph.input, *graph.output))
        by_op[op_of(folder)][attributes, dtypes].append(folder)
    return _in_turn([_in_turn(list(forms.values())) for forms in by_op.values()])


def _in_turn(groups: list[list[Path]]) -> list[Path]:
    return [item for row in itertools.zip_longest(*groups) for item in row if item]


def _write(root: Path) -> None:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        cases = [case for case in collect_testcases() if _in_scope(case.name, case.model.graph)]
    for case in cases:
        graph, (given, expected) = case.model.graph, case.data_sets[0]
        inputs, frozen = _named(graph.input, given), _parameters(case.model)
        for info in [info for info in graph.input if info.name in frozen]:
            graph.initializer.append(numpy_helper.from_array(inputs.pop(info.name), info.name))
            graph.input.remove(info)
        case.model.ir_version = max(case.model.ir_version, 4)  # 3 wants initializers as inputs
        folder = root / case.name.removeprefix("test_")
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, folder / MODEL)
        archive.save(folder / ARRAYS, [inputs, _named(graph.output, expected)])


def _in_scope(name: str, graph: onnx.GraphProto) -> bool:
    return (
        "_expanded" not in name
        and "training" not in name
        and all(v.type.tensor_type.elem_type in _BINDABLE for v in (*graph.input, *graph.output))
        and not any(
            node.domain in ("ai.onnx.ml", "ai.onnx.preview.training")
            or node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
            for node in graph.node
        )
    )


def _parameters(model: onnx.ModelProto) -> set[str]:
    """Return the names of the inputs to turn into constants.

    These never include the first input, nor an operand of a binary or an attention op.
    """
    opsets, found = {entry.domain: entry.version for entry in model.opset_import}, set()
    for node in model.graph.node:
        schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        slots = [formal.name for formal in schema.inputs]
        if slots[:1] not in (["A"], ["Q"]):
            found |= {
                name
                for slot, name in zip(slots, node.input, strict=False)
                if slot in _PARAMETERS or slot.endswith(("_scale", "_zero_point"))
            }
    return found & {info.name for info in model.graph.input[1:]}


def _named(infos: Any, values: Any) -> Arrays:
    return {
        info.name: numpy_helper.to_array(value) if isinstance(value, T) else np.asarray(value)
        for info, value in zip(infos, values, strict=True)
    }
