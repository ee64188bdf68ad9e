"""NVIDIA's route from an fp32 ONNX file to an fp16 plan: AutoCast, then a Polygraphy build."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtbuild.targets.target import resolve

Profile = Mapping[str, Sequence[Sequence[int]]]
"""Maps each input's name to its min, opt and max shapes."""


def plans(
    fp32: Path, example: dict[str, Any], profiles: Sequence[Profile], folder: Path
) -> list[Path]:
    """Convert the ONNX file to fp16, build a plan for each profile, and return their paths."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(resolve("auto").flavor == "rtx"))
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from polygraphy.backend import trt

    fp16, samples = str(folder / "fp16.onnx"), str(folder / "data.npz")
    np.savez(samples, **example)
    lowered = convert_to_mixed_precision(str(fp32), keep_io_types=True, calibration_data=samples)
    onnx.save(lowered, fp16)
    paths = [folder / f"{index}.plan" for index in range(len(profiles))]
    for path, shapes in zip(paths, profiles, strict=True):
        profile = trt.Profile()
        for name, corners in shapes.items():
            profile.add(name, *corners)
        network = trt.network_from_onnx_path(fp16, strongly_typed=True)
        config = trt.CreateConfig(profiles=[profile])
        path.write_bytes(trt.engine_bytes_from_network(network, config))
    return paths
