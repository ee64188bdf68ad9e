"""`math.sqrt` of a dynamic size, which torch.export follows and the dynamo exporter then lacks."""

from __future__ import annotations

from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18 as op


def _square_root(size: Any) -> Any:
    return op.Sqrt(op.Cast(size, to=TensorProto.FLOAT))


TRANSLATIONS = {torch.sym_sqrt: _square_root}
