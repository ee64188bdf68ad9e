"""NVIDIA's route, run by quantization.py with the Python that has Model Optimizer.

export MODEL ONNX
quantize ONNX SAMPLES PRECISION METHOD OUT
build MODEL SAMPLES FOLDER
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
from quantization_data import HUB, PROFILES


def export(model: str, onnx: str) -> None:
    import torch
    import transformers as hf

    class Plain(torch.nn.Module):
        def __init__(self, inner: torch.nn.Module) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, *arrays: torch.Tensor) -> torch.Tensor:
            return self.inner(**dict(zip(examples, arrays, strict=True)))[0]

    if model == "resnet50":
        kind, output, axes = hf.AutoModelForImageClassification, "logits", {0: "batch"}
        examples = {"pixel_values": torch.randn(8, 3, 224, 224)}
    else:
        kind, output, axes = hf.AutoModel, "last_hidden_state", {0: "batch", 1: "sequence"}
        examples = {name: torch.ones(8, 128).long() for name in ("input_ids", "attention_mask")}
    torch.onnx.export(
        Plain(kind.from_pretrained(HUB[model])).eval(),
        tuple(examples.values()),
        onnx,
        input_names=list(examples),
        output_names=[output],
        dynamic_shapes=((axes,) * len(examples),),
        external_data=False,
    )


def quantize(onnx: str, samples: str, precision: str, method: str, out: str) -> None:
    from modelopt.onnx.quantization import quantize
    from onnxruntime.quantization import CalibrationDataReader

    files = sorted(Path(samples).iterdir())

    class Reader(CalibrationDataReader):
        def __init__(self) -> None:
            self.rewind()

        def rewind(self) -> None:
            self.pending = iter(files)

        def get_first(self) -> dict[str, Any]:
            return dict(np.load(files[0]))

        def get_next(self) -> dict[str, Any] | None:
            return dict(np.load(file)) if (file := next(self.pending, None)) else None

    first = Reader().get_first()
    quantize(
        onnx,
        precision,
        calibration_method=method,
        calibration_data_reader=Reader(),
        calibration_shapes=",".join(f"{n}:{'x'.join(map(str, a.shape))}" for n, a in first.items()),
        calibration_eps=["cpu"],
        output_path=out,
    )


def build(model: str, samples: str, folder: str) -> None:
    import onnx
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from polygraphy import config

    config.USE_TENSORRT_RTX = True
    from polygraphy.backend import trt

    full, half = f"{folder}/fp32.onnx", f"{folder}/fp16.onnx"
    export(model, full)
    options = {"keep_io_types": True, "calibration_data": samples, "providers": ["cpu"]}
    onnx.save(convert_to_mixed_precision(full, **options), half)
    profile, corners = trt.Profile(), list(zip(*PROFILES[model][0].values(), strict=True))
    for name, array in np.load(next(Path(samples).iterdir())).items():
        profile.add(name, *((*sizes, *array.shape[len(sizes) :]) for sizes in corners))
    network = trt.NetworkFromOnnxPath(half, strongly_typed=True)
    plan = trt.engine_bytes_from_network(network, trt.CreateConfig(profiles=[profile]))
    Path(folder, "fp16.plan").write_bytes(plan)


if __name__ == "__main__":
    {"export": export, "quantize": quantize, "build": build}[sys.argv[1]](*sys.argv[2:])
